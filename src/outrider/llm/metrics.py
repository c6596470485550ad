"""What `get_metrics` reports: totals over an `LLM`'s ended requests, with vLLM's names and types."""

import collections
import threading
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from outrider.llm.llm_engine import LLMEngine
from outrider.llm.output_processor import Generation
from outrider.outputs import OutputDelta

SECONDS_BUCKETS = [round(digit * 10.0**power, 6) for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]
TOKEN_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

_COUNTERS = (
    "prompt_tokens",
    "generation_tokens",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "spec_decode_num_drafts",
    "spec_decode_num_draft_tokens",
    "spec_decode_num_accepted_tokens",
)


@dataclass
class Metric:
    """One series. Several may share a name, with different labels."""

    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Vector(Metric):
    """A counter for each depth of a draft."""

    values: list[int]


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    """`buckets` counts the values up to each bound, of which the last is "+Inf"."""

    count: int
    sum: float
    buckets: dict[str, int]


class _Distribution:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def read(self, name: str, labels: dict[str, str]) -> Histogram:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return Histogram(
            name, labels, sum(self._counts), self._sum, dict(zip(bounds, accumulate(self._counts), strict=True))
        )


class RequestTotals:
    """Any thread may add to the totals, or read them."""

    def __init__(self, llm: LLMEngine) -> None:
        self._llm, self._lock = llm, threading.RLock()  # A stream that is garbage-collected adds at any time.
        self._counts = collections.Counter(dict.fromkeys(_COUNTERS, 0))
        self._ended = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._acceptance = collections.Counter[int]()
        self._distributions = {
            "time_to_first_token_seconds": _Distribution(SECONDS_BUCKETS),
            "e2e_request_latency_seconds": _Distribution(SECONDS_BUCKETS),
            "request_prompt_tokens": _Distribution(TOKEN_BUCKETS),
            "request_generation_tokens": _Distribution(TOKEN_BUCKETS),
        }

    def add(self, generations: Iterable[Generation]) -> None:
        """Count each generation once, after it has ended in any way."""
        with self._lock:
            for generation in generations:
                for answer in generation.answers:
                    if answer.finish_reason:
                        self._add(answer, answer.finish_reason, len(generation.prompt_token_ids))

    def read(self) -> list[Metric]:
        stats, shape = self._llm.loop.stats(), self._llm.options.speculation.shape

        def named(name: str, **labels: str) -> tuple[str, dict[str, str]]:
            return f"vllm:{name}", {"model_name": self._llm.options.model, "engine": "0", **labels}

        with self._lock:
            depth = max([len(shape[-1]) if shape else 0, *self._acceptance])
            accepted = [sum(count for length, count in self._acceptance.items() if length > at) for at in range(depth)]
            return [
                *(Counter(*named(name), count) for name, count in self._counts.items()),
                Vector(*named("spec_decode_num_accepted_tokens_per_pos"), accepted),
                *(Counter(*named("request_success", finished_reason=why), count) for why, count in self._ended.items()),
                Counter(*named("num_preemptions"), stats.num_preemptions),
                Gauge(*named("num_requests_running"), stats.num_running),
                Gauge(*named("num_requests_waiting"), stats.num_waiting),
                Gauge(*named("kv_cache_usage_perc"), stats.num_held_pages / max(stats.num_pages, 1)),
                *(distribution.read(*named(name)) for name, distribution in self._distributions.items()),
            ]

    def _add(self, answer: OutputDelta, reason: str, num_prompt_tokens: int) -> None:
        metrics, distributions = answer.metrics, self._distributions
        self._ended[reason] += 1
        if not answer.token_ids:
            return
        self._acceptance.update(answer.acceptance_histogram)
        self._counts.update(
            prompt_tokens=num_prompt_tokens,
            generation_tokens=len(answer.token_ids),
            prefix_cache_queries=num_prompt_tokens,
            prefix_cache_hits=answer.num_cached_tokens,
            spec_decode_num_drafts=sum(answer.acceptance_histogram.values()),
            spec_decode_num_draft_tokens=metrics.num_draft_tokens,
            spec_decode_num_accepted_tokens=metrics.num_accepted_tokens,
        )
        distributions["time_to_first_token_seconds"].add(metrics.first_token_seconds)
        if reason in ("stop", "length"):
            distributions["e2e_request_latency_seconds"].add(metrics.first_token_seconds + metrics.decode_seconds)
            distributions["request_prompt_tokens"].add(num_prompt_tokens)
            distributions["request_generation_tokens"].add(len(answer.token_ids))
