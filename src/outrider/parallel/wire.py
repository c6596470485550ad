"""A command's arguments as one int32 tensor."""

import pickle
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.batch import Batch, Segment, Tree

_INT, _LIST, _TOKENS, _ROWS, _BATCH, _HANDLE, _PICKLED = range(7)
_NO_IMAGES = -1


class Pickled(NamedTuple):
    """For commands that are rare."""

    value: Any


def encode(values: Sequence[object], handle_of: Callable[[Any], int]) -> tuple[Tensor, list[Tensor]]:
    """The words, which start with their count, and the float tensors, which travel apart on their own device."""
    words, apart = array("i", [0]), list[Tensor]()

    def put(value: object) -> None:
        if isinstance(value, int):
            words.extend((_INT, value))
        elif isinstance(value, Batch):
            words.extend((_BATCH, *map(len, value.tensors)))
            words.frombytes(torch.cat(value.tensors).cpu().numpy().tobytes())
            for segment in value.segments:
                words.extend((segment.owner, _NO_IMAGES if segment.images is None else handle_of(segment.images)))
        elif isinstance(value, Pickled):
            data = pickle.dumps(value.value)
            words.extend((_PICKLED, -(-len(data) // 4)))
            words.frombytes(data + bytes(-len(data) % 4))
        elif isinstance(value, Tensor) and value.is_floating_point():
            words.extend((_ROWS, value.ndim, *value.shape))
            apart.append(value.contiguous())
        elif isinstance(value, Tensor):
            words.extend((_TOKENS, len(value), *value.tolist()))
        elif isinstance(value, list | tuple):
            words.extend((_LIST, len(value)))
            for item in value:
                put(item)
        else:
            words.extend((_HANDLE, handle_of(value)))

    put(values)
    words[0] = len(words)
    return torch.frombuffer(words, dtype=torch.int32), apart


def decode(
    message: Tensor, device: torch.device, object_of: Callable[[int], Any], receive: Callable[[Tensor], Tensor]
) -> list[Any]:
    """`receive` fills each float tensor."""
    words = iter(message[1:].tolist())

    def counted() -> list[int]:
        return list(islice(words, next(words)))

    def get() -> Any:
        kind = next(words)
        if kind == _INT:
            return next(words)
        if kind == _BATCH:
            return _batch(words, device, object_of)
        if kind == _PICKLED:
            return Pickled(pickle.loads(array("i", counted()).tobytes()))
        if kind == _HANDLE:
            return object_of(next(words))
        if kind == _ROWS:
            return receive(torch.empty(counted(), dtype=torch.float32, device=device))
        if kind == _TOKENS:
            return torch.tensor(counted(), dtype=torch.int32, device=device)
        return [get() for _ in range(next(words))]

    return get()


def _batch(words: Iterator[int], device: torch.device, object_of: Callable[[int], Any]) -> Batch:
    sizes = list(islice(words, len(Batch._fields) - 1))
    flat = array("i", islice(words, sum(sizes)))
    rest = iter(flat)
    lists: Any = Batch._make([*(list(islice(rest, size)) for size in sizes), []])
    starts = map(pairwise, (lists.row_starts, lists.node_starts, lists.page_starts))
    segments = []
    for floor, rows, nodes, pages in zip(lists.floors, *starts, strict=True):
        tokens, parents = lists.tokens[slice(*rows)], lists.parents[slice(*nodes)]
        earlier, owner, shown = len(parents) - len(tokens), next(words), next(words)
        tree = Tree([0] * earlier + tokens, parents, [])  # nothing reads the tokens of earlier nodes
        images = None if shown == _NO_IMAGES else object_of(shown)
        committed = lists.node_positions[nodes[0]]
        segments.append(Segment(tree, committed, lists.pages[slice(*pages)], earlier, floor, images, owner))
    return Batch._make([*torch.frombuffer(flat, dtype=torch.int32).to(device).split_with_sizes(sizes), segments])
