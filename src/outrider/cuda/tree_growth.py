"""Grows trees from a stepwise head in tensors alone, a level a pass, with shapes that no value changes.

Each pass runs `width` nodes of each request, and each offers `fan` children to the request's pool. The likeliest
offers run next, and at the end the likeliest of the whole pool are the tree, as in EAGLE-2. A fixed shape names both
choices in advance. The pool starts with the nodes that the host has already drafted, which are not offered twice.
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

_HOPELESS = -1e4  # the log-probability of an offer that holds nothing; minus infinity marks no offer at all


@dataclass(frozen=True)
class TreeLayout:
    depth: int
    width: int
    fan: int
    num_seeds: int  # places for the host's nodes, root included
    num_nodes: int  # in the tree, likewise
    runs: list[list[int]] | None = None  # for a fixed shape: each level's offers that run next
    order: list[int] | None = None  # and the tree's places in the pool

    @classmethod
    def of_shape(cls, shape: Shape) -> Self:
        depth, fan = len(shape[-1]), max(path[-1] for path in shape) + 1
        levels = [sorted({path[:-1] for path in shape if len(path) == level + 1}) for level in range(depth + 1)]
        width = max(map(len, levels))
        offers = {path: levels[len(path) - 1].index(path[:-1]) * fan + path[-1] for path in shape}
        runs = [[offers[path] for path in level] + [0] * (width - len(level)) for level in levels[1:]]
        order = [0, *(1 + (len(path) - 1) * width * fan + offers[path] for path in shape)]
        return cls(depth, width, fan, 1, len(order), runs, order)

    @property
    def scratch_slots(self) -> int:
        """After the root's."""
        return self.depth * self.width


class TreeBuffers:
    """The buffers for one number of requests. Call `start`, then `deepen` for each further level, then `finish`."""

    def __init__(
        self,
        ops: Ops,
        head: StepHead,
        cache: KvCache,
        layout: TreeLayout,
        given: dict[str, Tensor],
        batch: Batch,
        vocab: int,
    ) -> None:
        """`batch` runs the known tokens up to each root, and `given` holds the other inputs."""
        self._ops, self._head, self._cache, self._batch, self._vocab_size = ops, head, cache, batch, vocab
        self.layout, count = layout, len(batch.floors)
        self._states = given["states"][: len(batch.tokens)]
        self._given = {name: values[:count] for name, values in given.items()}
        width, offers = layout.width, layout.width * layout.fan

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
        # The pool.
        size = max(layout.num_seeds + layout.depth * offers, layout.num_nodes)
        self._pool_tokens, self._pool_parents = zeros(count, size, dtype=torch.int32), zeros(count, size)
        self._pool_scores = zeros(count, size, dtype=torch.float32)
        self._pool_depths = ((torch.arange(size, device=ops.device) - layout.num_seeds) // offers + 1).clamp(min=0)
        self._offering_rows = torch.arange(offers, device=ops.device) // layout.fan
        self._row_starts = torch.arange(count + 1, dtype=torch.int32, device=ops.device) * width
        self._order = None if layout.order is None else torch.tensor([layout.order] * count, device=ops.device)
        tables = [self._indices(level, count) for level in range(layout.depth)]
        self._table_sizes = [len(part) for part in tables[0]]
        self._table = torch.stack([torch.cat(parts) for parts in tables]).to(ops.device)

    def start(self, sampled: bool) -> None:
        batch, given = self._batch, self._given
        y = self._head.forward(batch, self._head.features(self._states), self._cache)
        offsets = given["starts"][:, None] + self._columns
        pages = batch.pages[batch.page_starts[:-1, None] + offsets // PAGE_SIZE]
        self._slots.copy_(pages * PAGE_SIZE + offsets % PAGE_SIZE)
        self._positions.copy_(given["starts"][:, None] + self._column_depths)
        self._level.zero_()
        self._places.zero_()
        self._scores.fill_(-torch.inf)[:, :1].zero_()
        self._pool_scores[:, : self.layout.num_seeds] = given["seed_scores"]
        self._offer(y[batch.row_starts[1:] - 1], self._this_level(), sampled)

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
        self._offer(self._head.forward(batch, self._features.flatten(0, 1), self._cache), indices, sampled)

    def finish(self, nodes: Tensor) -> None:
        """Write [requests, nodes, 3] tokens, parents and positions. When offers run out, the root gets spares."""
        scores = self._pool_scores.masked_fill(self._pool_depths > self._given["depths"][:, None], -torch.inf)
        order = self._order
        if order is None:  # the sort is stable and no child is likelier than its parent, so any prefix is a tree
            order = scores.sort(dim=1, descending=True, stable=True).indices[:, : self.layout.num_nodes]
        numbers = torch.arange(order.shape[1], device=order.device).expand_as(order)
        renumbered = torch.zeros_like(self._pool_parents).scatter_(1, order, numbers)
        offered = scores.gather(1, order) > -torch.inf
        nodes[..., 0] = self._pool_tokens.gather(1, order)
        nodes[..., 1] = renumbered.gather(1, self._pool_parents.gather(1, order)) * offered
        nodes[..., 2] = self._given["starts"][:, None] + torch.where(offered, self._pool_depths[order], 1)

    def _indices(self, level: int, count: int) -> list[Tensor]:
        """All that differs between levels. It is data, so that one graph serves them all."""
        layout, num_columns = self.layout, len(self._columns)
        num_run, offers = 1 + level * layout.width, layout.width * layout.fan
        flat, across = torch.arange(count * num_columns), torch.arange(layout.width)
        return [
            (flat // num_run).clamp(max=count - 1) * num_columns + flat % num_run,
            torch.arange(count + 1) * num_run,
            num_run - layout.width + across if level else across * 0,
            num_run + across,
            layout.num_seeds + level * offers + torch.arange(offers),
            torch.tensor(layout.runs[level]) if layout.runs else across,
        ]

    def _this_level(self) -> list[Tensor]:
        return list(self._table[self._level][0].split(self._table_sizes))

    def _offer(self, y: Tensor, indices: list[Tensor], sampled: bool) -> None:
        """Pool the children of the rows that have just run, and choose the next rows."""
        layout, given, head, count = self.layout, self._given, self._head, len(self._scores)
        columns, next_columns, places, runs = indices[2:]
        logits = head.logits(head.at_depths(y, self._level.expand(len(y))))
        tokens, logprobs = (part.unflatten(0, (count, -1)) for part in self._candidates(logits, sampled))
        feedback = head.feedback(y).unflatten(0, (count, -1)).expand_as(self._features)
        scores = (self._scores[..., None] + logprobs.nan_to_num(_HOPELESS).clamp(_HOPELESS, 0)).flatten(1)
        tokens = tokens.clamp(min=0).expand(-1, layout.width, -1).flatten(1)
        parents, own, fresh = self._places[:, self._offering_rows], places.expand(count, -1), scores
        if layout.num_seeds > 1:
            same = given["seed_parents"][:, None] == parents[..., None]
            seeded, twins = (same & (given["seed_tokens"][:, None] == tokens[..., None])).max(2)
            own, fresh = torch.where(seeded, twins, own), scores.masked_fill(seeded, -torch.inf)
        for pool, values in ((self._pool_tokens, tokens), (self._pool_parents, parents), (self._pool_scores, fresh)):
            pool.index_copy_(1, places, values)
        chosen = scores.topk(layout.width).indices if layout.runs is None else runs.expand(count, -1)
        for kept, values in ((self._tokens, tokens), (self._places, own), (self._scores, scores)):
            torch.gather(values, 1, chosen, out=kept)
        rows = self._offering_rows[chosen]
        self._features.copy_(feedback.gather(1, rows[..., None].expand_as(feedback)))
        self._parents.index_copy_(1, next_columns, columns[rows].int())
        self._level += 1

    def _candidates(self, logits: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
        """[rows, fan] target ids and log-probabilities, by the rule of `OpinionReader`."""
        ids, fan, repeats = self._head.token_ids, self.layout.fan, len(logits) // len(self._scores)
        if ids is None:
            logits = logits[:, : self._vocab_size].contiguous()
        if not sampled:
            top = self._ops.top_tokens(logits, fan)
            return top.tokens if ids is None else ids[top.tokens].int(), top.logprobs
        filters, keys, starts = (
            self._given[name].repeat_interleave(repeats, 0) for name in ("filters", "keys", "starts")
        )
        temperature, top_k, top_p, min_p, noisy = filters[..., None].unbind(1)
        top = self._ops.top_tokens(logits / temperature, min(max(fan, SAMPLED_CANDIDATES), logits.shape[1]))
        tokens, probs = top.tokens if ids is None else ids[top.tokens].int(), top.logprobs.exp()
        ranks = torch.arange(probs.shape[1], device=probs.device)
        dropped = (probs < min_p * probs[:, :1]) | (probs.cumsum(1) - probs >= top_p) | (ranks >= top_k)
        noise = self._ops.gumbel(keys, starts + 1 + self._level, tokens) * noisy
        best, order = (top.logprobs + noise).masked_fill(dropped, -torch.inf).topk(fan)
        total = torch.where(dropped[:, -1:], 1.0, probs.sum(1, keepdim=True))
        return tokens.gather(1, order), torch.where(noisy > 0, (temperature * best).log_softmax(1) + total.log(), best)
