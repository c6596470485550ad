"""The options of one engine."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from outrider.config import checks, vllm_keywords
from outrider.config.checks import option
from outrider.config.speculation import MAX_TREE_NODES, Speculation, from_options
from outrider.config.vllm import from_speculative_config
from outrider.errors import InputError

PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")

_DTYPES = {
    "auto": "auto",
    "float32": "float32",
    "float": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
}


def _dtype(name: str, value: object) -> str:
    # str() reads a torch.dtype, as it does a torch.device below, without importing torch.
    return _DTYPES[checks.choice(name, "auto" if value is None else str(value).removeprefix("torch."), _DTYPES)]


def _device(name: str, value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", str(value)):
        raise checks.invalid(name, "'auto', 'cpu', 'cuda' or 'cuda:N'", value)
    return str(value)


def _quantization(name: str, value: object) -> object:
    if value not in (None, "int8", "int4"):
        raise checks.invalid(name, "'int8', 'int4' or left out", value)
    return value


def _kv_cache_dtype(name: str, value: object) -> object:
    if value not in (None, "auto", "int8"):
        raise checks.invalid(name, "'auto' or 'int8'", value)
    return None if value == "auto" else value


def _location(name: str, value: object) -> object:
    return value if value is None else checks.location(name, value)


def _folder(name: str, value: object) -> object:
    return value if value is None else checks.location(name, value, "the path of a folder")


def _revision(name: str, value: object) -> object:
    if checks.optional_text(name, value) == "":
        raise checks.invalid(name, "a branch, tag or commit", value)
    return value


def _max_model_len(name: str, value: object) -> int | None:
    """vLLM's "auto" and -1 ask for the longest that fits, which is the default here."""
    return None if str(value).strip().lower() in ("auto", "-1") else checks.optional_size(name, value)


@vllm_keywords.taking(vllm_keywords.ENGINE_KEYWORDS, vllm_keywords.ENGINE_NONE_IS_DEFAULT)
@dataclass(frozen=True)
class EngineOptions(checks.KnownKeywords):
    """Everything that is fixed when an engine starts. The flags in cli/flags.py are derived from these fields.

    Attributes:
        model: A Hub id, a folder or a GGUF file. `OWNER/REPO:TYPE` names one of a repository's GGUF files.
        speculation: The four options from `drafter` to `speculative_config`, checked and in one form.
    """

    model: str
    _: KW_ONLY
    drafter: str | Sequence[str] = option(
        "auto",
        "auto, none, lookup, ngram, suffix, mtp, universal, or the Hub id or folder of a draft head or model.",
        "NAME",
        repeats=True,
    )
    num_speculative_tokens: int | None = option(
        None, "Draft a fixed chain of this length, not a planned tree.", ge=1, le=MAX_TREE_NODES
    )
    speculative_token_tree: str | Sequence[Sequence[int]] | None = option(
        None, "Draft a fixed tree, as in '[(0,), (1,), (0, 0)]'.", "PATHS"
    )
    speculative_config: str | Mapping[str, Any] | None = option(None, "vLLM's form of the three flags above.", "JSON")
    tokenizer: str | None = option(
        None, "A Hub id, folder or GGUF file to take the tokenizer from.", "NAME", check=_location
    )
    split_special_tokens: bool | None = option(
        None, "Read special tokens in users' and tools' messages as plain text, so that they cannot forge a turn."
    )
    lora: str | None = option(None, "A PEFT adapter to merge as the weights load.", "NAME", check=_location)
    dtype: str = option("auto", "The weights' type: auto, float32, bfloat16 or float16.", "TYPE", check=_dtype)
    quantization: str | None = option(None, "Quantise the weights as they load.", "int8|int4", check=_quantization)
    device: str = option("auto", "auto, cpu, cuda or cuda:N.", "NAME", check=_device)
    threads: int | None = option(
        None, "CPU threads, which ranks and replicas divide. The default is the usable cores.", ge=1, le=1024
    )
    gpu_memory_utilization: float | None = option(None, "Share of the GPU's memory to use (0.9).", gt=0, le=1)
    enforce_eager: bool = option(False, "Use no CUDA graphs.")
    batch_invariant: bool = option(False, "On CUDA, give bit-identical text with and without drafts, as the CPU does.")
    model_impl: str = option(
        "auto",
        "native, transformers, or auto: native where there is a decoder.",
        "NAME",
        check=partial(checks.choice, choices=("auto", "native", "transformers")),
    )
    max_model_len: int | None = option(
        None, "Longest prompt plus answer. The default is the model's limit.", check=_max_model_len
    )
    max_num_seqs: int = option(64, "Most requests in one pass ({default}).", ge=1)
    max_num_batched_tokens: int = option(512, "Most rows in one pass ({default}).", check=checks.size)
    kv_cache_memory_bytes: int | None = option(
        None, "Limit on the KV cache. The default follows the free memory.", check=checks.optional_size
    )
    kv_cache_dtype: str | None = option(
        None, "int8 halves the KV cache, and is faster in long contexts.", "auto|int8", check=_kv_cache_dtype
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV of prompts that start alike (the default).")
    kv_cache_dir: str | None = option(
        None, "Keep the prefix cache in this folder too, so that it outlives the process.", "DIR", check=_folder
    )
    kv_cache_dir_bytes: int | None = option(None, "Limit on that folder's size (16 GiB).", check=checks.optional_size)
    tensor_parallel_size: int = option(1, "Processes that share each layer's weights.", ge=1)
    pipeline_parallel_size: int = option(1, "Stages that share the layers.", ge=1)
    data_parallel_size: int = option(1, "Independent engines that share the requests.", ge=1)
    draft_tensor_parallel_size: int | None = option(None, "1 keeps learned drafters whole on one rank.", ge=1)
    revision: str | None = option(None, "A branch, tag or commit on the Hub.", "REF", check=_revision)
    trust_remote_code: bool = option(False, "Run the code that comes with the model.")
    seed: int | None = option(None, "Seeds the seeds of requests that give none.", has_flag=False)
    speculation: Speculation = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", checks.location("model", self.model))
        checks.check_options(self)
        object.__setattr__(self, "speculation", self._speculation())
        self._check_draft_size()
        if self.kv_cache_dir is None and self.kv_cache_dir_bytes is not None:
            raise InputError("kv_cache_dir_bytes limits kv_cache_dir; give that too, or leave it out", "kv_cache_dir")
        if self.kv_cache_dir is not None and not self.enable_prefix_caching:
            raise InputError("kv_cache_dir needs enable_prefix_caching; leave one of them out", "kv_cache_dir")
        shape = self.speculation.shape
        if shape is not None and len(shape) + 1 > self.max_num_batched_tokens:
            raise InputError(
                f"a draft of {len(shape)} tokens and its root take {len(shape) + 1} rows, but max_num_batched_tokens "
                f"is {self.max_num_batched_tokens}; raise it, or ask for fewer with num_speculative_tokens or "
                "speculative_token_tree",
                "max_num_batched_tokens",
            )

    @property
    def drafts_automatically(self) -> bool:
        """Whether the model's own MTP layers should join the drafters, if it has any."""
        given = self.drafter if isinstance(self.drafter, list | tuple) else [self.drafter]
        return self.speculative_config is None and "auto" in given

    @property
    def num_ranks(self) -> int:
        """The number of processes that run one engine."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def draft_size(self) -> int | None:
        """The `draft_tensor_parallel_size` that was asked for, as an option or in `speculative_config`."""
        return self.draft_tensor_parallel_size or self.speculation.tensor_parallel_size

    @checks.blaming("draft_tensor_parallel_size")
    def _check_draft_size(self) -> None:
        size = self.draft_size
        if self.speculation.tensor_parallel_size not in (None, size):
            raise InputError("draft_tensor_parallel_size differs from that in speculative_config; give only one")
        if size not in (None, 1, self.tensor_parallel_size):
            wanted = f"1 or the tensor_parallel_size ({self.tensor_parallel_size})"
            raise checks.invalid("draft_tensor_parallel_size", wanted, size)
        if size not in (None, 1) and self.pipeline_parallel_size > 1:
            raise InputError(
                "with pipeline_parallel_size above 1, drafters run whole on the last stage; "
                "set draft_tensor_parallel_size to 1, or leave it out"
            )

    def _speculation(self) -> Speculation:
        if self.speculative_config is None:
            return from_options(self.drafter, self.num_speculative_tokens, self.speculative_token_tree)
        for name, given in (
            ("drafter", self.drafter not in ("auto", ["auto"], ("auto",))),
            ("num_speculative_tokens", self.num_speculative_tokens is not None),
            ("speculative_token_tree", self.speculative_token_tree is not None),
        ):
            if given:
                raise InputError(f"speculative_config and {name} both say how to draft; give only one of them", name)
        return from_speculative_config(self.speculative_config)
