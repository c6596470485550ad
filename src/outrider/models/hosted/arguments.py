"""The tensors among a module's arguments and results, and which of their axes runs over the rows."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor

Path = tuple[Hashable, ...]
RowAxes = dict[Path, int]  # counted from the end


def tensors_in(value: object, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, (*path, key))


def with_items(value: Any, items: Mapping[Path, object]) -> Any:
    """A copy of nested tuples and dicts, with other things at these paths."""
    if () in items:
        return items[()]
    inner: dict[Any, dict[Path, object]] = {}
    for path, item in items.items():
        inner.setdefault(path[0], {})[path[1:]] = item
    if isinstance(value, dict):
        return value | {key: with_items(value.get(key), deeper) for key, deeper in inner.items()}
    return tuple(with_items(item, inner[key]) if key in inner else item for key, item in enumerate(value))


def row_axes(short: object, long: object, sizes: tuple[int, int]) -> RowAxes:
    """From the same call with two numbers of rows. A tensor that changes in any other way, as a mask does, has none."""
    axes, others = {}, dict(tensors_in(long))
    for path, tensor in tensors_in(short):
        if path in others and tensor.ndim == others[path].ndim:
            pairs = list(zip(tensor.shape, others[path].shape, strict=True))
            if [pair for pair in pairs if pair[0] != pair[1]] == [sizes]:
                axes[path] = pairs.index(sizes) - tensor.ndim
    return axes
