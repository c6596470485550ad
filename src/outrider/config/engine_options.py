"""The options of one engine."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from outrider.config import checks
from outrider.config.speculation import Speculation, from_options
from outrider.config.vllm import from_speculative_config

PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")

_DTYPES = {
    "auto": "auto",
    "float32": "float32",
    "float": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
}


@dataclass(frozen=True)
class EngineOptions(checks.KnownKeywords):
    """Everything that is fixed when an engine starts.

    Attributes:
        model: A Hub id or a folder.
        drafter: "auto", "none", a drafter's name, a Hub id or folder, or a list to merge into one tree.
        num_speculative_tokens: Draft a fixed chain of this length.
        speculative_token_tree: Draft a fixed tree, given as rank paths or as vLLM's string.
        speculative_config: vLLM's dict or JSON, in place of the three options above.
        dtype: The weights' type: "auto" (the checkpoint's), "float32", "bfloat16" or "float16".
        quantization: "int8" or "int4" quantises the weights as they load.
        device: "cpu", "cuda" or "cuda:N". "auto" is CUDA where torch sees a GPU.
        gpu_memory_utilization: The share of a GPU's memory for the weights, the working buffers and the KV cache.
        enforce_eager: Use no CUDA graphs.
        batch_invariant: On CUDA, use only kernels in which a row's bits do not depend on the other rows.
        model_impl: "native", "transformers", or "auto" for the native decoder where there is one.
        max_model_len: Longest prompt plus answer; None is the model's limit.
        max_num_seqs: Most requests in one pass.
        max_num_batched_tokens: Most rows in one pass.
        kv_cache_memory_bytes: Limit on the KV cache; None budgets it from the free memory.
        enable_prefix_caching: Reuse the KV of prompts that start alike.
        tensor_parallel_size: Processes that share each layer's weights.
        pipeline_parallel_size: Stages that share the layers.
        data_parallel_size: Independent engines that share the requests.
        draft_tensor_parallel_size: 1 keeps learned drafters whole on one rank; None shards them like the target.
        revision: A branch, tag or commit on the Hub.
        trust_remote_code: As in Transformers.
        seed: Seeds the stream of seeds for requests that give none.
        speculation: Derived from the four speculation options.
    """

    model: str
    _: KW_ONLY
    drafter: str | Sequence[str] = "auto"
    num_speculative_tokens: int | None = None
    speculative_token_tree: str | Sequence[Sequence[int]] | None = None
    speculative_config: str | Mapping[str, Any] | None = None
    dtype: str = "auto"
    quantization: str | None = None
    device: str = "auto"
    gpu_memory_utilization: float | None = None
    enforce_eager: bool = False
    batch_invariant: bool = False
    model_impl: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    draft_tensor_parallel_size: int | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    seed: int | None = None
    speculation: Speculation = field(init=False)

    def __post_init__(self) -> None:
        for name, value in self._normalised().items():
            object.__setattr__(self, name, value)
        self._check_draft_size()
        shape = self.speculation.shape
        if shape is not None and len(shape) + 1 > self.max_num_batched_tokens:
            raise ValueError(
                f"a draft of {len(shape)} tokens and its root take {len(shape) + 1} rows, but max_num_batched_tokens "
                f"is {self.max_num_batched_tokens}; raise it, or ask for fewer with num_speculative_tokens or "
                "speculative_token_tree"
            )

    @property
    def drafts_automatically(self) -> bool:
        """Whether the model's own MTP layers should join the drafters, if it has any."""
        given = self.drafter if isinstance(self.drafter, list | tuple) else [self.drafter]
        return self.speculative_config is None and "auto" in given

    @property
    def num_ranks(self) -> int:
        """The processes of one engine."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def draft_size(self) -> int | None:
        """The `draft_tensor_parallel_size` that was asked for, as an option or in `speculative_config`."""
        return self.draft_tensor_parallel_size or self.speculation.tensor_parallel_size

    def _check_draft_size(self) -> None:
        size = self.draft_size
        if self.speculation.tensor_parallel_size not in (None, size):
            raise ValueError("draft_tensor_parallel_size differs from that in speculative_config; give only one")
        if size not in (None, 1, self.tensor_parallel_size):
            wanted = f"1 or the tensor_parallel_size ({self.tensor_parallel_size})"
            raise checks.invalid("draft_tensor_parallel_size", wanted, size)
        if size not in (None, 1) and self.pipeline_parallel_size > 1:
            raise ValueError(
                "with pipeline_parallel_size above 1, drafters run whole on the last stage; "
                "set draft_tensor_parallel_size to 1, or leave it out"
            )

    def _normalised(self) -> dict[str, object]:
        # torch's dtypes and devices are read through str(), which needs no import of torch.
        dtype = "auto" if self.dtype is None else str(self.dtype).removeprefix("torch.")
        if self.quantization not in (None, "int8", "int4"):
            raise checks.invalid("quantization", "'int8', 'int4' or left out", self.quantization)
        if checks.optional_text("revision", self.revision) == "":
            raise checks.invalid("revision", "a branch, tag or commit", self.revision)
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", str(self.device)):
            raise checks.invalid("device", "'auto', 'cpu', 'cuda' or 'cuda:N'", self.device)
        share = self.gpu_memory_utilization
        if share is not None:
            checks.positive("gpu_memory_utilization", share, 1)
        return {
            **{name: checks.integer(name, getattr(self, name), 1) for name in PARALLEL_SIZES},
            "draft_tensor_parallel_size": checks.optional_integer(
                "draft_tensor_parallel_size", self.draft_tensor_parallel_size, 1
            ),
            "model": checks.location("model", self.model),
            "dtype": _DTYPES[checks.choice("dtype", dtype, _DTYPES)],
            "device": str(self.device),
            "enforce_eager": checks.flag("enforce_eager", self.enforce_eager),
            "batch_invariant": checks.flag("batch_invariant", self.batch_invariant),
            "model_impl": checks.choice("model_impl", self.model_impl, ("auto", "native", "transformers")),
            "max_model_len": checks.optional_integer("max_model_len", self.max_model_len, 1),
            "max_num_seqs": checks.integer("max_num_seqs", self.max_num_seqs, 1),
            "max_num_batched_tokens": checks.integer("max_num_batched_tokens", self.max_num_batched_tokens, 1),
            "kv_cache_memory_bytes": checks.optional_integer("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1),
            "enable_prefix_caching": checks.flag("enable_prefix_caching", self.enable_prefix_caching),
            "trust_remote_code": checks.flag("trust_remote_code", self.trust_remote_code),
            "seed": checks.optional_integer("seed", self.seed),
            "speculation": self._speculation(),
        }

    def _speculation(self) -> Speculation:
        if self.speculative_config is None:
            return from_options(self.drafter, self.num_speculative_tokens, self.speculative_token_tree)
        for name, given in (
            ("drafter", self.drafter not in ("auto", ["auto"], ("auto",))),
            ("num_speculative_tokens", self.num_speculative_tokens is not None),
            ("speculative_token_tree", self.speculative_token_tree is not None),
        ):
            if given:
                raise ValueError(f"speculative_config and {name} both say how to draft; give only one of them")
        return from_speculative_config(self.speculative_config)
