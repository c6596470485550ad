"""Finds each peer's best settings by elimination. Saved runs are replayed, so asking again costs nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from peers import figures
from peers.processes import EngineError
from peers.prompts import Prompts, Tokens
from peers.results import Record
from peers.runs import Interleaver, Selector, Variant, Work, keep_all
from peers.settings import TRANSFORMERS, WEIGHTS, Setting, draft_settings, lookup_settings, plain_settings

_PROMPT_TOKENS, _PLAIN_TOKENS, _SHORT_TOKENS, _FINAL_TOKENS = 256, 20, 40, 48
_CONTENDERS = 3
# As shares of the leader's speed:
_CLOSE = 0.8  # a plain setting is raced, and a speculative one gets a further prompt
_OUTCLASSED = 0.6  # Transformers does not speculate, since in float32 it takes the time and memory of three finalists


class Speeds(NamedTuple):
    setting: Setting
    prefill: float
    decoding: float


_PREFILL, _DECODING = attrgetter("prefill"), attrgetter("decoding")


@dataclass(frozen=True)
class Tuner:
    interleaver: Interleaver
    engines: list[str]
    prompts: Prompts
    small: str
    max_tokens: int

    def contenders(self, model: str, bits: int, weights: str | None = None) -> list[Setting]:
        """The plain settings that lead in prefill or in decoding, or nearly. One run is too short to part them."""
        speeds = [row for row in self._plain(model, bits) if weights in (None, row.setting.weights)]
        leaders = (_leaders(speeds, measure)[:2] for measure in (_PREFILL, _DECODING))
        by_turns = filter(None, chain.from_iterable(zip_longest(*leaders)))
        return list({str(setting): setting for setting in by_turns}.values())[: _CONTENDERS - bool(weights)]

    def best_plain(self, model: str, bits: int) -> Setting:
        return _leaders(self._plain(model, bits), _DECODING)[0]

    def best_prefill(self, model: str) -> list[Setting]:
        """Each engine's, at 8 bits."""
        return [setting for engine in self.engines for setting in _leaders(self._plain(model, 8, engine), _PREFILL)[:1]]

    def best_speculative(self, model: str, bits: int) -> Setting:
        """Each engine's best lookup and best draft model are found at 8 bits, and meet in a final at these bits."""
        passage, *short = self.prompts.tuning()
        finalists: list[Setting] = []
        for engine in self.engines:
            if (eight := self._base(model, 8, engine)) and (base := self._base(model, bits, engine)):
                # The best plain setting need not be the best at a few rows, so the simplest type takes part too.
                simplest = replace(eight, weights=WEIGHTS[engine][bits][0]) if bits != 8 else base
                kinds = {
                    "lookup": (lookup_settings, [passage]),
                    "draft": (partial(draft_settings, small=self.small), short),
                }
                for kind, (settings_of, prompts) in kinds.items():
                    tried = settings_of(eight)
                    ranked = self._rank(_name(model, 8, f"{engine}/{kind}"), tried, self._jobs(prompts, _SHORT_TOKENS))
                    for best, plain in product(ranked[:1], [base] + [simplest] * (simplest != base)):
                        finalists.append(settings_of(plain)[tried.index(best)])

        def select(runs: list[Record], names: list[str]) -> list[str]:
            close = figures.leaders(runs, names, _CLOSE if len(runs) > 1 else 0)  # one prompt would favour one kind
            return close if len(close) > 1 else []

        # As in the benchmark, a third of the prompts have a passage to draw on.
        prompts = [passage, *self.prompts.short(6)[2:5], *self.prompts.long(1, 400)]
        scenario = _name(model, bits, "final")
        if not (ranked := self._rank(scenario, finalists, self._jobs(prompts, _FINAL_TOKENS), select)):
            raise EngineError(f"no peer speculated in {scenario}; mend their errors, and use --only tune --again")
        return ranked[0]

    def _base(self, model: str, bits: int, engine: str) -> Setting | None:
        """Checking drafts lies between prefill and decoding, so this is the best decoder among the good readers."""
        speeds = self._plain(model, bits, engine)
        readers = _leaders(speeds, _PREFILL)
        best = max((row for row in speeds if row.setting in readers), key=_DECODING, default=None)
        least = _OUTCLASSED * max(map(_DECODING, self._plain(model, bits))) if best and engine == TRANSFORMERS else 0
        return best.setting if best and best.decoding >= least else None

    def _plain(self, model: str, bits: int, only: str | None = None) -> list[Speeds]:
        """Of every plain setting that works, from one short run each."""
        [job] = self._jobs(self.prompts.passages(1, _PROMPT_TOKENS, model), _PLAIN_TOKENS)
        speeds = []
        for engine in [only] if only else self.engines:
            settings = plain_settings(engine, model, bits)
            runs = self._compare(_name(model, bits, f"{engine}/plain"), settings, [job | {"exact": True}], keep_all)
            speeds += [
                Speeds(setting, figures.speed(runs, str(setting), figures.prefill), figures.speed(runs, str(setting)))
                for setting in settings
                if figures.replies_of(runs, str(setting))
            ]
        return speeds

    def _jobs(self, prompts: list[Tokens], length: int) -> list[Work]:
        return [{"prompts": [prompt], "max_tokens": min(length, self.max_tokens)} for prompt in prompts]

    def _rank(
        self, scenario: str, settings: list[Setting], jobs: list[Work], select: Selector = keep_all
    ) -> list[Setting]:
        named = {str(setting): setting for setting in settings}
        return [named[name] for name in figures.ranking(self._compare(scenario, settings, jobs, select))]

    def _compare(self, scenario: str, settings: list[Setting], jobs: list[Work], select: Selector) -> list[Record]:
        variants = {str(setting): Variant(setting) for setting in settings}
        return self.interleaver.run(scenario, variants, jobs, select, may_fail=True)


def _name(model: str, bits: int, part: str) -> str:
    return f"tune/{Path(model).name}/{bits}/{part}"


def _leaders(speeds: list[Speeds], measure: Callable[[Speeds], float]) -> list[Setting]:
    """The fastest, and those that are close to it, in order."""
    ordered = sorted(speeds, key=measure, reverse=True)
    return [row.setting for row in ordered if measure(row) >= _CLOSE * measure(ordered[0])]
