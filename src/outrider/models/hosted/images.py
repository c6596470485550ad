"""Images, by way of the model's own code: it runs as far as its text decoder, and what it hands over is kept."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outrider.batch import Batch, Images
from outrider.models.hosted.arguments import tensors_in
from outrider.models.hosted.attention import Mask

_KEPT_BYTES = 256 << 20
_KEPT_PROMPTS = 64


class FeatureCache:
    """Every turn of a conversation repeats its images, and encoding them can take longer than the answer."""

    def __init__(self, model: nn.Module) -> None:
        self._owners = [module for module in model.modules() if hasattr(type(module), "get_image_features")]
        self._features: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()

    @contextmanager
    def keyed(self, digest: bytes) -> Iterator[None]:
        """The innermost `get_image_features` is the one that a pass calls."""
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
                self._features[key] = found, sum(tensor.nbytes for _, tensor in tensors_in(found))
            self._features.move_to_end(key)
            found = copy.copy(self._features[key][0])
            while len(self._features) > _KEPT_PROMPTS or sum(size for _, size in self._features.values()) > _KEPT_BYTES:
                self._features.popitem(last=False)
            return found

        return features


def read(reach: Callable[..., dict[str, Any]], tokens: list[int], inputs: Mapping[str, Any], digest: bytes) -> Images:
    """`reach` gives the decoder's arguments. Whatever the images change there must be something that a pass carries."""
    try:
        seeing = reach(**inputs)
        blind = reach(input_ids=torch.tensor([tokens]), position_ids=torch.arange(len(tokens))[None])
    except Exception as error:  # each model has checks of its own
        raise ValueError(f"the model could not take these images ({error}); check that they suit it") from error
    embeddings, plain = seeing.pop("inputs_embeds", None), blind.pop("inputs_embeds", None)
    rope_positions, mask = seeing.pop("position_ids", None), seeing.pop("attention_mask", None)
    unchanged = dict(tensors_in(blind))
    for path, tensor in tensors_in(seeing):
        if not (path in unchanged and torch.equal(tensor, unchanged[path])):
            raise _refusal(f"hands its decoder {path[0]} beside their embeddings")
    if embeddings is None or plain is None or embeddings.shape != plain.shape:
        raise _refusal("does not put their embeddings in place of tokens")
    rows = torch.arange(len(tokens))
    for own in mask.values() if isinstance(mask, dict) else [mask]:
        if isinstance(own, Mask) and own.sees(rows[:-1], rows[1:]).any():
            raise _refusal("lets their tokens attend in both directions")
    if rope_positions is not None and rope_positions.ndim < 3 and not torch.equal(rope_positions[0], rows):
        raise _refusal("numbers their positions in its own way")
    [positions] = (embeddings[0] != plain[0]).any(1).nonzero(as_tuple=True)
    if not len(positions):
        raise ValueError("the prompt has no place for its images; use a chat template that writes the image mark")
    grid = rope_positions[:, 0] if rope_positions is not None and rope_positions.ndim == 3 else None
    return Images(positions, embeddings[0, positions].float(), digest, grid)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"images are not supported for this model, which {reason}; send it text only")


def position_ids(batch: Batch) -> Tensor:
    """[1, rows], or [axes, 1, rows] if some sequence places image rows on a grid."""
    positions, ids, end = batch.positions.long(), None, 0
    for segment in batch.segments:
        start, end = end, end + len(segment.tree) - segment.num_earlier
        if segment.images is not None and (grid := segment.images.rope_positions) is not None:
            ids = positions.repeat(len(grid), 1, 1) if ids is None else ids
            inside = positions[start:end].clamp(max=grid.shape[1] - 1)
            ids[:, 0, start:end] = grid[:, inside] + (positions[start:end] - inside)  # the answer counts on from there
    return positions[None] if ids is None else ids
