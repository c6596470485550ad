"""What is measured for each row of the table."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from peers import figures, quality
from peers.kit import Kit
from peers.prompts import Prompts, Tokens
from peers.results import Record
from peers.runs import Interleaver, Variant, Work, start_again
from peers.settings import OURS, SAME_FILE, TRANSFORMERS, Setting, draft_settings, ours, paged, plain_settings
from peers.tune import Tuner

DEFAULT_SCENARIOS = ("int8", "int4", "prefill", "models", "context", "rows")
SCENARIOS = (*DEFAULT_SCENARIOS, "tune", "medium", "throughput", "overhead", "scaling", "quality")
PREFILL_TOKENS, CONCURRENCY, CONTEXT_TOKENS, SHORT_CONTEXT_TOKENS = 512, 32, 4000, 500
ROWS = {8: 24, 4: 12, 16: 12}  # by bits: the size of the pass that is set against one row
_ROUNDS, _ROUND_TOKENS = 3, 48
_PEER_PLAIN_TOKENS = 32  # plain speed does not depend on the text, and falls as it grows, so this favours the peer
_BATCH_TOKENS, _SCALING_PROMPTS, _SCALING_RUNS = 64, 100, 4
_IN_REACH = 0.7  # of the fastest peer's speed: a peer gets further runs


@dataclass(frozen=True)
class Scenarios:
    kit: Kit
    interleaver: Interleaver
    prompts: Prompts
    engines: list[str]
    large: str
    medium_model: str
    small: str
    others: list[str]
    max_tokens: int
    limit: int

    def check(self, scenario: str) -> None:
        """Fail now for a peer or a file that is missing, rather than many minutes in."""
        speculative = {"tune": ["int8", "int4"]}.get(scenario, [scenario] * (scenario in self._speculative))
        raced = {
            "prefill": [(self.large, bits) for bits in (16, 8, 4)],
            "models": [(model, 8) for model in self.others],
            "throughput": [(self.large, 8)],
        }
        for model, bits in raced.get(scenario) or [self._speculative[name] for name in speculative]:
            if not self.engines:
                raise ValueError(f"{scenario} needs a peer; give --ik-llama-cpp, --llama-cpp or --openvino-python")
            for plain in (one for engine in self.engines for one in plain_settings(engine, model, bits)):
                for setting in (plain, *(draft_settings(plain, self.small) if speculative else ())):
                    self.kit.check(setting)
        if scenario == "prefill":
            self.kit.check(self._same_file)
        for model in self.others if scenario == "models" else ():
            self.prompts.passages(_ROUNDS, PREFILL_TOKENS, model)
        for setting in self._scored().values() if scenario == "quality" else ():
            self.kit.check(setting, scoring=True)

    def restart(self, scenarios: list[str]) -> None:
        """Tuning comes first, so that no run is set aside if it fails."""
        if "tune" in scenarios:
            self.interleaver.results.forget("tune")
        for scenario in scenarios:
            if scenario in self._speculative:
                self._peers_of(scenario)
        for scenario in scenarios:
            if scenario != "tune":
                self.interleaver.results.forget(scenario)

    def run(self, scenario: str) -> None:
        if scenario in self._speculative:
            self._speculate(scenario)
        else:
            getattr(self, f"_{scenario}")()

    def _tune(self) -> None:
        results = self.interleaver.results
        for scenario in ["int8", "int4"] + ["medium"] * bool(results.of("medium")):
            best = set(map(str, self._peers_of(scenario)))
            for run in results.of(scenario)[:1]:
                if {reply["setting"] for reply in run["engines"].values() if reply["engine"] != OURS} - best:
                    raise ValueError(
                        f"{scenario} was measured against a peer that is no longer the fastest; {start_again(scenario)}"
                    )

    def _speculate(self, scenario: str) -> None:
        (model, bits), (plain, speculative) = self._speculative[scenario], self._peers_of(scenario)
        length = min(_PEER_PLAIN_TOKENS, self.max_tokens)
        variants = {
            "default": Variant(ours(model, bits)),
            "plain": Variant(ours(model, bits, "none")),
            "peer speculative": Variant(speculative),
            "peer plain": Variant(plain, lambda job: job | {"max_tokens": length}),
        }
        self.interleaver.run(scenario, variants, self._one_each(self.prompts.benchmark, self.max_tokens))

    def _prefill(self) -> None:
        for bits in (16, 8, 4):
            own, peers = {"ours": ours(self.large, bits, "none")}, self._tuner.contenders(self.large, bits)
            if bits == 4:
                own["same file"] = self._same_file
                peers += self._tuner.contenders(self.large, bits, SAME_FILE)
            self._race(f"prefill/{own['ours'].weights}", own, peers)

    def _models(self) -> None:
        for model in self.others:
            self._race(f"models/{Path(model).name}", {"ours": ours(model, 8, "none")}, self._tuner.contenders(model, 8))

    def _race(self, scenario: str, own: dict[str, Setting], peers: list[Setting]) -> None:
        """Prefill, and then plain decoding."""
        variants = {name: Variant(setting) for name, setting in (own | {str(peer): peer for peer in peers}).items()}
        self.interleaver.run(scenario, variants, self._rounds(own["ours"].model, PREFILL_TOKENS))

    def _context(self) -> None:
        setting = ours(self.large, 8, "none", kv_cache_dtype="int8")
        short = Variant(setting, lambda job: job | {"prompts": [job["prompts"][0][-SHORT_CONTEXT_TOKENS:]]})
        variants = {"long": Variant(setting), "short": short}
        self.interleaver.run("context", variants, self._rounds(self.large, CONTEXT_TOKENS))

    def _rows(self) -> None:
        results = self.interleaver.results
        for bits, rows in ROWS.items():
            setting = ours(self.large, bits, "none")
            if not figures.replies_of(results.of("rows"), setting.weights):
                with closing(self.interleaver.start(setting)) as process:
                    costs = process.call("row_costs", rows=rows) | {"engine": OURS, "version": process.version}
                results.add_run("rows", {setting.weights: costs})

    def _throughput(self) -> None:
        """Many rows are bound by arithmetic, as a prefill is, so each engine keeps its best setting for that."""
        batching = [setting for setting in self._tuner.best_prefill(self.large) if setting.engine != TRANSFORMERS]
        prompts, length = self.prompts.short(2 * CONCURRENCY), min(_BATCH_TOKENS, self.max_tokens)
        jobs = [{"prompts": prompts[start::2], "max_tokens": length, "exact": True} for start in range(2)]
        # No engine speculates, since text that is forced past its end would flatter a drafter.
        variants = {"ours": Variant(ours(self.large, 8, "none"))}
        variants |= {peer.engine: Variant(replace(paged(peer), concurrency=CONCURRENCY)) for peer in batching}
        warm_up_job = {"prompts": [self.interleaver.warm_up[-4:]] * CONCURRENCY}
        interleaver = replace(self.interleaver, warm_up_job=warm_up_job)
        interleaver.run("throughput", variants, jobs[: self.limit], _drop_slow_peers)

    def _overhead(self) -> None:
        drafters = {"default": "auto", "plain": "none"}
        variants = {name: Variant(ours(self.medium_model, 8, one, profile=True)) for name, one in drafters.items()}
        self.interleaver.run("overhead", variants, self._one_each(self.prompts.benchmark[:12], self.max_tokens))

    def _scaling(self) -> None:
        """Peak memory needs a fresh process. Answers are forced to their length, and would flatter a drafter."""
        many = sorted(self.prompts.short(_SCALING_PROMPTS, spare=False), key=len)
        for number in range(min(_SCALING_RUNS, self.limit)):
            sizes = {
                "prompts": {"1x": many[3 + number :: 10], "10x": many},
                "context": {
                    "1x": self.prompts.long(_SCALING_RUNS, CONTEXT_TOKENS // 10)[number:][:1],
                    "10x": self.prompts.long(_SCALING_RUNS, CONTEXT_TOKENS)[number:][:1],
                },
            }
            for kind, batches in sizes.items():
                for size, prompts in batches.items():
                    job = {"prompts": prompts, "max_tokens": min(_BATCH_TOKENS, self.max_tokens), "exact": True}
                    variants = {"ours": Variant(ours(self.small, 8, "none"))}
                    self.interleaver.run(f"scaling/{kind}/{size}/{number}", variants, [job])

    def _quality(self) -> None:
        results = self.interleaver.results
        prompts = self.prompts.short(quality.NUM_PROMPTS, spare=False)
        length = min(quality.MAX_TOKENS, self.max_tokens)
        for name, setting in self._scored().items():
            if not figures.replies_of(results.of("quality"), name):
                scores = quality.Reference(self.kit, self.large, prompts, length).compare(setting)
                results.add_run("quality", {name: scores})

    def _scored(self) -> dict[str, Setting]:
        names = [name for name in quality.WEIGHTS if "float" not in name]
        settings = {name: quality.scoring_setting(self.large, name) for name in names}
        return {name: setting for name, setting in settings.items() if setting.engine in (OURS, *self.engines)}

    @property
    def _speculative(self) -> dict[str, tuple[str, int]]:
        """The model and the bits of each scenario in which engines speculate."""
        return {"int8": (self.large, 8), "int4": (self.large, 4), "medium": (self.medium_model, 8)}

    @property
    def _same_file(self) -> Setting:
        return Setting(OURS, self.large, SAME_FILE, {"drafter": "none"})

    @property
    def _tuner(self) -> Tuner:
        return Tuner(self.interleaver, self.engines, self.prompts, self.small, self.max_tokens)

    def _peers_of(self, scenario: str) -> tuple[Setting, Setting]:
        """The fastest plain setting of any peer, and the fastest speculative one."""
        speculative = self._tuner.best_speculative(*self._speculative[scenario])
        return self._tuner.best_plain(*self._speculative[scenario]), speculative

    def _one_each(self, prompts: list[Tokens], max_tokens: int) -> list[Work]:
        return [{"prompts": [prompt], "max_tokens": max_tokens} for prompt in prompts[: self.limit]]

    def _rounds(self, model: str, length: int) -> list[Work]:
        passages = self.prompts.passages(min(_ROUNDS, self.limit), length, model)
        return [job | {"exact": True} for job in self._one_each(passages, min(_ROUND_TOKENS, self.max_tokens))]


def _drop_slow_peers(runs: list[Record], names: list[str]) -> list[str]:
    kept = figures.leaders(runs, [name for name in names if name != "ours"], _IN_REACH, figures.throughput)
    return [name for name in names if name == "ours" or name in kept]
