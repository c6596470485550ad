"""Finds each peer's best settings by elimination. Saved runs are replayed, so asking again costs nothing."""

from dataclasses import dataclass

from peers import figures
from peers.figures import leaders
from peers.prompts import Tokens
from peers.results import Record
from peers.runs import Interleaver, Selector, Variant, Work, keep_all
from peers.settings import TRANSFORMERS, Setting, draft_settings, lookup_settings, plain_settings

_SHORT_TOKENS, _FINAL_TOKENS, _PLAY_OFF_TOKENS, _FEW_TOKENS = 32, 48, 64, 8
# As shares of the leader's speed:
_CLOSE = 0.9  # the second plain setting gets a second prompt
_IN_REACH = 0.7  # a finalist goes on
_OUTCLASSED = 0.6  # Transformers goes no further, since in float32 it takes the time and memory of three finalists


@dataclass(frozen=True)
class BestSettings:
    plain: Setting
    speculative: Setting
    best: Setting


@dataclass(frozen=True)
class Tuner:
    interleaver: Interleaver
    engines: list[str]
    prompts: list[Tokens]  # a passage, then two short ones
    max_tokens: int

    def plain(self, tuned: str, model: str) -> list[Setting]:
        """Each engine's fastest at 8 bits, unless it is outclassed."""
        paces = []
        for engine in self.engines:
            variants, runs = self._compare_plain(tuned, engine, model)
            paces += [(variants[name], figures.speed(runs, name)) for name in figures.ranking(runs)[:1]]
        least = _OUTCLASSED * max((pace for _, pace in paces), default=0)
        return [setting for setting, pace in paces if setting.engine != TRANSFORMERS or pace >= least]

    def prefill(self, tuned: str, model: str) -> list[Setting]:
        """Each engine's fastest at reading the first prompt of the plain comparison."""
        comparisons = [self._compare_plain(tuned, engine, model) for engine in self.engines]
        return [
            variants[name] for variants, runs in comparisons for name in figures.ranking(runs[:1], figures.prefill)[:1]
        ]

    def best_settings(self, tuned: str, plain: list[Setting], small: str, play_off: list[Tokens]) -> BestSettings:
        """The plain settings are the bases of speculative ones, and the best of each kind meet in a final.

        Those that are still in reach after it go on to the prompts of the `play_off`, which then decide.
        """
        passage, short, other = self.prompts
        speculative = []
        for base in plain:
            kinds = {"lookup": (lookup_settings(base), passage), "draft": (draft_settings(base, small), short)}
            for kind, (settings, prompt) in kinds.items():
                jobs = self._jobs([prompt], _SHORT_TOKENS)
                speculative += self._rank(f"tune/{tuned}/{base.engine}/{kind}", settings, jobs)[:1]
        classes = [[str(setting) for setting in settings] for settings in (plain, speculative)]

        def select(runs: list[Record], names: list[str]) -> list[str]:
            within = _IN_REACH if len(runs) > 1 else 0  # the passage alone would favour lookup
            return [name for one in classes for name in leaders(runs, [n for n in one if n in names], within)]

        jobs = self._jobs([passage, other, short], _FINAL_TOKENS)
        ranked = self._rank(f"tune/{tuned}/final", plain + speculative, jobs, select)
        if play_off:
            ranked = self._rank(f"tune/{tuned}/play-off", ranked, self._jobs(play_off, _PLAY_OFF_TOKENS))
        firsts = [next((setting for setting in ranked if setting in one), None) for one in (plain, speculative)]
        if firsts[0] is None or firsts[1] is None:
            raise ValueError(
                f"no peer ran both plain and speculative in {tuned}; --report shows their errors. "
                "Mend those, and use --only tune --again"
            )
        return BestSettings(firsts[0], firsts[1], ranked[0])

    def fastest(self, scenario: str, settings: list[Setting]) -> list[Setting]:
        return self._rank(scenario, settings, self._jobs(self.prompts, _FINAL_TOKENS))

    def _jobs(self, prompts: list[Tokens], length: int) -> list[Work]:
        return [{"prompts": [prompt], "max_tokens": min(length, self.max_tokens)} for prompt in prompts]

    def _compare_plain(self, tuned: str, engine: str, model: str) -> tuple[dict[str, Setting], list[Record]]:
        def select(runs: list[Record], names: list[str]) -> list[str]:
            close = leaders(runs, names, _CLOSE)[:2]
            return close if len(close) > 1 else []

        slow = engine == TRANSFORMERS
        jobs = self._jobs(self.prompts[1:2], _FEW_TOKENS) if slow else self._jobs(self.prompts[:2], _SHORT_TOKENS)
        return self._compare(f"tune/{tuned}/{engine}/plain", plain_settings(engine, model), jobs, select)

    def _rank(
        self, scenario: str, settings: list[Setting], jobs: list[Work], select: Selector = keep_all
    ) -> list[Setting]:
        variants, runs = self._compare(scenario, settings, jobs, select)
        return [variants[name] for name in figures.ranking(runs)]

    def _compare(
        self, scenario: str, settings: list[Setting], jobs: list[Work], select: Selector
    ) -> tuple[dict[str, Setting], list[Record]]:
        named = {str(setting): setting for setting in settings}
        variants = {name: Variant(setting) for name, setting in named.items()}
        return named, self.interleaver.run(scenario, variants, jobs, select, may_fail=True)
