"""Finds each peer's best settings by knock-out. Saved races are replayed, so asking again costs nothing."""

from dataclasses import dataclass

from peers import figures
from peers.figures import Measure, leaders
from peers.prompts import Tokens
from peers.results import Record
from peers.settings import TRANSFORMERS, Setting, draft_settings, lookup_settings, plain_settings
from peers.turns import Entrant, Judge, Track, Work

_HEAT_TOKENS, _FINAL_TOKENS, _FEW_TOKENS = 32, 48, 12
_CLOSE = 0.9  # of the leader's speed: the runner-up gets a second prompt
_IN_REACH = 0.7  # of the leader's speed: a finalist goes on
_OUTCLASSED = 0.6
_SHORT_PREFILL = 64  # tokens, for Transformers, whose bfloat16 can be very slow


@dataclass(frozen=True)
class Winners:
    plain: Setting
    speculative: Setting
    best: Setting


@dataclass(frozen=True)
class Tuner:
    track: Track
    engines: list[str]
    prompts: list[Tokens]  # a passage, then two short ones
    max_tokens: int

    def decoding(self, name: str, model: str, bits: int, small: str) -> Winners:
        """An engine's best plain setting is the base of its speculative ones. The best of each kind meet last."""
        passage, short, _ = self.prompts
        plain, speculative, paces = [], [], {}
        for engine in self.engines:
            heat, length = f"tune/{name}/{engine}", _FEW_TOKENS if engine == TRANSFORMERS else _HEAT_TOKENS
            jobs, by_passage = self._jobs([short, passage], length), self._jobs([passage, short], length)
            for base in self._knock_out(f"{heat}/plain", plain_settings(engine, model, bits), jobs):
                plain.append(base)
                paces[engine] = figures.speed(self.track.results.of(f"{heat}/plain"), str(base))
                speculative += self._knock_out(f"{heat}/lookup", lookup_settings(base), by_passage)
                speculative += self._knock_out(f"{heat}/draft", draft_settings(base, small), jobs)
        # In float32 it takes the memory of three other finalists.
        if paces.get(TRANSFORMERS, 0) < _OUTCLASSED * max(paces.values(), default=0):
            plain, speculative = ([one for one in kind if one.engine != TRANSFORMERS] for kind in (plain, speculative))
        kinds = [[str(setting) for setting in kind] for kind in (plain, speculative)]

        def judge(turns: list[Record], names: list[str]) -> list[str]:
            return [name for kind in kinds for name in leaders(turns, [n for n in kind if n in names], _IN_REACH)]

        ranked = self._race(f"tune/{name}/final", plain + speculative, self._jobs(self.prompts, _FINAL_TOKENS), judge)
        firsts = [next((setting for setting in ranked if setting in kind), None) for kind in (plain, speculative)]
        if firsts[0] is None or firsts[1] is None:
            raise ValueError(f"no peer ran both plain and speculative in {name}; the errors are above, and in --report")
        return Winners(firsts[0], firsts[1], ranked[0])

    def fastest(self, heat: str, settings: list[Setting]) -> list[Setting]:
        return self._race(heat, settings, self._jobs(self.prompts, _FINAL_TOKENS), lambda _, names: names)

    def prefill(self, model: str, prompts: list[Tokens]) -> list[Setting]:
        """Each engine's best."""
        best = []
        for engine in self.engines:
            jobs = self._jobs([one[:_SHORT_PREFILL] if engine == TRANSFORMERS else one for one in prompts], 1)
            best += self._knock_out(f"tune/prefill/{engine}", plain_settings(engine, model, 8), jobs, figures.prefill)
        return best

    def _jobs(self, prompts: list[Tokens], length: int) -> list[Work]:
        return [{"prompts": [prompt], "max_tokens": min(length, self.max_tokens)} for prompt in prompts]

    def _knock_out(
        self, heat: str, settings: list[Setting], jobs: list[Work], measure: Measure = figures.decoding
    ) -> list[Setting]:
        """The winner, unless all fail."""

        def judge(turns: list[Record], names: list[str]) -> list[str]:
            close = leaders(turns, names, _CLOSE, measure)[:2]
            return close if len(close) > 1 else []

        return self._race(heat, settings, jobs, judge, measure)[:1]

    def _race(
        self, heat: str, settings: list[Setting], jobs: list[Work], judge: Judge, measure: Measure = figures.decoding
    ) -> list[Setting]:
        entrants = {str(setting): Entrant(setting) for setting in settings}
        turns = self.track.run(heat, entrants, jobs, judge, may_fail=True)
        return [entrants[name].setting for name in figures.ranking(turns, measure)]
