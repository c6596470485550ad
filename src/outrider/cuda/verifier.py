"""The target's pass, acceptance and commit, queued on the device. The host waits once, for the result."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment
from outrider.cuda.buffers import Download, PaddedBatch
from outrider.cuda.graphs import Graphs, bucket_of, buckets_up_to
from outrider.interfaces import AuxHiddenStates, Model
from outrider.kv_cache import KvCache
from outrider.ops import Ops, TopTokens
from outrider.ops.interface import Filters, RowFilters
from outrider.ops.reference import signed

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
MOVED_DEPTH = 16  # The device moves accepted nodes down to this depth, and the host moves any deeper ones.
FEW_SEQUENCES = 4  # Such small batches have their own graphs, because each padding sequence costs attention time.
PASS = "target's pass"

_RESULTS = ("sampled", "tokens", "parents", "positions")


class VerifierInput(NamedTuple):
    """One request's part of a pass."""

    segment: Segment
    num_scored: int  # its last rows, which need logits
    filters: Filters | None = None  # None leaves its sampling and its commit to the host
    noise_key: int = 0
    grown: range = range(0)  # the grower's nodes that take the place of its last rows


class VerifierOutput(NamedTuple):
    """Each list has an entry for each scored row."""

    sampled: list[int]  # the target's next token
    tokens: list[int]
    parents: list[int]
    positions: list[int]
    top: TopTokens | None  # on the host


class Verifier:
    """Owns the buffers of the target's graphs. A step calls `load`, `run` or an eager pass, and `sample_and_commit`."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        cache: KvCache,
        graphs: Graphs,
        *,
        max_rows: int,
        max_sequences: int,
        max_pages: int,
        aux: AuxHiddenStates | None,
        grown: Tensor | None,
        num_top: int,
    ) -> None:
        """The cache's last page is the null page. `grown` is `DeviceTreeGrower.nodes`."""
        self._model, self._ops, self._cache, self._graphs = model, ops, cache, graphs
        self._aux, self._grown, self._num_top = aux, grown, min(num_top, model.vocab_size)
        self.buckets = buckets_up_to(BUCKETS, max_rows)
        types = dict.fromkeys(("sources", "scored", "roots", "paths", "keys"), torch.int64)
        types |= dict.fromkeys(RowFilters._fields, torch.float32) | {"top_k": torch.int32}
        extras = {name: (dtype, (max_rows,)) for name, dtype in types.items()}
        self._inputs = PaddedBatch(ops.device, max_rows, max_sequences, max_pages, cache.num_pages - 1, extras)
        top = max_rows, max(self._num_top, 1)
        results = {"rows": (torch.int32, (max_rows, len(_RESULTS))), "top_tokens": (torch.int32, top)}
        self._outputs = Download(results | {"top_logprobs": (torch.float32, top)}, ops.device)
        self._logits = torch.zeros(self.buckets[-1], model.vocab_size, dtype=torch.float32, device=ops.device)
        self._arange = np.arange(max_rows)
        self.max_sequences = max_sequences
        self._num_rows = self._num_scored = self._num_sequences = 0

    @property
    def captures(self) -> bool:
        return self._graphs.can_capture(PASS) and not self._cache.shape.has_state

    def load(self, entries: Sequence[VerifierInput]) -> Batch:
        """Upload a pass's inputs. The result is for an eager pass, which must call `insert_grown_nodes` on it first."""
        self._num_rows = sum(len(entry.segment.tree) for entry in entries)
        size, host, arange = bucket_of(self.buckets, self._num_rows), self._inputs.host, self._arange
        self._inputs.load([entry.segment for entry in entries], size)
        host["sources"][:size] = host["paths"][:size] = -1
        host["scored"][:size] = host["temperature"][:size] = 0
        host["roots"][:size] = arange[:size]
        end = last = num_paths = 0
        for segment, count, filters, key, grown in entries:
            end += len(segment.tree)
            own = slice(last, last := last + count)
            host["sources"][end - len(grown) : end] = arange[: len(grown)] + grown.start
            host["scored"][own], host["roots"][own] = arange[end - count : end], own.start
            if filters is not None:
                host["temperature"][own], host["keys"][own] = filters.temperature, signed(key)
                host["top_p"][own], host["min_p"][own] = filters.top_p, filters.min_p
                host["top_k"][own] = min(filters.top_k, self._model.vocab_size)
                if count > 1:
                    host["paths"][own] = num_paths * MOVED_DEPTH
                    num_paths += 1
        self._num_scored, self._num_sequences = last, len(entries)
        self._inputs.send()
        return self._inputs.exact()

    def insert_grown_nodes(self, batch: Batch) -> None:
        """Overwrite the placeholder rows with the nodes that grew on the device."""
        if self._grown is not None:
            sources = self._inputs.device["sources"][: len(batch.tokens)]
            nodes, is_grown = self._grown.flatten(0, 1)[sources.clamp(min=0)], sources >= 0
            for column, values in zip((batch.tokens, batch.parents, batch.positions), nodes.unbind(1), strict=True):
                torch.where(is_grown, values, column, out=column)

    def run(self) -> tuple[Tensor, bool]:
        """Run the loaded pass, padded to a bucket. Returns the scored rows' logits, and whether a graph made them."""
        size = bucket_of(self.buckets, self._num_rows)
        shape = size, min(size, self.max_sequences, FEW_SEQUENCES if self._num_sequences <= FEW_SEQUENCES else size)
        return self._logits[: self._num_scored], self._graphs.run(PASS, shape, partial(self._forward, *shape))

    def sample_and_commit(self, logits: Tensor, with_top: bool) -> VerifierOutput:
        """Sample the scored rows, walk the trees, commit the paths, and wait for all that has been queued."""
        count, with_top = self._num_scored, with_top and self._num_top > 0
        if count > self.buckets[-1]:
            self._accept(logits)
            if with_top:
                self._top_tokens(logits)
        else:
            if logits.data_ptr() != self._logits.data_ptr():
                self._logits[:count] = logits
            padded = self._logits[: bucket_of(self.buckets, count)]
            self._graphs.run("acceptance", len(padded), partial(self._accept, padded))
            if with_top:
                self._graphs.run("ranking of tokens", len(padded), partial(self._top_tokens, padded))
        results, top = self._outputs.fetch(), None
        if with_top:
            tokens, logprobs = (torch.from_numpy(results[name][:count]) for name in ("top_tokens", "top_logprobs"))
            top = TopTokens(tokens, logprobs, torch.zeros(count))
        sampled, tokens, parents, positions = results["rows"][:count].T.tolist()
        return VerifierOutput(sampled, tokens, parents, positions, top)

    def _forward(self, size: int, num_sequences: int) -> None:
        batch = self._inputs.padded(size, num_sequences)
        self.insert_grown_nodes(batch)
        hidden = self._model.forward(batch, self._cache, self._aux)
        self._logits[:size] = self._model.logits(hidden[self._inputs.device["scored"][:size]])

    def _accept(self, logits: Tensor) -> None:
        size, inputs = len(logits), self._inputs.device
        scored, roots, paths, keys = (inputs[name][:size] for name in ("scored", "roots", "paths", "keys"))
        tokens, parents, positions, slots = (inputs[name][scored] for name in (*_RESULTS[1:], "slots"))
        filters = RowFilters(*(inputs[name][:size] for name in RowFilters._fields))
        sampled = self._ops.sample_rows(logits, filters, keys, positions + 1)
        torch.stack([sampled, tokens, parents, positions], 1, out=self._outputs.device["rows"][:size])
        if size == 1:
            return
        depths = positions - positions[roots]
        moved = _accepted_mask(tokens, parents, roots, sampled) & (paths >= 0) & (depths <= MOVED_DEPTH)
        spare = min(size // 2, self.max_sequences) * MOVED_DEPTH
        moves = slots.new_full((spare + 1, 2), self._inputs.null_page * PAGE_SIZE)
        moves[torch.where(moved, paths + depths - 1, spare)] = torch.stack([slots, slots[roots + depths]], 1)
        self._cache.move(moves[:spare].view(-1, MOVED_DEPTH, 2))

    def _top_tokens(self, logits: Tensor) -> None:
        top, results = self._ops.top_tokens(logits, self._num_top), self._outputs.device
        results["top_tokens"][: len(logits)] = top.tokens
        results["top_logprobs"][: len(logits)] = top.logprobs


def _accepted_mask(tokens: Tensor, parents: Tensor, roots: Tensor, sampled: Tensor) -> Tensor:
    """Mark the accepted drafts, down to `MOVED_DEPTH`. Like `Tree.child`, it takes the first of equal siblings."""
    size = len(tokens)
    own = torch.arange(size, device=tokens.device)
    is_root = roots == own
    above = torch.where(is_root, own, roots + parents)
    right = torch.where((tokens == sampled[above]) & ~is_root, own, size)
    reached = is_root | (torch.full_like(own, size).scatter_reduce_(0, above, right, "amin")[above] == own)
    for _ in range((min(size - 1, MOVED_DEPTH) - 1).bit_length()):  # each round looks twice as far up
        reached, above = reached & reached[above], above[above]
    return reached & ~is_root
