"""The same loop on a device that runs ahead of the host: a step is queued whole, and waited for once."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.cuda.buffers import Stopwatch
from outrider.cuda.graphs import Graphs
from outrider.cuda.verifier import FEW_SEQUENCES, MOVED_DEPTH, Verifier, VerifierInput, VerifierOutput
from outrider.engine.engine import Engine, ScheduledRequest, StepState, shape_of
from outrider.engine.planner import AdaptivePlanner, Planner
from outrider.engine.request import Request
from outrider.engine.scheduler import Scheduler, pages_for
from outrider.interfaces import DeviceTreeGrower, DraftBudget, Drafter, Model, StepCosts
from outrider.kv_cache import KvCache
from outrider.ops import Ops
from outrider.ops.devices import synchronize
from outrider.penalties import adjusts_logits

_DECAY = 0.998  # for each step. As a size's record fades, hope takes over, and it is tried again
_HOPE = 2.0  # tries that the first guess counts as
_RECENT = 0.2

_COUNTS = ("graph_passes", "eager_passes", "device_drafts", "host_drafts", "device_acceptances", "host_acceptances")
_PADDED_PROMPT_ROWS = 256  # beyond this, spare rows and their logits cost more than a graph saves
_WARM_RUNS = 5  # the first compiles, the second captures, and the fastest counts


class TreeSize(NamedTuple):
    depth: int
    num_nodes: int  # for each request
    tokens: float = 0.0  # expected of them in the whole batch


class TreeSizer:
    """Keeps the chance that a step accepts a grown node at each depth, among the n likeliest, for each n.

    Nodes are in order of likelihood, so one step also tells what every smaller tree would have yielded.
    """

    def __init__(self, max_depth: int, max_nodes: int) -> None:
        self._depths, self._counts = np.arange(1, max_depth + 1)[:, None], np.arange(max_nodes + 1)
        each = 0.7 + 0.2 * np.log1p(self._counts) / np.log1p(max_nodes)
        self._hoped = _HOPE * each**self._depths * (self._counts >= self._depths)
        self._hits, self._tries = np.zeros_like(self._hoped), np.zeros_like(self._hoped)
        self._pass_seconds: dict[int, float] = {}  # by the binary length of the number of requests

    def choose(self, step_costs: StepCosts, num_requests: int, num_bought: int, most_nodes: int) -> TreeSize | None:
        """The best size beside the drafts that are already bought, or None if growing does not pay."""
        self._hits *= _DECAY
        self._tries *= _DECAY
        costs = np.array(step_costs.row_costs[num_bought::num_requests][: min(most_nodes + 1, len(self._counts))])
        chances = ((self._hits + self._hoped) / (self._tries + _HOPE))[:, : len(costs)]
        tokens = num_requests * np.maximum.accumulate(chances.cumsum(0), axis=1)
        seconds = self._pass_seconds.get((num_requests - 1).bit_length(), 0.0) * (self._depths + 1)
        worth = tokens - (costs - costs[0]) - seconds * step_costs.tokens_per_second
        level, count = divmod(int(worth.argmax()), len(costs))
        return TreeSize(level + 1, count, float(tokens[level, count])) if worth[level, count] > 0 else None

    def score(self, depth: int, num_nodes: int, accepted: Sequence[tuple[int, int]]) -> None:
        """Learn from one tree. Each accepted node is its depth and its rank among the grown nodes, both from 1."""
        self._tries[:depth, : num_nodes + 1] += 1
        for level, rank in accepted:
            self._hits[level - 1, rank : num_nodes + 1] += level <= depth

    def charge(self, num_requests: int, depth: int, seconds: float) -> None:
        """Starting and finishing a tree count as one more pass. A slow one may have been interrupted."""
        key, seconds = (num_requests - 1).bit_length(), seconds / (depth + 1)
        usual = self._pass_seconds.get(key, seconds)
        self._pass_seconds[key] = min(usual + _RECENT * (min(seconds, 2 * usual) - usual), 1.25 * seconds)


@dataclass(slots=True)
class _Growth:
    """What the grower was asked for in this step."""

    budget: DraftBudget
    depth: int = 0
    items: Sequence[ScheduledRequest] = ()


class DeviceEngine(Engine):
    """The cache has one page more than the scheduler's pool: the last is the null page."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        cache: KvCache,
        scheduler: Scheduler,
        drafter: Drafter | None,
        planner: Planner,
        graphs: Graphs,
        *,
        max_sequences: int,
        max_length: int,
    ) -> None:
        super().__init__(model, ops, cache, scheduler, drafter, planner)
        assert cache.num_pages > scheduler.pool.num_pages
        self.graphs, self.counts = graphs, dict.fromkeys(_COUNTS, 0)
        grower = self._grower = drafter.grower if drafter else None
        self.verifier = Verifier(
            model,
            ops,
            cache,
            graphs,
            max_rows=scheduler.max_rows,
            max_sequences=max_sequences,
            max_pages=pages_for(max_length + max(scheduler.max_rows, drafter.scratch_slots if drafter else 0)) + 1,
            taps=self._taps,
            grown=grower.nodes if grower else None,
            num_top=drafter.num_top_tokens if drafter else 0,
        )
        self._sizer = TreeSizer(grower.max_depth, grower.nodes.shape[1] - 1) if grower else TreeSizer(1, 1)
        self._stopwatch = Stopwatch(ops.device)
        self._growth: _Growth | None = None

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Capture every graph, with batches aimed at the null page, and tell the planner what each costs."""
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        seconds = {size: self._time_pass(size) for size in reversed(self.verifier.buckets)}
        for size in self.verifier.buckets:
            if self.verifier.captures and min(size, self.verifier.max_sequences) > FEW_SEQUENCES:
                self.verifier.load([self._blank(rows) for rows in (size - FEW_SEQUENCES, *[1] * FEW_SEQUENCES)])
                for _ in range(2):
                    self.verifier.run()
        if isinstance(self.planner, AdaptivePlanner) and not self.cache.shape.stateful:
            self.planner.seed(seconds, padded=self.verifier.captures)
        if (grower := self._grower) is not None:
            for num_requests in reversed(grower.buckets):
                for sampled in (True, False):
                    for _ in range(3):
                        with self._stopwatch:
                            grower.rehearse(num_requests, sampled)
                synchronize(self.ops.device)
                self._sizer.charge(num_requests, grower.max_depth, self._stopwatch.seconds)

    def _blank(self, size: int) -> VerifierInput:
        tree = Tree([0] * size, [-1] + [0] * (size - 1), [])
        return VerifierInput(Segment(tree, 0, [self.cache.num_pages - 1] * (size // PAGE_SIZE + 1)), size)

    def _time_pass(self, size: int) -> float:
        entries, times = [self._blank(size)], []
        for _ in range(_WARM_RUNS):
            started = perf_counter()
            batch = self.verifier.load(entries)
            if self.verifier.captures:
                logits, _ = self.verifier.run()
            elif self.cache.shape.stateful:  # its state has no null page, so only acceptance is warmed up
                logits = torch.zeros(size, self.model.vocab_size, dtype=torch.float32, device=self.ops.device)
            else:
                logits = self.model.logits(self.model.forward(batch, self.cache, self._taps))
            self.verifier.judge(logits, with_top=True)
            times.append(perf_counter() - started)
        return min(times)

    def _step(self) -> None:
        self._growth = None
        if (one := self._begin()) is None:
            return
        logits = self._forward(one)
        if len(logits):
            self._take(one, self.verifier.judge(logits, with_top=bool(one.drafted)))
        self._conclude(one, logits)

    def _propose(self, drafter: Drafter, requests: Sequence[Request], budget: DraftBudget) -> list[Tree]:
        if self._grower is not None and self._grower.takes(requests):
            self._growth = _Growth(budget)
            return self._grower.seed(requests, budget, self.cache)
        self.counts["host_drafts"] += drafter.scratch_slots > 0  # it has passes of its own
        return drafter.propose(requests, budget, self.cache)

    def _draft(self, work: list[ScheduledRequest]) -> tuple[list[ScheduledRequest], float]:
        drafted, seconds = super()._draft(work)
        if self._grower is not None and self._growth is not None:
            self._grow(self._grower, self._growth, drafted, self.scheduler.max_rows - shape_of(work).num_rows)
        return drafted, seconds

    def _grow(self, grower: DeviceTreeGrower, growth: _Growth, drafted: list[ScheduledRequest], free_rows: int) -> None:
        """Queue the trees' growth, and give each request blank rows that the device will fill."""
        reaches = {item: reach for item in drafted if (reach := grower.reach(item.request)) > 0}
        if not reaches or (size := self._size(grower, growth.budget, drafted, list(reaches))) is None:
            return
        items, seeds, depths, shape = list[ScheduledRequest](), [], [], growth.budget.shape
        for item, reach in reaches.items():
            seed, depth = item.rows, min(reach, size.depth)
            wanted = min(size.num_nodes if shape is None else sum(len(path) <= depth for path in shape), free_rows)
            if count := self.scheduler.reserve(item.request, len(seed) + wanted) - len(seed):
                item.rows = Tree(seed.tokens + [0] * count, seed.parents + [0] * count, seed.probs + [0.0] * count)
                first = len(items) * grower.nodes.shape[1] + len(seed)
                item.grown, free_rows = range(first, first + count), free_rows - count
                items.append(item)
                seeds.append(seed)
                depths.append(depth)
        if items:
            growth.items, growth.depth = items, max(depths)
            with self._stopwatch:
                grower.grow([item.request for item in items], seeds, depths)
            self.counts["device_drafts"] += 1

    def _size(
        self,
        grower: DeviceTreeGrower,
        budget: DraftBudget,
        drafted: list[ScheduledRequest],
        items: list[ScheduledRequest],
    ) -> TreeSize | None:
        if budget.step_costs is None:
            return TreeSize(grower.max_depth, budget.max_nodes)
        num_bought = sum(len(item.rows) - 1 for item in drafted)
        room = grower.nodes.shape[1] - max(len(item.rows) for item in items)
        size = self._sizer.choose(budget.step_costs, len(items), num_bought, room)
        if size is not None and isinstance(self.planner, AdaptivePlanner):
            self.planner.buy(size.num_nodes * len(items), size.tokens)
        return size

    def _batch(self, work: list[ScheduledRequest]) -> Batch:
        entries = []
        for item in work:
            request = item.request
            filters = None if _needs_host(request) else request.params
            entries.append(VerifierInput(item.segment, item.num_scored, filters, request.noise_key, item.grown))
        return self.verifier.load(entries)

    def _forward(self, one: StepState) -> Tensor:
        most = self.verifier.buckets[-1] if one.load else min(self.verifier.buckets[-1], _PADDED_PROMPT_ROWS)
        if (
            self.verifier.captures
            and len(one.batch.tokens) <= most
            and one.taps is self._taps
            and not any(item.request.lacks_prompt_logprobs or _places_images(item.request) for item in one.work)
        ):
            logits, replayed = self.verifier.run()
        else:
            self.verifier.graft(one.batch)
            logits, replayed = self._logits(one.work, self.model.forward(one.batch, self.cache, one.taps)), False
        self.counts["graph_passes" if replayed else "eager_passes"] += 1
        return logits

    def _take(self, one: StepState, verdict: VerifierOutput) -> None:
        end, one.top = 0, verdict.top
        for item in one.work:
            rows = slice(end, end := end + item.num_scored)
            if item.grown:
                item.rows = Tree(verdict.tokens[rows], verdict.parents[rows], item.rows.probs)
                assert verdict.positions[rows] == [item.request.num_committed + depth for depth in item.rows.depths()]
            if item.num_scored and _needs_host(item.request):
                self.counts["host_acceptances"] += 1
            elif item.num_scored:
                item.picks, item.num_moved = verdict.picks[rows], MOVED_DEPTH
                self.counts["device_acceptances"] += 1
        if (growth := self._growth) is not None and growth.items:
            seconds = self._stopwatch.seconds
            one.draft_seconds += seconds
            self._sizer.charge(len(growth.items), growth.depth, seconds)
            if growth.budget.step_costs is not None:
                growth.budget.step_costs.justified_seconds += seconds

    def _observe(self, one: StepState, logits: Tensor) -> float:
        if (growth := self._growth) is not None:
            for item in growth.items:
                if not item.request.finish_reason:  # or its path was cut short
                    seeded = len(item.rows) - len(item.grown)
                    grown = [
                        (depth, node - seeded + 1) for depth, node in enumerate(item.accepted, 1) if node >= seeded
                    ]
                    self._sizer.score(growth.depth, len(item.grown), grown)
        return super()._observe(one, logits)


def _needs_host(request: Request) -> bool:
    """Whether something must be done between one token of a step and the next."""
    params = request.params
    return (
        adjusts_logits(params, request.num_generated) or request.constraint is not None or params.logprobs is not None
    )


def _places_images(request: Request) -> bool:
    """Whether a pass reads the request's images, which only its segment holds."""
    images = request.images
    return images is not None and (images.rope_positions is not None or not request.is_decoding or bool(images.extras))
