"""Grows an EAGLE head's trees on the device, one level a pass, in tensors whose shapes never depend on their values.

Each pass expands `width` nodes of each request, and each node adds `fanout` children to the request's candidates. As
in EAGLE-2, the likeliest children are expanded next, and the likeliest of all candidates form the tree. A fixed shape
makes both choices in advance. The candidates start with the seed nodes from the host, which are not added twice.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch
from outrider.config import Shape
from outrider.drafters.draft_probs import SAMPLED_CANDIDATES
from outrider.kv_cache import KvCache
from outrider.models.heads import StepHead
from outrider.ops import Ops

_MIN_LOGPROB = -1e4  # of a candidate, because minus infinity marks an empty place


@dataclass(frozen=True)
class TreeLayout:
    depth: int
    width: int
    fanout: int
    num_seeds: int  # places for the host's nodes, root included
    num_nodes: int  # in the tree, likewise
    runs: list[list[int]] | None = None  # for a fixed shape: which of each level's children are expanded next
    order: list[int] | None = None  # for a fixed shape: each node's index among the candidates

    @classmethod
    def of_shape(cls, shape: Shape) -> Self:
        depth, fanout = len(shape[-1]), max(path[-1] for path in shape) + 1
        levels = [sorted({path[:-1] for path in shape if len(path) == level + 1}) for level in range(depth + 1)]
        width = max(map(len, levels))
        children = {path: levels[len(path) - 1].index(path[:-1]) * fanout + path[-1] for path in shape}
        runs = [[children[path] for path in level] + [0] * (width - len(level)) for level in levels[1:]]
        order = [0, *(1 + (len(path) - 1) * width * fanout + children[path] for path in shape)]
        return cls(depth, width, fanout, 1, len(order), runs, order)

    @property
    def scratch_slots(self) -> int:
        """The slots that it needs after the root's."""
        return self.depth * self.width


class TreeBuffers:
    """The buffers for one number of requests. Call `start`, then `deepen` for each further level, then `finish`."""

    def __init__(
        self,
        ops: Ops,
        head: StepHead,
        cache: KvCache,
        layout: TreeLayout,
        inputs: dict[str, Tensor],
        batch: Batch,
        vocab: int,
    ) -> None:
        """`batch` runs the known tokens up to each root, and `inputs` holds the other inputs."""
        self._ops, self._head, self._cache, self._batch, self._vocab_size = ops, head, cache, batch, vocab
        self.layout, count = layout, len(batch.floors)
        self._states = inputs["states"][: len(batch.tokens)]
        self._inputs = {name: values[:count] for name, values in inputs.items()}
        width, children = layout.width, layout.width * layout.fanout

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=ops.device)

        self._level = zeros(1)
        # The nodes that run next.
        self._tokens, self._places = zeros(count, width, dtype=torch.int32), zeros(count, width)
        self._scores = zeros(count, width, dtype=torch.float32)
        self._features = zeros(count, width, head.features(self._states[:1]).shape[1], dtype=torch.float32)
        # All that have run, as the head's cache holds them: the root, and then `width` for each level.
        self._parents, self._positions, self._slots = zeros(3, count, 1 + layout.scratch_slots, dtype=torch.int32)
        self._parents[:, 0] = -1
        self._columns = torch.arange(1 + layout.scratch_slots, device=ops.device)
        self._column_depths = (self._columns + width - 1) // width
        # The candidates.
        size = max(layout.num_seeds + layout.depth * children, layout.num_nodes)
        self._all_tokens, self._all_parents = zeros(count, size, dtype=torch.int32), zeros(count, size)
        self._all_scores = zeros(count, size, dtype=torch.float32)
        self._all_depths = ((torch.arange(size, device=ops.device) - layout.num_seeds) // children + 1).clamp(min=0)
        self._parent_rows = torch.arange(children, device=ops.device) // layout.fanout
        self._row_starts = torch.arange(count + 1, dtype=torch.int32, device=ops.device) * width
        self._order = None if layout.order is None else torch.tensor([layout.order] * count, device=ops.device)
        tables = [self._indices(level, count) for level in range(layout.depth)]
        self._table_sizes = [len(part) for part in tables[0]]
        self._table = torch.stack([torch.cat(parts) for parts in tables]).to(ops.device)

    def start(self, sampled: bool) -> None:
        batch, inputs = self._batch, self._inputs
        y = self._head.forward(batch, self._head.features(self._states), self._cache)
        offsets = inputs["starts"][:, None] + self._columns
        pages = batch.pages[batch.page_starts[:-1, None] + offsets // PAGE_SIZE]
        self._slots.copy_(pages * PAGE_SIZE + offsets % PAGE_SIZE)
        self._positions.copy_(inputs["starts"][:, None] + self._column_depths)
        self._level.zero_()
        self._places.zero_()
        self._scores.fill_(-torch.inf)[:, :1].zero_()
        self._all_scores[:, : self.layout.num_seeds] = inputs["seed_scores"]
        self._add_children(y[batch.row_starts[1:] - 1], self._this_level(), sampled)

    def deepen(self, sampled: bool) -> None:
        indices = self._this_level()
        nodes, node_starts, columns = indices[:3]
        batch = self._batch._replace(
            tokens=self._tokens.flatten(),
            positions=self._positions[:, columns].flatten(),
            slots=self._slots[:, columns].flatten(),
            node_positions=self._positions.flatten()[nodes],
            parents=self._parents.flatten()[nodes],
            row_starts=self._row_starts,
            node_starts=node_starts.int(),
        )
        self._add_children(self._head.forward(batch, self._features.flatten(0, 1), self._cache), indices, sampled)

    def finish(self, nodes: Tensor) -> None:
        """Write [requests, nodes, 3] tokens, parents and positions. Any padding nodes hang off the root."""
        scores = self._all_scores.masked_fill(self._all_depths > self._inputs["depths"][:, None], -torch.inf)
        order = self._order
        if order is None:  # the sort is stable and no child is likelier than its parent, so any prefix is a tree
            order = scores.sort(dim=1, descending=True, stable=True).indices[:, : self.layout.num_nodes]
        numbers = torch.arange(order.shape[1], device=order.device).expand_as(order)
        renumbered = torch.zeros_like(self._all_parents).scatter_(1, order, numbers)
        filled = scores.gather(1, order) > -torch.inf
        nodes[..., 0] = self._all_tokens.gather(1, order)
        nodes[..., 1] = renumbered.gather(1, self._all_parents.gather(1, order)) * filled
        nodes[..., 2] = self._inputs["starts"][:, None] + torch.where(filled, self._all_depths[order], 1)

    def _indices(self, level: int, count: int) -> list[Tensor]:
        """The indices that differ between levels. They are kept in a tensor, so that one graph serves all levels."""
        layout, num_columns = self.layout, len(self._columns)
        num_run, children = 1 + level * layout.width, layout.width * layout.fanout
        flat, across = torch.arange(count * num_columns), torch.arange(layout.width)
        return [
            (flat // num_run).clamp(max=count - 1) * num_columns + flat % num_run,
            torch.arange(count + 1) * num_run,
            num_run - layout.width + across if level else across * 0,
            num_run + across,
            layout.num_seeds + level * children + torch.arange(children),
            torch.tensor(layout.runs[level]) if layout.runs else across,
        ]

    def _this_level(self) -> list[Tensor]:
        return list(self._table[self._level][0].split(self._table_sizes))

    def _add_children(self, y: Tensor, indices: list[Tensor], sampled: bool) -> None:
        """Add the children of the rows that have just run to the candidates, and choose the next rows."""
        layout, inputs, head, count = self.layout, self._inputs, self._head, len(self._scores)
        columns, next_columns, places, runs = indices[2:]
        logits = head.logits(head.at_depths(y, self._level.expand(len(y))))
        tokens, logprobs = (part.unflatten(0, (count, -1)) for part in self._top_children(logits, sampled))
        feedback = head.feedback(y).unflatten(0, (count, -1)).expand_as(self._features)
        scores = (self._scores[..., None] + logprobs.nan_to_num(_MIN_LOGPROB).clamp(_MIN_LOGPROB, 0)).flatten(1)
        tokens = tokens.clamp(min=0).expand(-1, layout.width, -1).flatten(1)
        parents, own, fresh = self._places[:, self._parent_rows], places.expand(count, -1), scores
        if layout.num_seeds > 1:
            same = inputs["seed_parents"][:, None] == parents[..., None]
            seeded, duplicates = (same & (inputs["seed_tokens"][:, None] == tokens[..., None])).max(2)
            own, fresh = torch.where(seeded, duplicates, own), scores.masked_fill(seeded, -torch.inf)
        for column, values in ((self._all_tokens, tokens), (self._all_parents, parents), (self._all_scores, fresh)):
            column.index_copy_(1, places, values)
        chosen = scores.topk(layout.width).indices if layout.runs is None else runs.expand(count, -1)
        for kept, values in ((self._tokens, tokens), (self._places, own), (self._scores, scores)):
            torch.gather(values, 1, chosen, out=kept)
        rows = self._parent_rows[chosen]
        self._features.copy_(feedback.gather(1, rows[..., None].expand_as(feedback)))
        self._parents.index_copy_(1, next_columns, columns[rows].int())
        self._level += 1

    def _top_children(self, logits: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
        """[rows, fanout] target ids and log-probabilities, by the rule of `DraftProbsReader`."""
        ids, fanout, repeats = self._head.token_ids, self.layout.fanout, len(logits) // len(self._scores)
        if ids is None:
            logits = logits[:, : self._vocab_size].contiguous()
        if not sampled:
            top = self._ops.top_tokens(logits, fanout)
            return top.tokens if ids is None else ids[top.tokens].int(), top.logprobs
        filters, keys, starts = (
            self._inputs[name].repeat_interleave(repeats, 0) for name in ("filters", "keys", "starts")
        )
        temperature, top_k, top_p, min_p, noisy = filters[..., None].unbind(1)
        top = self._ops.top_tokens(logits / temperature, min(max(fanout, SAMPLED_CANDIDATES), logits.shape[1]))
        tokens, probs = top.tokens if ids is None else ids[top.tokens].int(), top.logprobs.exp()
        ranks = torch.arange(probs.shape[1], device=probs.device)
        dropped = (probs < min_p * probs[:, :1]) | (probs.cumsum(1) - probs >= top_p) | (ranks >= top_k)
        noise = self._ops.gumbel(keys, starts + 1 + self._level, tokens) * noisy
        best, order = (top.logprobs + noise).masked_fill(dropped, -torch.inf).topk(fanout)
        total = torch.where(dropped[:, -1:], 1.0, probs.sum(1, keepdim=True))
        return tokens.gather(1, order), torch.where(noisy > 0, (temperature * best).log_softmax(1) + total.log(), best)
