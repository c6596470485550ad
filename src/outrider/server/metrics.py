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

from outrider.distributed.dp_router import Router
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.output_processor import Generation
from outrider.outputs import EngineStats, OutputDelta, Step

_LABELS = ("model_name", "engine")
_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

_Totals = Callable[[], dict[tuple[str, ...], int]]  # Reads a counter's totals, by the values of its labels.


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
    """One server's metrics. `count_delta` runs on the engine's thread, and any thread may call `render`."""

    def __init__(self, model_name: str, llm: LLMEngine) -> None:
        def stats() -> EngineStats:
            return llm.loop.stats()

        disable_created_metrics()
        self._registry, self._labels = CollectorRegistry(), (model_name, "0")
        self._add_gauges(stats, llm.cache_shape.page_bytes + llm.drafters.page_bytes)
        if llm.replicas is not None:
            self._add_replicas(llm.replicas.router)
        self._read("vllm:num_preemptions", "Requests that lost their pages.", lambda: {(): stats().num_preemptions})
        self._read(
            "outrider:gpu_steps",
            "Passes, drafts and acceptances on a GPU, by the way that they ran.",
            lambda: {(path,): count for path, count in stats().gpu_counts.items()},
            "path",
        )
        counter, histogram, family = self._counter, self._histogram, self._family
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._token_gap = histogram("inter_token_latency_seconds", "Time between an answer's steps.", _SECONDS)
        self._queue_time = histogram("request_queue_time_seconds", "Time from arrival to the first pass.", _SECONDS)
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

    def count_delta(self, generation: Generation, delta: OutputDelta) -> None:
        metrics, num_prompt_tokens = delta.metrics, len(generation.prompt_token_ids)
        self._generation_tokens.inc(len(delta.token_ids))
        if delta.token_ids and not delta.start:
            self._queue_time.observe(delta.queue_seconds)
            self._first_token.observe(metrics.first_token_seconds)
            self._prompt_tokens.inc(num_prompt_tokens)
            self._queries.inc(num_prompt_tokens)
            self._hits.inc(delta.num_cached_tokens)
        elif delta.token_ids:
            self._token_gap.observe(delta.last_step_seconds)
        if delta.last_step is not None and len(delta.last_step.tokens) > 1:
            self._count_drafts(delta.last_step)
        if delta.finish_reason:
            self._ended(delta.finish_reason).inc()
        if delta.finish_reason in ("stop", "length"):
            num_tokens = delta.start + len(delta.token_ids)
            self._latency.observe(metrics.first_token_seconds + metrics.decode_seconds)
            self._prompt_size.observe(num_prompt_tokens)
            self._answer_size.observe(num_tokens)
            if num_tokens > 1:
                self._token_time.observe(metrics.decode_seconds / (num_tokens - 1))

    def count_aborts(self, generations: Sequence[Generation]) -> None:
        """Count the unfinished answers of generations that are about to be released."""
        self._ended("abort").inc(sum(not answer.finish_reason for one in generations for answer in one.answers))

    def _count_drafts(self, step: Step) -> None:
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

    def _add_replicas(self, router: Router) -> None:
        name, text = "outrider:replica_requests_running", "Answers in each replica's batch."
        gauge = Gauge(name, text, (*_LABELS, "replica"), registry=self._registry)
        for index in range(len(router.loads)):
            running = partial(lambda index: router.replica_stats[index].num_running, index)
            gauge.labels(*self._labels, str(index)).set_function(running)
        self._read(
            "outrider:replica_requests",
            "Answers given to each replica.",
            lambda: {(str(replica.index),): replica.num_routed for replica in router.loads},
            "replica",
        )

    def _add_gauges(self, stats: Callable[[], EngineStats], page_bytes: int) -> None:
        def usage() -> float:
            return stats().num_held_pages / stats().num_pages

        self.gauge("vllm:num_requests_running", "Answers in the batch.", lambda: stats().num_running)
        self.gauge("vllm:num_requests_waiting", "Answers in the queue.", lambda: stats().num_waiting)
        self.gauge("vllm:kv_cache_usage_perc", "Share of pages held, 0 to 1.", usage)
        self.gauge("outrider:kv_cache_pages_held", "Pages that requests hold.", lambda: stats().num_held_pages)
        self.gauge(
            "outrider:kv_cache_resident_bytes",
            "Memory of the pages that have been used.",
            lambda: stats().num_touched_pages * page_bytes,
        )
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
