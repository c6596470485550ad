"""Learned drafters on a GPU: their passes as CUDA graphs, and an EAGLE head whose trees grow on the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.config import Shape
from outrider.cuda.buffers import PaddedBatch
from outrider.cuda.graphs import Graphs, bucket_of, buckets_up_to
from outrider.cuda.tree_growth import TreeBuffers, TreeLayout
from outrider.drafters.draft_heads import EagleDrafter
from outrider.drafters.draft_probs import NEARLY_GREEDY
from outrider.drafters.ensemble import AcceptanceMonitor
from outrider.drafters.learned import free_slots
from outrider.interfaces import DraftBudget, Drafter, Model, Proposal, RequestView, StepResult
from outrider.kv_cache import KvCache
from outrider.models.heads import BlockHead
from outrider.ops import Ops
from outrider.ops.reference import signed

_NODES_PER_SEQUENCE = 64  # for each sequence, those of earlier passes included
_SPARE_SLOTS = 640  # after a request's last token

_ROWS = (1, 4, 16, 32, 64, 128, 256)
_BLOCKS = (1, 2, 4, 8, 16, 32)

_DEPTH, _WIDTH, _NODES, _SEEDS = 8, 8, 64, 32  # limits of planned trees; the last two count the root
_MIN_SEED_PROB = 0.03  # The head does better than a matching drafter's less likely nodes.
_FREE_ROWS = 64  # A pass of the head with this many rows is taken to cost as much as one with a single row.
_MAX_DEPTH, _MAX_FANOUT, _MAX_SLOTS = 32, 32, 256  # of a fixed shape; the host grows a larger one
_MAX_BACKLOG = 32  # rows whose states may wait in the device's memory while the head is paused
_GREEDY = (1.0, torch.inf, torch.inf, 0.0, 0.0)  # temperature, top_k, top_p, min_p, and whether there is noise


class GraphDrafting(NamedTuple):
    """Adapts drafters to a GPU, with buffers sized for these limits. A drafter's last cache page is the null page."""

    graphs: Graphs
    max_sequences: int
    max_length: int  # of a request
    sees_trees: bool  # Whether the target needs each tree on the host, so that none may grow on the device.

    @property
    def max_pages(self) -> int:
        return (self.max_length + _SPARE_SLOTS) // PAGE_SIZE

    def capture_model(self, model: Model, cache: KvCache) -> Model:
        return cast(Model, CapturedModel(model, cache, self))

    def capture_block_head(self, head: BlockHead, cache: KvCache) -> Callable[[Batch], Tensor]:
        sequences = {count * head.block_size: count for count in buckets_up_to(_BLOCKS, self.max_sequences)}
        forward = partial(head.forward, cache=cache)
        return CapturedPass("block head's pass", forward, sequences, self, cache.device, cache.num_pages - 1)

    def grow_on_device(
        self, ops: Ops, target: Model, head: EagleDrafter, seeder: Drafter | None, on_host: Drafter, shape: Shape | None
    ) -> Drafter:
        if self.sees_trees or head.cache.shape.has_state:
            return on_host
        if shape is not None:
            layout, max_fanout = TreeLayout.of_shape(shape), min(_MAX_FANOUT, _num_columns(head, target.vocab_size))
            too_large = layout.depth > _MAX_DEPTH or layout.fanout > max_fanout or layout.scratch_slots > _MAX_SLOTS
            if too_large or seeder is not None:  # Only the host can rank several drafters' candidates together.
                return on_host
        return DeviceEagleDrafter(ops, target, head, seeder, on_host, shape, self)


class CapturedPass:
    """Runs a drafter's `forward` as a graph if the batch fits one. The next call overwrites the result."""

    def __init__(
        self,
        kind: str,
        forward: Callable[[Batch], Tensor],
        sequences: Mapping[int, int],
        limits: GraphDrafting,
        device: torch.device,
        null_page: int,
    ) -> None:
        """`sequences` has the number of sequences for each bucket of rows."""
        self._kind, self._forward, self._sequences, self._graphs = kind, forward, sequences, limits.graphs
        self._buckets, largest = sorted(sequences), max(sequences.values())
        self._max_nodes = self._buckets[-1] + largest * _NODES_PER_SEQUENCE
        self._inputs = PaddedBatch(device, self._buckets[-1], largest, limits.max_pages, null_page, {}, self._max_nodes)
        self._states: Tensor | None = None
        if device.type == "cuda":
            self.warm_up()

    @torch.inference_mode()
    def warm_up(self) -> None:
        for size in reversed(self._buckets):
            for _ in range(2):
                self._inputs.load([Segment(Tree.chain([0]), 0, [self._inputs.null_page])], size)
                self._inputs.send()
                self._graphs.run(self._kind, (id(self), size), partial(self._region, size))

    def __call__(self, batch: Batch) -> Tensor:
        num_rows, inputs = len(batch.tokens), self._inputs
        size = bucket_of(self._buckets, num_rows)
        fits = size in self._sequences and len(batch.parents) <= self._max_nodes
        if not fits or len(batch.pages) > len(inputs.host["pages"]) or not self._graphs.can_capture(self._kind):
            return self._forward(batch)
        inputs.load(batch.segments, size)
        inputs.send()
        for name in ("tokens", "positions"):  # the caller may have changed them
            inputs.device[name][:num_rows] = getattr(batch, name)
        self._graphs.run(self._kind, (id(self), size), partial(self._region, size))
        assert self._states is not None
        return self._states[:num_rows]

    def _region(self, size: int) -> None:
        states = self._forward(self._inputs.padded(size, self._sequences[size]))
        if self._states is None:  # in the very first run, which is never a capture
            self._states = states.new_empty(self._buckets[-1], states.shape[1])
        self._states[:size] = states


class CapturedModel:
    """A draft model whose `forward` is a `CapturedPass`, and so works only with the inputs cache."""

    def __init__(self, model: Model, cache: KvCache, limits: GraphDrafting) -> None:
        self._model, sequences = model, {size: min(size, limits.max_sequences) for size in _ROWS}
        forward = partial(model.forward, cache=cache)
        self._pass = CapturedPass("draft model's pass", forward, sequences, limits, cache.device, cache.num_pages - 1)

    def forward(self, batch: Batch, cache: KvCache) -> Tensor:
        return self._pass(batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class DeviceEagleDrafter(Drafter):
    """An EAGLE head whose trees grow on the device. It implements both `Drafter` and `DeviceTreeGrower`.

    Each tree starts from a seed: the matching drafters' tree, or else the root alone. `on_host` holds the same
    drafters, and serves the steps that the device cannot.
    """

    def __init__(
        self,
        ops: Ops,
        target: Model,
        head: EagleDrafter,
        matching: Drafter | None,
        on_host: Drafter,
        shape: Shape | None,
        limits: GraphDrafting,
    ) -> None:
        self._head, self._matching, self._on_host, self._graphs = head, matching, on_host, limits.graphs
        self.num_top_tokens = on_host.num_top_tokens
        self.buckets = buckets_up_to(
            [1 << power for power in range(limits.max_sequences.bit_length() + 1)], limits.max_sequences
        )
        num_seeds, columns = _SEEDS if matching else 1, _num_columns(head, target.vocab_size)
        widths = {count: min(max(_FREE_ROWS // count, 2), _WIDTH, columns) for count in self.buckets}
        layouts = {
            count: TreeLayout(_DEPTH, width, width, num_seeds, _NODES) if shape is None else TreeLayout.of_shape(shape)
            for count, width in widths.items()
        }
        widest, largest = layouts[1], self.buckets[-1]
        self.taps, self.max_depth = head.taps, widest.depth
        self.scratch_slots = max(on_host.scratch_slots, widest.scratch_slots)
        self.nodes = torch.zeros(largest, widest.num_nodes, 3, dtype=torch.int32, device=ops.device)
        extras = {
            **dict.fromkeys(("starts", "depths", "keys"), (torch.int64, (largest,))),
            **dict.fromkeys(("seed_tokens", "seed_parents"), (torch.int32, (largest, num_seeds))),
            "seed_scores": (torch.float32, (largest, num_seeds)),
            "filters": (torch.float32, (largest, len(_GREEDY))),
        }
        self._inputs = PaddedBatch(
            ops.device, _root_pass_rows(largest), largest, limits.max_pages, head.cache.num_pages - 1, extras
        )
        size = _root_pass_rows(largest), len(head.taps), target.hidden_size
        self._states = torch.zeros(size, dtype=torch.float32, device=ops.device)
        inputs = {name: self._inputs.device[name] for name in extras} | {"states": self._states}
        self._buffers: dict[int, TreeBuffers] = {}  # by number of requests
        for count, layout in layouts.items():
            batch = self._inputs.padded(_root_pass_rows(count), count)
            self._buffers[count] = TreeBuffers(ops, head.head, head.cache, layout, inputs, batch, target.vocab_size)
        self._proposer: Drafter | None = None  # of this step's host trees
        self._unseeded: set[int] = set()  # this step's requests whose first draft is the head's first choice
        self._monitor = AcceptanceMonitor(head.name)

    @property
    def grower(self) -> "DeviceEagleDrafter":  # type: ignore[override]
        return self  # as an attribute it would be a cycle, which would keep the device's memory after closing

    def _suits_device(self, requests: Sequence[RequestView]) -> bool:
        """The device ignores grammars and logit biases, so the host drafts better if most requests have them."""
        num_constrained = sum(bool(r.params.allowed_token_ids or r.params.logit_bias or r.constraint) for r in requests)
        return 2 * num_constrained <= len(requests) and all(request.images is None for request in requests)

    def propose(self, requests: Sequence[RequestView], budget: DraftBudget) -> Proposal:
        """Propose the seeds, or whole trees if this step does not suit the device."""
        self._unseeded = set()
        if not self._suits_device(requests):
            self._proposer = self._on_host
            return self._on_host.propose(requests, budget)
        self._proposer = self._matching
        if self._matching is None:
            return Proposal([Tree.chain(request.tokens[-1:]) for request in requests], grows_on_device=True)
        min_probs = [max(prob, _MIN_SEED_PROB) for prob in budget.min_probs[: _SEEDS - 1]]
        return self._matching.propose(requests, replace(budget, min_probs=min_probs))._replace(grows_on_device=True)

    def reach(self, request: RequestView) -> int:
        if not self._head.max_nodes(request):
            return 0
        levels = 1 + (free_slots(request) - 1) // self._buffers[1].layout.width
        return min(levels, request.max_length - len(request.tokens) - 1)  # a step also yields a token that is no draft

    def grow(self, requests: Sequence[RequestView], seeds: Sequence[Tree], depths: Sequence[int]) -> None:
        count = bucket_of(self.buckets, len(requests))
        segments, states = self._head.roots(requests, _root_pass_rows(count) - (count - len(requests)))
        host, sampled = self._inputs.host, False
        self._load(segments, count)
        for index, (request, seed, depth) in enumerate(zip(requests, seeds, depths, strict=True)):
            host["starts"][index], host["depths"][index] = len(request.tokens) - 1, depth
            host["seed_tokens"][index, : len(seed)] = seed.tokens
            host["seed_parents"][index, : len(seed)] = seed.parents
            host["seed_scores"][index, : len(seed)] = 1
            if (params := request.params).temperature > NEARLY_GREEDY:
                top_k = min(params.top_k, 2**30) if params.top_k > 0 else torch.inf
                host["filters"][index] = params.temperature, top_k, params.top_p, params.min_p, 1
                host["keys"][index], sampled = signed(request.noise_key), True
        torch.cat(states, out=self._states[: sum(map(len, states))])
        self._run(count, max(depths), sampled)
        self._head.record_hashes(requests)
        self._unseeded = {request.id for request, seed in zip(requests, seeds, strict=True) if len(seed) == 1}

    def dummy_run(self, num_requests: int, sampled: bool) -> None:
        self._load([], num_requests)
        self._run(num_requests, self.max_depth, sampled)

    def observe(self, done: StepResult) -> None:
        self._head.active = True  # Keeping up with prompts costs a device little.
        self._head.add_target_states(done.states)
        self._head.keep_up([item.request for item in done.states if item.will_draft], _MAX_BACKLOG)
        for request, tree, count in zip(done.requests, done.trees, done.num_new_tokens, strict=True):
            if count and request.id in self._unseeded:
                self._monitor.record(tree.tokens[1] == request.tokens[-count])
        if self._proposer is not None:
            self._proposer.observe(done._replace(states=()))  # The head has the states already.

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        return self._on_host.usable_prefix(pages, hashes)

    def release(self, request: RequestView) -> None:
        self._on_host.release(request)

    def wait_until_ready(self) -> None:
        self._on_host.wait_until_ready()

    def _load(self, segments: list[Segment], count: int) -> None:
        """Load the first pass. Padding sequences, and levels for which a request has no slots, use the null page."""
        scratch, null = self._buffers[count].layout.scratch_slots, [self._inputs.null_page]
        whole = []
        for segment in segments + [Segment(Tree.chain([0]), 0, [])] * (count - len(segments)):
            needed = (segment.num_committed + len(segment.tree) + scratch - 1) // PAGE_SIZE + 1
            whole.append(segment._replace(pages=[*segment.pages, *null * needed][:needed]))
        self._inputs.load(whole, _root_pass_rows(count))
        blank = {"starts": 0, "depths": 0, "seed_parents": -1, "seed_scores": -torch.inf, "filters": _GREEDY}
        for name, value in blank.items():
            self._inputs.host[name][:count] = value

    def _run(self, count: int, depth: int, sampled: bool) -> None:
        buffers = self._buffers[count]
        self._inputs.send()
        self._graphs.run("head's pass", (count, sampled, "root"), partial(buffers.start, sampled))
        for _ in range(depth - 1):
            self._graphs.run("head's pass", (count, sampled), partial(buffers.deepen, sampled))
        self._graphs.run("choice of drafts", count, lambda: buffers.finish(self.nodes[:count]))


def _root_pass_rows(num_requests: int) -> int:
    """The padded size of the first pass, which runs the tokens that the last step accepted and then the roots."""
    return min(16 * num_requests, max(_FREE_ROWS, 4 * num_requests))


def _num_columns(head: EagleDrafter, vocab_size: int) -> int:
    return vocab_size if head.head.token_ids is None else len(head.head.token_ids)
