"""A model before its weights are read: what every loader offers, and the native decoder's loader."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from outrider.interfaces import Model
from outrider.kv_cache import CacheShape
from outrider.models import decoder
from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import WHOLE, ShardSpec
from outrider.models.spec import DecoderSpec, ModelSpec
from outrider.ops import Ops

Progress = Callable[[int, int], None]

MTP_COUNT_KEYS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")


class ModelLoader(Protocol):
    """A model whose config has been checked. It tells the model's sizes, and loads it when asked."""

    @property
    def checkpoint(self) -> Checkpoint: ...
    @property
    def spec(self) -> ModelSpec: ...
    @property
    def takes_images(self) -> bool: ...
    @property
    def num_active_parameters(self) -> int:
        """About how many weights one token is multiplied by."""

    @property
    def why_inexact(self) -> str | None:
        """Why a row's bits may depend on its batch even on the CPU's kernels. The text follows "it" in a sentence."""

    def cache_shape(self, dtype: str) -> CacheShape: ...

    def weight_bytes(self, weight_type: str) -> int:
        """An estimate of the loaded model's memory."""

    def check_tensors(self) -> None:
        """Refuse fetched weights that do not fit, as far as that shows without loading them."""

    def load(self, ops: Ops, weight_type: str, progress: Progress = ...) -> Model: ...

    def for_shard(self, shard: ShardSpec) -> "ModelLoader":
        """The loader of one rank's shard, or a `ShardingError`.

        Its `spec` stays the whole model's, and it must be loaded with `ShardedOps`.
        """


@dataclass(frozen=True)
class NativeLoader:
    checkpoint: Checkpoint
    spec: DecoderSpec
    takes_images: bool = False
    shard: ShardSpec = WHOLE
    why_inexact: None = None

    @property
    def num_active_parameters(self) -> int:
        return self.spec.num_parameters

    def cache_shape(self, dtype: str) -> CacheShape:
        return decoder.cache_shape(self.spec, dtype, self.shard)

    def weight_bytes(self, weight_type: str) -> int:
        return decoder.weight_bytes(self.spec, weight_type, self.shard, self.checkpoint.bits)

    def check_tensors(self) -> None:
        decoder.check_tensors(self.checkpoint, self.spec)

    def load(self, ops: Ops, weight_type: str, progress: Progress = lambda done, total: None) -> decoder.Decoder:
        return decoder.Decoder(self.checkpoint, self.spec, ops, weight_type, progress, self.shard)

    def for_shard(self, shard: ShardSpec) -> "NativeLoader":
        decoder.check_shard(self.spec, shard)
        return replace(self, shard=shard)
