"""Image inputs. The model's own code encodes a prompt's images once, and each pass is given its share of the result."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from outrider.batch import Batch, ImageEmbeddings, Segment, Tree
from outrider.kv_cache import KvCache
from outrider.models.transformers_backend.attention import SymbolicMask
from outrider.models.transformers_backend.context import ImageBlock, tensors_in

_KEPT_BYTES = 256 << 20
_KEPT_PROMPTS = 64


class ImageFeatureCache:
    """An LRU cache of encoded images: each turn of a chat repeats them, and encoding can outlast the answer."""

    def __init__(self, model: nn.Module) -> None:
        self._owners = [module for module in model.modules() if hasattr(type(module), "get_image_features")]
        self._features: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()

    @contextmanager
    def keyed(self, digest: bytes) -> Iterator[None]:
        """Cache the model's image features under `digest`, by wrapping its innermost `get_image_features`."""
        for owner in self._owners[-1:]:
            owner.__dict__["get_image_features"] = self._cached(owner.get_image_features, digest)
        try:
            yield
        finally:
            for owner in self._owners[-1:]:
                del owner.__dict__["get_image_features"]

    def _cached(self, encode: Any, digest: bytes) -> Callable[..., Any]:
        num_calls = 0

        def features(*args: Any, **kwargs: Any) -> Any:
            nonlocal num_calls
            key = digest + (num_calls := num_calls + 1).to_bytes(4)
            if key not in self._features:
                found = encode(*args, **kwargs)
                self._features[key] = found, sum(tensor.nbytes for tensor in tensors_in(found).values())
            self._features.move_to_end(key)
            found = copy.copy(self._features[key][0])
            while len(self._features) > _KEPT_PROMPTS or sum(size for _, size in self._features.values()) > _KEPT_BYTES:
                self._features.popitem(last=False)
            return found

        return features


def encoder_parts(model: nn.Module, decoder: nn.Module) -> list[nn.Module]:
    """The children of each layer outside the decoder, such as a vision layer's attention and its MLP."""
    own = set(decoder.modules())
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and module not in own]
    return list({part for stack in stacks for layer in stack for part in layer.children()} - own)


def read(
    reach: Callable[..., dict[str, Any]],
    tokens: list[int],
    inputs: Mapping[str, Any],
    digest: bytes,
    windows: Collection[int],
    device: torch.device,
) -> ImageEmbeddings:
    """Encode a prompt's images, by comparing the decoder's arguments with and without them.

    `reach` runs the model up to its decoder and returns those arguments. A model is refused if its images change
    something that `ImageEmbeddings` cannot carry.
    """
    rows = torch.arange(len(tokens), device=device)
    inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device), dict(inputs))
    try:
        with_images, text_only = reach(**inputs), reach(input_ids=rows.new_tensor([tokens]), position_ids=rows[None])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each model has checks of its own
        raise ValueError(f"the model could not take these images ({error}); check that they suit it") from error
    embeddings, plain = with_images.pop("inputs_embeds", None), text_only.pop("inputs_embeds", None)
    rope_positions, masks = with_images.pop("position_ids", None), with_images.pop("attention_mask", None)
    if embeddings is None or plain is None or embeddings.shape != plain.shape:
        raise refusal("does not put their embeddings in place of tokens")
    if rope_positions is not None and rope_positions.ndim < 3 and not torch.equal(rope_positions[0], rows):
        raise refusal("numbers their positions in its own way")
    shown = (embeddings != plain).any(2)
    if not shown.any():
        raise ValueError("the prompt has no place for its images; use a chat template that writes the image mark")
    grid = rope_positions[:, 0] if rope_positions is not None and rope_positions.ndim == 3 else None
    blocks = _blocks(masks, windows, rows)
    return ImageEmbeddings(
        rows[shown[0]], embeddings[shown].float(), digest, grid, *blocks, _extras(with_images, text_only, shown)
    )


def refusal(reason: str) -> ValueError:
    return ValueError(f"images are not supported for this model, which {reason}; send it text only")


def _extras(with_images: dict[str, Any], text_only: dict[str, Any], shown: Tensor) -> tuple[tuple[str, Any], ...]:
    """Other arguments that the images change: True for a mask of the image rows, or lists of one value for each."""
    unchanged, extras = tensors_in(text_only), dict[str, Any]()
    for path, tensor in tensors_in(with_images).items():
        if path in unchanged and torch.equal(tensor, unchanged[path]):
            continue
        name = path[0].key
        if tensor.dtype == torch.bool and torch.equal(tensor, shown):
            extras[name] = True
        elif len(path) == 2 and tensor.ndim == 2 and len(tensor) == shown.sum():
            extras[name] = list(with_images[name])
        else:
            raise refusal(f"hands its decoder {name} beside their embeddings")
    return tuple(extras.items())


def _blocks(masks: object, windows: Collection[int], rows: Tensor) -> tuple[tuple[range, ...], frozenset[int]]:
    """The spans of bidirectional attention, and the windows of their layers, from one mask or one for each kind."""
    found: dict[int, tuple[range, ...]] = {}
    for kind, mask in masks.items() if isinstance(masks, dict) else [(None, masks)]:
        if not isinstance(mask, SymbolicMask):
            continue
        own_windows = [window for window in windows if kind is None or bool(window) == ("sliding" in kind)]
        edges = functional.pad(mask.sees(rows[:-1], rows[1:]).int(), (1, 1)).diff().nonzero()[:, 0].tolist()
        blocks = tuple(range(start, last + 1) for start, last in zip(edges[::2], edges[1::2], strict=True))
        for block in blocks:
            own = rows[block.start : block.stop]
            if any(0 < window < len(block) for window in own_windows) or not mask.sees(own[:, None], own[None]).all():
                raise refusal("masks their tokens in its own way")
            found |= dict.fromkeys(own_windows, blocks)
    if len(set(found.values())) > 1:
        raise refusal("groups their tokens differently from layer to layer")
    return next(iter(found.values()), ()), frozenset(found)


def show(batch: Batch, arguments: dict[str, Any]) -> dict[str, Any]:
    """The decoder's arguments, with the image rows that fall in this batch filled in."""
    if not (shown := list(batch.image_rows())):
        return arguments
    batch.embed_images(arguments["inputs_embeds"][0])
    extras: dict[str, Any] = {}
    for name, value in shown[0][0].extras:
        if value is True:
            rows = torch.cat([rows for _, rows, _ in shown])
            extras[name] = rows.new_zeros(1, len(batch.tokens), dtype=torch.bool).index_fill_(1, rows, True)
        else:
            parts = ([values[index] for values in dict(images.extras)[name]] for images, _, index in shown)
            extras[name] = [torch.cat(level) for level in zip(*parts, strict=True)]
    return arguments | extras


def blocks_in(batch: Batch, cache: KvCache) -> list[ImageBlock]:
    blocks = []
    for segment, rows in batch.spans():
        start, images = segment.num_committed, segment.images
        for block in images.blocks if images else ():
            first = max(block.start, start)  # a prefix hit may end inside it
            if images and first < min(block.stop, start + len(segment.tree)):
                assert block.stop <= start + len(segment.tree)
                chain = Tree.chain([0] * (block.stop - first))
                own = Batch.build(
                    [Segment(chain, first, segment.pages, window_pages=segment.window_pages)], batch.tokens.device
                )
                span = slice(rows.start + first - start, rows.start + block.stop - start)
                blocks.append(ImageBlock(span, own, cache.window_batch(own), images.block_windows))
    return blocks


def position_ids(batch: Batch) -> Tensor:
    """[1, rows], or [axes, 1, rows] if some sequence places image rows on a grid."""
    positions, ids = batch.positions.long(), None
    for segment, rows in batch.spans():
        if segment.images is not None and (grid := segment.images.rope_positions) is not None:
            ids = positions.repeat(len(grid), 1, 1) if ids is None else ids
            inside = positions[rows].clamp(max=grid.shape[1] - 1)
            ids[:, 0, rows] = grid[:, inside] + (positions[rows] - inside)  # the answer continues from the last
    return positions[None] if ids is None else ids
