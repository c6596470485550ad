"""Prometheus metrics, under vLLM's names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import psutil
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from outrider.engine.request import Request
from outrider.llm.output_processor import EngineStats
from outrider.outputs import Step

_LABELS = ("model_name", "engine")
_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

_Totals = Callable[[], dict[tuple[str, ...], int]]  # by the values of a counter's own labels


@dataclass(eq=False)
class _ReadCounter(Collector):
    """A counter whose totals are kept elsewhere."""

    name: str
    text: str
    own_labels: Sequence[str]
    shared_values: Sequence[str]
    read: _Totals

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(self.name, self.text, labels=[*_LABELS, *self.own_labels])
        for values, total in self.read().items():
            family.add_metric([*self.shared_values, *values], total)
        yield family


class ServerMetrics:
    """The engine's thread counts, and any thread may render."""

    def __init__(self, model_name: str, status: Callable[[], EngineStats]) -> None:
        disable_created_metrics()
        self._registry, self._labels = CollectorRegistry(), (model_name, "0")
        self._add_gauges(status)
        self._read("vllm:num_preemptions", "Requests that lost their pages.", lambda: {(): status().num_preemptions})
        self._read(
            "outrider:gpu_steps",
            "Passes, drafts and acceptances on a GPU, by the way that they ran.",
            lambda: {(path,): count for path, count in status().paths.items()},
            "path",
        )
        counter, histogram, family = self._counter, self._histogram, self._family
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.token_gap = histogram("inter_token_latency_seconds", "Time between an answer's steps.", _SECONDS)
        self.queue_time = histogram("request_queue_time_seconds", "Time from arrival to the first pass.", _SECONDS)
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens sought in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._drafts = counter("spec_decode_num_drafts", "Steps of one answer that checked drafts.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Drafts sent to the model.")
        self._verified = counter("spec_decode_num_verified_tokens", "Drafts that the model checked.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafts that were accepted.")
        self._accepted_at = family("spec_decode_num_accepted_tokens_per_pos", "Accepted drafts by depth.", "position")
        self._verified_at = family("spec_decode_num_verified_tokens_per_pos", "Checked drafts by depth.", "position")
        self._ended = family("request_success", "Answers that ended.", "finished_reason")
        self._first_token = histogram("time_to_first_token_seconds", "Time from arrival to the first token.", _SECONDS)
        self._token_time = histogram("request_time_per_output_token_seconds", "Mean time of a later token.", _SECONDS)
        self._latency = histogram("e2e_request_latency_seconds", "Time from arrival to the last token.", _SECONDS)
        self._prompt_size = histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._answer_size = histogram("request_generation_tokens", "Tokens in an answer.", _TOKENS)
        self._accepted_at("0")
        self._verified_at("0")
        for reason in ("stop", "length", "abort", "error"):
            self._ended(reason)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(name, text, _LABELS, registry=self._registry).labels(*self._labels).set_function(read)

    def add_replicas(self, count: int, *, running: Callable[[int], int], routed: Callable[[int], int]) -> None:
        name, text = "outrider:replica_requests_running", "Answers in each replica's batch."
        gauge = Gauge(name, text, (*_LABELS, "replica"), registry=self._registry)
        for index in range(count):
            gauge.labels(*self._labels, str(index)).set_function(partial(running, index))
        self._read(
            "outrider:replica_requests",
            "Answers given to each replica.",
            lambda: {(str(index),): routed(index) for index in range(count)},
            "replica",
        )

    def count_first_token(self, request: Request) -> None:
        self._first_token.observe(request.metrics.first_token_seconds)
        self._prompt_tokens.inc(request.num_prompt_tokens)
        self._queries.inc(request.num_prompt_tokens)
        self._hits.inc(request.num_cached_tokens or 0)

    def count_drafts(self, step: Step) -> None:
        num_drafted, num_accepted = len(step.parents) - 1, len(step.accepted)
        self._drafts.inc()
        self._drafted.inc(num_drafted)
        self._verified.inc(num_drafted)
        self._accepted.inc(num_accepted)
        for position in range(num_accepted):
            self._accepted_at(str(position)).inc()
        positions = [-1]
        for parent in step.parents[1:]:
            positions.append(positions[parent] + 1)
        for position in range(max(positions) + 1):
            self._verified_at(str(position)).inc(positions.count(position))

    def count_end(self, request: Request) -> None:
        self._ended(str(request.finish_reason)).inc()
        if request.finish_reason in ("stop", "length"):
            metrics = request.metrics
            self._latency.observe(metrics.first_token_seconds + metrics.decode_seconds)
            self._prompt_size.observe(request.num_prompt_tokens)
            self._answer_size.observe(request.num_generated)
            if request.num_generated > 1:
                self._token_time.observe(metrics.decode_seconds / (request.num_generated - 1))

    def _add_gauges(self, status: Callable[[], EngineStats]) -> None:
        def usage() -> float:
            return status().num_held_pages / status().num_pages

        self.gauge("vllm:num_requests_running", "Answers in the batch.", lambda: status().num_running)
        self.gauge("vllm:num_requests_waiting", "Answers in the queue.", lambda: status().num_waiting)
        self.gauge("vllm:kv_cache_usage_perc", "Share of pages held, 0 to 1.", usage)
        self.gauge("outrider:kv_cache_pages_held", "Pages that requests hold.", lambda: status().num_held_pages)
        process = psutil.Process()
        self.gauge("outrider:resident_memory_bytes", "Resident memory.", lambda: process.memory_info().rss)
        ProcessCollector(registry=self._registry)

    def _read(self, name: str, text: str, read: _Totals, *labels: str) -> None:
        self._registry.register(_ReadCounter(name, text, labels, self._labels, read))

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(f"vllm:{name}", text, _LABELS, registry=self._registry).labels(*self._labels)

    def _family(self, name: str, text: str, label: str) -> Callable[[str], Counter]:
        counter = Counter(f"vllm:{name}", text, (*_LABELS, label), registry=self._registry)
        return cache(lambda value: counter.labels(*self._labels, value))

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histogram:
        bounds = [round(bound, 6) for bound in buckets]
        return Histogram(f"vllm:{name}", text, _LABELS, registry=self._registry, buckets=bounds).labels(*self._labels)
