"""The GPU's self-check at the sizes that do a model's work, where Triton compiles other code than for small ones."""

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Tree
from outrider.cuda.graphs import Graphs
from outrider.ops import KernelOps, KvHeads, Norm, Ops
from outrider.ops.interface import as_pages

_INPUTS = 1536  # enough groups to fill every stage of the matmuls' pipelines
_ROW_COUNTS = (3, 70, 130)  # one for each shape of tile
_HEAD_DIM, _NUM_HEADS, _NUM_PAGES = 128, 4, 14
_TOLERANCE = 0.03  # for each row, so that a wrong one cannot hide among many
_CHECKED = "self-check"


class _Work:
    """The same weights, cache and inputs on any ops."""

    def __init__(self, ops: Ops, weight_type: str) -> None:
        self._ops, self._generator = ops, torch.Generator().manual_seed(0)
        self._gated = ops.pack([self.random(48, _INPUTS) / 32 for _ in range(2)], weight_type, gated=True)
        self._plain = ops.pack([self.random(_HEAD_DIM, _INPUTS) / 32], weight_type)
        self._norm = Norm(self.random(_INPUTS), 1e-6)
        size = PAGE_SIZE * _HEAD_DIM
        pages = self.random(1, _NUM_PAGES, 2, size).to(torch.float32 if weight_type == "float32" else torch.float16)
        self._kv = KvHeads(as_pages(ops, pages.new_empty(pages.numel()), _NUM_PAGES, size).copy_(pages), _HEAD_DIM)
        # A prompt's chunk fills several blocks of queries, and both contexts span several tiles of scattered pages.
        chunk = Tree.chain([0] * 35), 70, range(_NUM_PAGES - 1, 0, -2)
        tree = Tree([0] * 6, [-1, 0, 0, 2, 1, 3], []), 94, range(0, _NUM_PAGES, 2)
        self.batch = Batch.build([(rows, start, list(own)) for rows, start, own in (chunk, tree)], ops.device)
        self._angles = ops.rope_angles(self.batch.positions, self.random(_HEAD_DIM // 2), 1.0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self._ops.device)

    def attend(self, qkv: Tensor) -> Tensor:
        queries = self._ops.rope_and_store(qkv, self._angles, None, self.batch, self._kv)
        return self._ops.attend(queries, self.batch, self._kv, _HEAD_DIM**-0.5, 0)

    def results(self) -> dict[str, Tensor]:
        ops, results = self._ops, {}
        for count in _ROW_COUNTS:
            x, residual = self.random(count, _INPUTS), self.random(count, _HEAD_DIM)
            results[f"gated linear of {count} rows"] = ops.linear(x, self._gated, self._norm)
            results[f"linear of {count} rows"] = ops.linear(x, self._plain, None, residual)
        qkv = self.random(len(self.batch.tokens), (_NUM_HEADS + 2) * _HEAD_DIM)
        return results | {"attention in blocks of rows": self.attend(qkv)}

    def layer(self, x: Tensor) -> Tensor:
        projected = self._ops.linear(x, self._plain, self._norm)
        return self.attend(torch.cat([projected.roll(head, 1) for head in range(_NUM_HEADS + 2)], 1))


def _agree(result: Tensor, expected: Tensor) -> bool:
    result, expected = result.cpu(), expected.cpu()
    return bool(((result - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all())


def find_fault_at_size(ops: KernelOps, weight_type: str) -> str | None:
    """The name of the first op that differs from the reference, or None."""
    expected, results = _Work(ops.twin(), weight_type).results(), _Work(ops, weight_type).results()
    return next((name for name in results if not _agree(results[name], expected[name])), None)


def replays_faithfully(ops: Ops, weight_type: str, graphs: Graphs) -> bool:
    """Whether a graph of a small layer, replayed on new inputs, gives what the kernels give without it."""
    work = _Work(ops, weight_type)
    num_rows = len(work.batch.tokens)
    x, out = work.random(num_rows, _INPUTS), work.random(num_rows, _NUM_HEADS * _HEAD_DIM)

    def region() -> None:
        out.copy_(work.layer(x))

    for _ in ("dry run", "capture", "replay"):
        x.copy_(work.random(num_rows, _INPUTS))
        graphs.run(_CHECKED, (), region)
    return _agree(out, work.layer(x))
