"""The data of one forward pass: token trees, each request's segment of a batch, and the batch as flat tensors.

A *row* is a token in a batch, a *position* its place in the text, and a *slot* its place in the cache.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

PAGE_SIZE = 16  # slots; kernels.h has the same number


@dataclass(slots=True)
class Tree:
    """A tree of draft tokens as flat lists. Node 0 is the last known token, and parents come before children."""

    tokens: list[int]
    parents: list[int]
    probs: list[float]  # the chance that a node is accepted, given that its parent is

    @classmethod
    def chain(cls, tokens: list[int]) -> Self:
        return cls(tokens, list(range(-1, len(tokens) - 1)), [1.0] * len(tokens))

    def __len__(self) -> int:
        return len(self.tokens)

    def depths(self) -> list[int]:
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    def child(self, node: int, token: int) -> int | None:
        for child in range(node + 1, len(self.tokens)):
            if self.tokens[child] == token and self.parents[child] == node:
                return child
        return None

    def likeliest_chain(self) -> "Tree":
        """The path that is expected to give the most tokens."""
        worth, best = [0.0] * len(self), dict[int, int]()
        for node in range(len(self) - 1, 0, -1):
            parent, gain = self.parents[node], self.probs[node] * (1 + worth[node])
            if gain >= worth[parent]:
                worth[parent], best[parent] = gain, node
        path = [0]
        while path[-1] in best:
            path.append(best[path[-1]])
        return self if len(path) == len(self) else self.keep(path)

    def keep(self, nodes: Sequence[int]) -> "Tree":
        """The tree of these nodes, which must start with the root and list parents before their children."""
        renumbered = {-1: -1} | {node: index for index, node in enumerate(nodes)}
        return Tree(
            [self.tokens[node] for node in nodes],
            [renumbered[self.parents[node]] for node in nodes],
            [self.probs[node] for node in nodes],
        )


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def slot_of(pages: Sequence[int], offset: int) -> int:
    return pages[offset // PAGE_SIZE] * PAGE_SIZE + offset % PAGE_SIZE


class ImageEmbeddings(NamedTuple):
    """What a prompt's images put in place of its placeholder tokens."""

    positions: Tensor  # [image rows] int64, ascending
    embeddings: Tensor  # [image rows, hidden]
    digest: bytes
    rope_positions: Tensor | None  # [axes, prompt tokens], for a model that places image rows on a grid
    blocks: tuple[range, ...] = ()  # spans with bidirectional attention, each of which must run in one pass
    block_windows: frozenset[int] = frozenset()  # the sliding windows of the layers where that holds
    extras: tuple[tuple[str, Any], ...] = ()  # more arguments of the model's decoder


class Segment(NamedTuple):
    """One sequence's part of a batch. The tree's nodes fill the slots after its committed tokens, in order."""

    tree: Tree
    num_committed: int
    pages: Sequence[int]
    num_earlier: int = 0  # nodes that an earlier pass ran; only the others are rows of this one
    floor: int = 0  # the slots before this one hold nothing, and a row attends there only to itself
    images: ImageEmbeddings | None = None
    owner: int = 0  # the request's id, which keys its recurrent state
    num_known: int = 0  # the first nodes, a chain, that are certain to be kept, and never run again
    window_pages: Sequence[int] = ()  # of the sliding-window layers, where those have a pool of their own
    restores: int = -1  # the saved recurrent state that holds the committed tokens, after a prefix hit
    saves: Sequence[tuple[int, int]] = ()  # the lengths at which to save the recurrent state, each with a number


class Batch(NamedTuple):
    """The input of one forward pass: all sequences' rows as flat int32 tensors, and the segments they came from."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    node_positions: Tensor  # [nodes]
    parents: Tensor  # [nodes], counted within the sequence; -1 for its first node
    floors: Tensor  # [sequences]
    row_starts: Tensor  # [sequences + 1]
    node_starts: Tensor  # [sequences + 1]
    page_starts: Tensor  # [sequences + 1]
    pages: Tensor  # the block tables, end to end
    segments: Sequence[Segment]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:-1]

    def embed_images(self, embeddings: Tensor) -> Tensor:
        """Overwrite the rows of [rows, hidden] token embeddings that are part of an image."""
        for images, rows, index in self.image_rows():
            if images.embeddings.shape[1] == embeddings.shape[1]:
                embeddings[rows] = images.embeddings[index]
        return embeddings

    def image_rows(self) -> Iterator[tuple[ImageEmbeddings, Tensor, Tensor]]:
        """For each sequence that shows images in this pass: those rows, and their indices among its image rows."""
        for segment, own in self.spans():
            if (images := segment.images) is not None and segment.num_committed <= images.positions[-1]:
                positions = self.positions[own].long()
                index = torch.searchsorted(images.positions, positions).clamp_(max=len(images.positions) - 1)
                [found] = (images.positions[index] == positions).nonzero(as_tuple=True)
                if len(found):
                    yield images, found + own.start, index[found]

    def spans(self) -> Iterator[tuple[Segment, slice]]:
        """Each segment, with its rows."""
        end = 0
        for segment in self.segments:
            yield segment, slice(end, end := end + len(segment.tree) - segment.num_earlier)

    @classmethod
    def build(
        cls, segments: Sequence[Segment | tuple[Tree, int, Sequence[int]]], device: torch.device | None = None
    ) -> Self:
        whole = [Segment(*segment) for segment in segments]
        columns = columns_of(whole)
        flat = torch.frombuffer(array("i", chain.from_iterable(columns)), dtype=torch.int32)
        flat = flat.to(device, non_blocking=True)  # unpinned memory has been read by the time this returns
        return cls._make([*flat.split_with_sizes([len(column) for column in columns]), whole])


def columns_of(segments: Sequence[Segment]) -> list[list[int]]:
    """The contents of each of a `Batch`'s tensors, as lists in the order of its fields."""
    columns: list[list[int]] = [[], [], [], [], [], [], [0], [0], [0], []]
    tokens, positions, slots, node_positions, parents, floors, row_starts, node_starts, page_starts, table = columns
    for tree, num_committed, pages, num_earlier, floor, *_ in segments:
        node_positions += [num_committed + depth for depth in tree.depths()]
        tokens += tree.tokens[num_earlier:]
        positions += node_positions[node_starts[-1] + num_earlier :]
        slots += [slot_of(pages, num_committed + node) for node in range(num_earlier, len(tree))]
        parents += tree.parents
        floors.append(floor)
        table += pages
        row_starts.append(len(tokens))
        node_starts.append(len(parents))
        page_starts.append(len(table))
    return columns
