"""What is measured for each row of the table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from peers import figures, quality
from peers.kit import Kit
from peers.prompts import Prompts, Tokens
from peers.results import Record
from peers.runs import Interleaver, Variant, Work, start_again
from peers.settings import OURS, TRANSFORMERS, Setting, at_four_bits, draft_settings, ours, paged, plain_settings
from peers.tune import BestSettings, Tuner

SCENARIOS = ("tune", "int8", "int4", "medium", "prefill", "throughput", "context", "overhead", "scaling", "quality")
PREFILL_TOKENS, CONCURRENCY, CONTEXT_TOKENS = 1000, 32, 4000
_TUNED = ("int8", "int4", "medium")
_BATCH_TOKENS, _SCALING_PROMPTS, _SCALING_RUNS = 64, 100, 4
_CONTEXT_PROMPTS, _SPARE_CONTEXT_PROMPTS = 4, 2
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
    max_tokens: int
    limit: int

    def check(self, scenario: str) -> None:
        for setting in self._peer_settings(scenario):
            self.kit.check(setting)
        for setting in self._scored().values() if scenario == "quality" else ():
            self.kit.check(setting, scoring=True)

    def restart(self, scenarios: list[str]) -> None:
        """Tuning comes first, so that no run is set aside if it fails."""
        if "tune" in scenarios:
            self.interleaver.results.forget("tune")
        for scenario in scenarios:
            if scenario in _TUNED:
                self._best_settings(scenario)
        for scenario in scenarios:
            if scenario != "tune":
                self.interleaver.results.forget(scenario)

    def run(self, scenario: str) -> None:
        step: Callable[[], None] = getattr(self, f"_{scenario}")
        step()

    def _tune(self) -> None:
        for tuned, found in {tuned: self._best_settings(tuned) for tuned in _TUNED}.items():
            best = {str(found.plain), str(found.speculative)}
            for run in self.interleaver.results.of(tuned)[:1]:
                if {reply["setting"] for reply in run["engines"].values() if reply["engine"] != OURS} - best:
                    raise ValueError(
                        f"{tuned} was measured against a peer that is no longer the fastest; {start_again(tuned)}"
                    )

    def _int8(self) -> None:
        peers = self._best_settings("int8")
        self._decode(
            "int8",
            {
                "plain": ours(self.large, 8, "none"),
                "default": ours(self.large, 8),
                "lookup + small": ours(self.large, 8, ["lookup", self.small]),
                "peer plain": peers.plain,
                "peer speculative": peers.speculative,
            },
        )

    def _int4(self) -> None:
        peer = self._best_settings("int4").best
        choices = [ours(self.large, 4), ours(self.large, 4, ["lookup", self.small])]
        if not (ranked := self._tuner.fastest("int4/choice", choices)):
            self.interleaver.results.forget("int4/choice")
            raise ValueError("Outrider did not run in int4; the errors are above")
        self._decode("int4", {"ours": ranked[0], "peer": peer})

    def _medium(self) -> None:
        self._decode("medium", {"ours": ours(self.medium_model, 8), "peer": self._best_settings("medium").best})

    def _prefill(self) -> None:
        jobs = self._one_each(self.prompts.long(3, PREFILL_TOKENS), 1)
        warm_up_job = {"prompts": self.prompts.tuning()[:1], "max_tokens": 2}
        self._against_peers("prefill", self._best_prefill(), jobs, figures.prefill, warm_up_job)

    def _throughput(self) -> None:
        """Many rows are bound by arithmetic, as a prefill is, so each engine keeps its best setting for that."""
        batching = [setting for setting in self._best_prefill() if setting.engine != TRANSFORMERS]
        prompts, length = self.prompts.short(2 * CONCURRENCY), min(_BATCH_TOKENS, self.max_tokens)
        jobs = [{"prompts": prompts[start::2], "max_tokens": length, "exact": True} for start in range(2)]
        peers = [replace(paged(setting), concurrency=CONCURRENCY) for setting in batching]
        warm_up_job = {"prompts": [self.interleaver.warm_up[-4:]] * CONCURRENCY, "max_tokens": 6}
        self._against_peers("throughput", peers, jobs[: self.limit], figures.throughput, warm_up_job)

    def _context(self) -> None:
        setting, wanted = ours(self.large, 8, "lookup"), min(_CONTEXT_PROMPTS, self.limit)
        variants = {"lookup": Variant(setting), "plain": Variant(setting, {"speculate": False})}
        prompts = self.prompts.long(wanted + _SPARE_CONTEXT_PROMPTS, CONTEXT_TOKENS)
        jobs = [{"prompts": [prompt], "max_tokens": self.max_tokens} for prompt in prompts]
        self.interleaver.run(
            "context", variants, jobs, lambda runs, names: names * (len(figures.usable(runs)) < wanted)
        )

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
    def _tuner(self) -> Tuner:
        return Tuner(self.interleaver, self.engines, self.prompts.tuning(), self.max_tokens)

    def _best_settings(self, tuned: str) -> BestSettings:
        """The plain options concern attention and activations, so those found at 8 bits serve at 4."""
        plain = self._tuner.plain(*(("medium", self.medium_model) if tuned == "medium" else ("int8", self.large)))
        # Three prompts cannot part the peers at 8 bits, and four rows of the table depend on the choice.
        play_off = [*self.prompts.long(2, 400), *self.prompts.short(6)[2:]] if tuned == "int8" else []
        return self._tuner.best_settings(tuned, at_four_bits(plain) if tuned == "int4" else plain, self.small, play_off)

    def _best_prefill(self) -> list[Setting]:
        return self._tuner.prefill("int8", self.large)

    def _peer_settings(self, scenario: str) -> Iterator[Setting]:
        """Enough of them to name every file that the scenario reads."""
        large, medium = (
            [plain_settings(engine, model)[0] for engine in self.engines] for model in (self.large, self.medium_model)
        )
        if scenario in ("int4", "prefill", "throughput"):
            yield from large
        for tuned, bases in {"int8": large, "int4": at_four_bits(large), "medium": medium}.items():
            for base in bases if scenario in (tuned, "tune") else ():
                yield from draft_settings(base, self.small)

    def _one_each(self, prompts: list[Tokens], max_tokens: int) -> list[Work]:
        return [{"prompts": [prompt], "max_tokens": max_tokens} for prompt in prompts[: self.limit]]

    def _decode(self, scenario: str, settings: dict[str, Setting]) -> None:
        variants = {name: Variant(setting) for name, setting in settings.items()}
        self.interleaver.run(scenario, variants, self._one_each(self.prompts.benchmark, self.max_tokens))

    def _against_peers(
        self, scenario: str, peers: list[Setting], jobs: list[Work], measure: figures.Measure, warm_up_job: Work
    ) -> None:
        """No engine speculates, since text that is forced past its end would flatter a drafter."""
        variants = {"ours": Variant(ours(self.large, 8, "none"))} | {peer.engine: Variant(peer) for peer in peers}
        replace(self.interleaver, warm_up_job=warm_up_job).run(
            scenario, variants, jobs, partial(_drop_slow_peers, measure)
        )


def _drop_slow_peers(measure: figures.Measure, runs: list[Record], names: list[str]) -> list[str]:
    kept = figures.leaders(runs, [name for name in names if name != "ours"], _IN_REACH, measure)
    return [name for name in names if name == "ours" or name in kept]
