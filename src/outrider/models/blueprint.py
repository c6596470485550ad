"""A model before its weights are read, and the choice between the native decoder and Transformers' modules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from outrider.cache import CacheShape
from outrider.models import decoder
from outrider.models.checkpoint import Checkpoint
from outrider.models.cut import WHOLE, Cut
from outrider.models.spec import FAMILIES, DecoderSpec, ModelSpec
from outrider.ops import Ops
from outrider.protocols import Model

Progress = Callable[[int, int], None]

MTP_COUNT_KEYS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")


class Blueprint(Protocol):
    @property
    def checkpoint(self) -> Checkpoint: ...
    @property
    def spec(self) -> ModelSpec: ...
    @property
    def takes_images(self) -> bool: ...

    def cache_shape(self, dtype: str) -> CacheShape: ...

    def weight_bytes(self, weight_type: str) -> int:
        """About what the loaded model takes."""

    def check_tensors(self) -> None:
        """Refuse fetched weights that do not fit, as far as that shows without loading them."""

    def load(self, ops: Ops, weight_type: str, progress: Progress = ...) -> Model: ...

    def part(self, cut: Cut) -> "Blueprint":
        """What one rank holds, or a refusal. Its `spec` stays the whole model's, and it loads with `SplitOps`."""


@dataclass(frozen=True)
class NativeBlueprint:
    checkpoint: Checkpoint
    spec: DecoderSpec
    takes_images: bool = False
    cut: Cut = WHOLE

    def cache_shape(self, dtype: str) -> CacheShape:
        return decoder.cache_shape(self.spec, dtype, self.cut)

    def weight_bytes(self, weight_type: str) -> int:
        return decoder.weight_bytes(self.spec, weight_type, self.cut)

    def check_tensors(self) -> None:
        decoder.check_tensors(self.checkpoint, self.spec)

    def load(self, ops: Ops, weight_type: str, progress: Progress = lambda done, total: None) -> decoder.Decoder:
        return decoder.Decoder(self.checkpoint, self.spec, ops, weight_type, progress, self.cut)

    def part(self, cut: Cut) -> "NativeBlueprint":
        decoder.check_cut(self.spec, cut)
        return replace(self, cut=cut)


def open_model(
    checkpoint: Checkpoint, impl: str = "auto", *, trust_remote_code: bool = False, max_model_len: int | None = None
) -> Blueprint:
    """Refuses, by name, a model that would be computed wrongly."""
    config, native_error = checkpoint.config, None
    if impl == "native" or (impl == "auto" and config.get("model_type") in FAMILIES and not _needs_modules(config)):
        try:
            return NativeBlueprint(checkpoint, DecoderSpec.from_config(config))
        except ValueError as error:
            if impl == "native":
                raise ValueError(f"{error}, or set model_impl to 'auto'") from None
            native_error = error

    from outrider.models.hosted.blueprint import HostedBlueprint

    try:
        return HostedBlueprint(checkpoint, trust_remote_code=trust_remote_code, max_model_len=max_model_len)
    except ValueError as error:
        raise native_error or error from None  # the native reader names a bad key more exactly


def _needs_modules(config: dict[str, Any]) -> bool:
    return any(config.get(key) for key in MTP_COUNT_KEYS)
