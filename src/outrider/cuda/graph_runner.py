"""The model runner for a GPU. It queues a step whole, with sampling and the commit, and waits for it once."""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree, pages_for
from outrider.cuda.buffers import Stopwatch
from outrider.cuda.graphs import Graphs
from outrider.cuda.verifier import FEW_SEQUENCES, MOVED_DEPTH, Verifier, VerifierInput, VerifierOutput
from outrider.engine.model_runner import ModelOutput, ModelRunner, ScheduledRequest, StepState, shape_of
from outrider.engine.planner import Planner
from outrider.engine.request import Request
from outrider.engine.scheduler import Scheduler
from outrider.interfaces import AuxHiddenStates, Drafter, Model, StepCosts
from outrider.kv_cache import KvCache
from outrider.ops import Ops
from outrider.ops.devices import synchronize
from outrider.ops.native import core

_DECAY = 0.998  # Counts decay at each step towards an optimistic prior, so every size is retried.
_PRIOR_TRIES = 2.0  # The weight of that prior.

_COUNTS = ("graph_passes", "eager_passes", "device_drafts", "host_drafts", "device_acceptances", "host_acceptances")
_PADDED_PROMPT_ROWS = 256  # beyond this, spare rows and their logits cost more than a graph saves
_WARM_RUNS = 5  # the first compiles, the second captures, and the fastest counts


class TreeSize(NamedTuple):
    depth: int
    num_nodes: int  # for each request
    tokens: float = 0.0  # expected of them in the whole batch


class TreeSizer:
    """Chooses the depth and size of trees that grow on the device, which must be fixed before the host sees a node.

    For each depth and each n, it tracks how often a step accepts one of the n likeliest nodes at that depth. Nodes are
    sorted by probability, so one step also tells what every smaller tree would have yielded.
    """

    def __init__(self, max_depth: int, max_nodes: int) -> None:
        self._depths, self._counts = np.arange(1, max_depth + 1)[:, None], np.arange(max_nodes + 1)
        each = 0.7 + 0.2 * np.log1p(self._counts) / np.log1p(max_nodes)
        self._prior_hits = _PRIOR_TRIES * each**self._depths * (self._counts >= self._depths)
        self._hits, self._tries = np.zeros_like(self._prior_hits), np.zeros_like(self._prior_hits)
        self._pass_seconds: dict[int, float] = {}  # by log2 of the number of requests, rounded up

    def choose(self, costs: StepCosts, num_requests: int, num_drafts: int, max_nodes: int) -> TreeSize | None:
        """The best size beside the drafts that are already planned, or None if no size gains more than it costs."""
        self._hits *= _DECAY
        self._tries *= _DECAY
        row_costs = np.array(costs.row_costs[num_drafts::num_requests][: min(max_nodes + 1, len(self._counts))])
        rates = ((self._hits + self._prior_hits) / (self._tries + _PRIOR_TRIES))[:, : len(row_costs)]
        tokens = num_requests * np.maximum.accumulate(rates.cumsum(0), axis=1)
        seconds = self._pass_seconds.get((num_requests - 1).bit_length(), 0.0) * (self._depths + 1)
        gains = tokens - (row_costs - row_costs[0]) - seconds * costs.tokens_per_second
        level, count = divmod(int(gains.argmax()), len(row_costs))
        return TreeSize(level + 1, count, float(tokens[level, count])) if gains[level, count] > 0 else None

    def record_acceptance(self, depth: int, num_nodes: int, accepted: Sequence[tuple[int, int]]) -> None:
        """Learn from one tree. Each accepted node is its depth and its rank among the grown nodes, both from 1."""
        self._tries[:depth, : num_nodes + 1] += 1
        for level, rank in accepted:
            self._hits[level - 1, rank : num_nodes + 1] += level <= depth

    def record_time(self, num_requests: int, depth: int, seconds: float) -> None:
        """Update the time of a pass. Starting and finishing a tree together count as one more pass."""
        key, seconds = (num_requests - 1).bit_length(), seconds / (depth + 1)
        self._pass_seconds[key] = core.smooth_seconds(self._pass_seconds.get(key, seconds), seconds)


class GraphRunner(ModelRunner):
    """The cache has one page more than the scheduler's pool. The last is the null page, which padding rows write to."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        cache: KvCache,
        scheduler: Scheduler,
        drafter: Drafter | None,
        graphs: Graphs,
        *,
        max_sequences: int,
        max_length: int,
    ) -> None:
        super().__init__(model, ops, cache, scheduler.max_rows, drafter.taps if drafter else ())
        assert cache.num_pages > scheduler.pool.num_pages
        self.graphs, self.counts = graphs, dict.fromkeys(_COUNTS, 0)
        self._scheduler, self._drafter_has_passes = scheduler, bool(drafter and drafter.scratch_slots)
        grower = self._grower = drafter.grower if drafter else None
        self.verifier = Verifier(
            model,
            ops,
            cache,
            graphs,
            max_rows=scheduler.max_rows,
            max_sequences=max_sequences,
            max_pages=pages_for(max_length + max(scheduler.max_rows, drafter.scratch_slots if drafter else 0)) + 1,
            aux=self._aux,
            grown=grower.nodes if grower else None,
            num_top=drafter.num_top_tokens if drafter else 0,
        )
        self._sizer = TreeSizer(grower.max_depth, grower.nodes.shape[1] - 1) if grower else TreeSizer(1, 1)
        self._stopwatch = Stopwatch(ops.device)
        # For the current step: the grower's nodes that fill each request's last rows, and the depth that it grew to.
        self._grown: dict[ScheduledRequest, range] = {}
        self._grown_depth = 0
        self._sampled: list[list[int] | None] = []  # See `ModelOutput`.

    @torch.inference_mode()
    def warm_up(self, planner: Planner) -> None:
        """Capture every graph, with batches aimed at the null page, and tell the planner what each costs."""
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        seconds = {size: self._time_pass(size) for size in reversed(self.verifier.buckets)}
        for size in self.verifier.buckets:
            if self.verifier.captures and min(size, self.verifier.max_sequences) > FEW_SEQUENCES:
                self.verifier.load([self._dummy_input(rows) for rows in (size - FEW_SEQUENCES, *[1] * FEW_SEQUENCES)])
                for _ in range(2):
                    self.verifier.run()
        if not self.cache.shape.has_state:
            planner.seed(seconds, padded=self.verifier.captures)
        if (grower := self._grower) is not None:
            for num_requests in reversed(grower.buckets):
                for sampled in (True, False):
                    for _ in range(3):
                        with self._stopwatch:
                            grower.dummy_run(num_requests, sampled)
                synchronize(self.ops.device)
                self._sizer.record_time(num_requests, grower.max_depth, self._stopwatch.seconds)

    def _dummy_input(self, size: int) -> VerifierInput:
        tree = Tree([0] * size, [-1] + [0] * (size - 1), [])
        return VerifierInput(Segment(tree, 0, [self.cache.num_pages - 1] * (size // PAGE_SIZE + 1)), size)

    def _time_pass(self, size: int) -> float:
        entries, times = [self._dummy_input(size)], []
        for _ in range(_WARM_RUNS):
            started = perf_counter()
            batch = self.verifier.load(entries)
            if self.verifier.captures:
                logits, _ = self.verifier.run()
            elif self.cache.shape.has_state:  # its state has no null page, so only acceptance is warmed up
                logits = torch.zeros(size, self.model.vocab_size, dtype=torch.float32, device=self.ops.device)
            else:
                logits = self.model.logits(self.model.forward(batch, self.cache, self._aux))
            self.verifier.sample_and_commit(logits, with_top=True)
            times.append(perf_counter() - started)
        return min(times)

    def launch(self, state: StepState) -> None:
        self._grown = {}
        if state.grows_on_device:
            self._grow(state)
        elif state.plan.budget is not None:
            self.counts["host_drafts"] += self._drafter_has_passes

    def run(self, state: StepState) -> ModelOutput:
        entries = []
        for item in state.work:
            request, grown = item.request, self._grown.get(item, range(0))
            filters = None if _needs_host(request) else request.params
            entries.append(VerifierInput(item.segment, item.num_scored, filters, request.noise_key, grown))
        batch, aux = self.verifier.load(entries), self._aux_for(state.work)
        logits = self._forward(state, batch, aux)
        self._sampled = [None] * len(entries)
        if not len(logits):
            return ModelOutput(logits, aux)
        verified = self.verifier.sample_and_commit(logits, with_top=bool(state.drafted))
        self._read_back(state, verified)
        return ModelOutput(logits, aux, self._sampled, verified.top)

    def commit(self, state: StepState) -> None:
        """Where the device sampled, it has also moved the accepted nodes down to `MOVED_DEPTH`."""
        paths = []
        for item, sampled in zip(state.work, self._sampled, strict=True):
            num_in_place = item.num_known + (0 if sampled is None else min(len(item.accepted), MOVED_DEPTH))
            rows = [*range(num_in_place), *item.committed_rows[num_in_place:]]
            paths.append((item.request.pages, item.request.num_committed, rows))
        self.cache.commit(paths)
        for item, nodes in self._grown.items():
            if not item.request.finish_reason:  # Otherwise its path may have been cut short.
                seeded = len(item.rows) - len(nodes)
                hits = [(depth, node - seeded + 1) for depth, node in enumerate(item.accepted, 1) if node >= seeded]
                self._sizer.record_acceptance(self._grown_depth, len(nodes), hits)
        self._grown = {}

    def _grow(self, state: StepState) -> None:
        """Queue the trees' growth, and give each request blank rows that the device will fill."""
        grower, budget = self._grower, state.plan.budget
        assert grower is not None and budget is not None
        reaches = {item: reach for item in state.drafted if (reach := grower.reach(item.request)) > 0}
        if not reaches:
            return
        size = TreeSize(grower.max_depth, budget.max_nodes)
        if budget.costs is not None:
            num_drafts = sum(len(item.rows) - 1 for item in state.drafted)
            room = grower.nodes.shape[1] - max(len(item.rows) for item in reaches)
            if (chosen := self._sizer.choose(budget.costs, len(reaches), num_drafts, room)) is None:
                return
            size = chosen
            state.plan = state.plan.add_drafts(size.num_nodes * len(reaches), size.tokens)
        free_rows, seeds, depths = self._scheduler.max_rows - shape_of(state.work).num_rows, [], []
        for item, reach in reaches.items():
            seed, depth = item.rows, min(reach, size.depth)
            wanted = size.num_nodes if budget.shape is None else sum(len(path) <= depth for path in budget.shape)
            if count := self._scheduler.reserve(item.request, len(seed) + min(wanted, free_rows)) - len(seed):
                item.rows = Tree(seed.tokens + [0] * count, seed.parents + [0] * count, seed.probs + [0.0] * count)
                first = len(self._grown) * grower.nodes.shape[1] + len(seed)
                self._grown[item], free_rows = range(first, first + count), free_rows - count
                seeds.append(seed)
                depths.append(depth)
        if self._grown:
            self._grown_depth = max(depths)
            with self._stopwatch:
                grower.grow([item.request for item in self._grown], seeds, depths)
            self.counts["device_drafts"] += 1

    def _forward(self, state: StepState, batch: Batch, aux: AuxHiddenStates | None) -> Tensor:
        largest = self.verifier.buckets[-1]
        max_rows = largest if state.is_decode_only else min(largest, _PADDED_PROMPT_ROWS)
        if (
            self.verifier.captures
            and len(batch.tokens) <= max_rows
            and aux is self._aux
            and not any(item.request.lacks_prompt_logprobs or _reads_images(item.request) for item in state.work)
        ):
            logits, replayed = self.verifier.run()
        else:
            self.verifier.insert_grown_nodes(batch)
            logits, replayed = self._logits(state.work, self.model.forward(batch, self.cache, aux)), False
        self.counts["graph_passes" if replayed else "eager_passes"] += 1
        return logits

    def _read_back(self, state: StepState, verified: VerifierOutput) -> None:
        """Take in what the device decided: the nodes that it grew, and the tokens that it sampled."""
        end = 0
        for index, item in enumerate(state.work):
            rows = slice(end, end := end + item.num_scored)
            if item in self._grown:
                item.rows = Tree(verified.tokens[rows], verified.parents[rows], item.rows.probs)
                assert verified.positions[rows] == [item.request.num_committed + depth for depth in item.rows.depths()]
            if item.num_scored and _needs_host(item.request):
                self.counts["host_acceptances"] += 1
            elif item.num_scored:
                self._sampled[index] = verified.sampled[rows]
                self.counts["device_acceptances"] += 1
        if self._grown:
            seconds = self._stopwatch.seconds
            state.draft_seconds += seconds
            state.justified_seconds += seconds
            self._sizer.record_time(len(self._grown), self._grown_depth, seconds)


def _needs_host(request: Request) -> bool:
    """Whether the host must sample, because each token needs penalties, a mask, a budget or logprobs."""
    is_limited = request.constraint is not None or (request.reasoning is not None and not request.reasoning.is_over)
    return is_limited or request.adjust_logits.applies(request.num_generated) or request.params.logprobs is not None


def _reads_images(request: Request) -> bool:
    """Whether a pass reads the request's images, which only its segment holds."""
    images = request.images
    return images is not None and (images.rope_positions is not None or not request.is_decoding or bool(images.extras))
