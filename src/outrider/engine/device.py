"""The same loop on a device that runs ahead of the host: a step is queued whole, and waited for once."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.cache import Cache
from outrider.engine.loop import Engine, Pass, Work, load_of
from outrider.engine.planner import AdaptivePlanner, Planner
from outrider.engine.request import Request
from outrider.engine.scheduler import Scheduler, pages_for
from outrider.engine.sizer import Size, Sizer
from outrider.engine.verifier import FEW_SEQUENCES, MOVED_DEPTH, Entry, Verdict, Verifier
from outrider.graphs import Graphs, Stopwatch
from outrider.ops import Ops
from outrider.ops.devices import synchronize
from outrider.penalties import adjusts_logits
from outrider.protocols import Budget, Drafter, Grower, Model

_COUNTS = ("graph_passes", "eager_passes", "device_drafts", "host_drafts", "device_acceptances", "host_acceptances")
_PADDED_PROMPT_ROWS = 256  # beyond this, spare rows and their logits cost more than a graph saves
_WARM_RUNS = 5  # the first compiles, the second captures, and the fastest counts


@dataclass(slots=True)
class _Growth:
    """What the grower was asked for in this step."""

    budget: Budget
    depth: int = 0
    items: Sequence[Work] = ()


class DeviceEngine(Engine):
    """The cache has one page more than the scheduler's pool: the last is the null page."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        cache: Cache,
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
        self._sizer = Sizer(grower.max_depth, grower.nodes.shape[1] - 1) if grower else Sizer(1, 1)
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

    def _blank(self, size: int) -> Entry:
        tree = Tree([0] * size, [-1] + [0] * (size - 1), [])
        return Entry(Segment(tree, 0, [self.cache.num_pages - 1] * (size // PAGE_SIZE + 1)), size)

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

    def _propose(self, drafter: Drafter, requests: Sequence[Request], budget: Budget) -> list[Tree]:
        if self._grower is not None and self._grower.takes(requests):
            self._growth = _Growth(budget)
            return self._grower.seed(requests, budget, self.cache)
        self.counts["host_drafts"] += drafter.scratch_slots > 0  # it has passes of its own
        return drafter.propose(requests, budget, self.cache)

    def _draft(self, work: list[Work]) -> tuple[list[Work], float]:
        drafted, seconds = super()._draft(work)
        if self._grower is not None and self._growth is not None:
            self._grow(self._grower, self._growth, drafted, self.scheduler.max_rows - load_of(work).num_rows)
        return drafted, seconds

    def _grow(self, grower: Grower, growth: _Growth, drafted: list[Work], free_rows: int) -> None:
        """Queue the trees' growth, and give each request blank rows that the device will fill."""
        reaches = {item: reach for item in drafted if (reach := grower.reach(item.request)) > 0}
        if not reaches or (size := self._size(grower, growth.budget, drafted, list(reaches))) is None:
            return
        items, seeds, depths, shape = list[Work](), [], [], growth.budget.shape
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

    def _size(self, grower: Grower, budget: Budget, drafted: list[Work], items: list[Work]) -> Size | None:
        if budget.market is None:
            return Size(grower.max_depth, budget.max_nodes)
        num_bought = sum(len(item.rows) - 1 for item in drafted)
        room = grower.nodes.shape[1] - max(len(item.rows) for item in items)
        size = self._sizer.choose(budget.market, len(items), num_bought, room)
        if size is not None and isinstance(self.planner, AdaptivePlanner):
            self.planner.buy(size.num_nodes * len(items), size.tokens)
        return size

    def _batch(self, work: list[Work]) -> Batch:
        entries = []
        for item in work:
            request = item.request
            filters = None if _needs_host(request) else request.params
            entries.append(Entry(item.segment, item.num_scored, filters, request.noise_key, item.grown))
        return self.verifier.load(entries)

    def _forward(self, one: Pass) -> Tensor:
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

    def _take(self, one: Pass, verdict: Verdict) -> None:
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
            if growth.budget.market is not None:
                growth.budget.market.justified_seconds += seconds

    def _observe(self, one: Pass, logits: Tensor) -> float:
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
