"""vLLM's keywords that are not options here. A value that asks for what Outrider does anyway is accepted."""

import json
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from outrider.errors import InputError

logger = logging.getLogger("outrider")

_Class = TypeVar("_Class", bound=type)


class VllmKeyword(NamedTuple):
    """None and the `accepted` values pass in silence, `idle` ones with a warning, and the rest are refused."""

    accepted: tuple[object, ...]
    behaviour: str = ""  # What Outrider does, as the end of a sentence whose subject is Outrider.
    idle: Callable[[object], bool] = lambda value: False

    @property
    def is_switch(self) -> bool:
        return isinstance(self.accepted[0], bool)


def _always(value: object) -> bool:
    return True


def _is_mistral(value: object) -> bool:
    """Mistral publishes its models in its own format and in Transformers', side by side."""
    return value == "mistral"


_EITHER = VllmKeyword((False, True))
_GENERATES = "only generates text"
_READS = "reads the files that Transformers saves, and GGUF"
_GRAPHS = "captures its own CUDA graphs, unless enforce_eager is set"

ENGINE_KEYWORDS = {
    "enable_chunked_prefill": VllmKeyword((True,), "always reads long prompts in chunks, which changes no text"),
    "disable_chunked_mm_input": _EITHER,  # An image is encoded whole, and chunks change no text.
    "disable_log_stats": _EITHER,  # Statistics are always counted, and never logged.
    "disable_custom_all_reduce": _EITHER,
    "disable_cascade_attn": _EITHER,
    "disable_log_requests": VllmKeyword((True, False)),
    "enable_log_requests": VllmKeyword((False,), "logs no prompts"),
    "use_tqdm_on_load": VllmKeyword((True,), "shows a progress bar only on a terminal", _always),
    "async_scheduling": VllmKeyword((False,), "schedules each step after the previous one", _always),
    "scheduling_policy": VllmKeyword(("fcfs",), "has no priorities"),
    "task": VllmKeyword(("auto", "generate"), _GENERATES),
    "runner": VllmKeyword(("auto", "generate"), _GENERATES),
    "convert": VllmKeyword(("auto", "none"), _GENERATES),
    "tokenizer_mode": VllmKeyword(("auto", "hf"), "uses the tokenizer that Transformers would", _is_mistral),
    "config_format": VllmKeyword(("auto", "hf"), _READS, _is_mistral),
    "load_format": VllmKeyword(("auto", "hf", "safetensors", "gguf"), _READS, _is_mistral),
    "skip_tokenizer_init": VllmKeyword((False,), "always loads the tokenizer"),
    "download_dir": VllmKeyword(("",), "downloads to the Hub cache, which HF_HOME moves"),
    "hf_overrides": VllmKeyword(({},), "reads config.json as it is"),
    "block_size": VllmKeyword((16,), "has pages of 16 tokens"),
    "swap_space": VllmKeyword((0,), "computes a preempted request again", _always),
    "cpu_offload_gb": VllmKeyword((0,), "keeps all weights on one kind of device"),
    "max_logprobs": VllmKeyword((20,), "reports up to 20 alternatives"),
    "logprobs_mode": VllmKeyword(("raw_logprobs",), "reports the model's own log-probabilities"),
    "disable_sliding_window": VllmKeyword((False,), "keeps the model's windows"),
    "distributed_executor_backend": VllmKeyword(("mp", "uni"), "starts local workers, or joins those of torchrun"),
    "enable_expert_parallel": VllmKeyword((False,), "chooses how experts are divided among the ranks"),
    "enable_lora": VllmKeyword((False,), "merges one adapter, which the option lora names"),
    "enable_sleep_mode": VllmKeyword((False,), "frees its memory only when it is closed"),
    "compilation_config": VllmKeyword(({}, 0), _GRAPHS),
    "max_seq_len_to_capture": VllmKeyword((0,), _GRAPHS, _always),
    "guided_decoding_backend": VllmKeyword(("auto", "guidance"), "enforces grammars with llguidance"),
    "limit_mm_per_prompt": VllmKeyword(({},), "takes up to 64 images in a prompt", _always),
    "mm_processor_kwargs": VllmKeyword(({},), "prepares images with the model's own settings"),
    "allowed_local_media_path": VllmKeyword(("",), "reads no file that a request names"),
}
# vLLM's default for these is None, which programs pass on.
ENGINE_NONE_IS_DEFAULT = ("max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching", "enforce_eager")

SAMPLING_KEYWORDS = {
    "detokenize": VllmKeyword((True,), "always gives the text too", _always),
    "spaces_between_special_tokens": VllmKeyword((False, True)),  # As with vLLM's fast tokenizers, none are added.
    "skip_clone": _EITHER,
    "flat_logprobs": VllmKeyword((False,), "gives a dict of log-probabilities for each token"),
    "best_of": VllmKeyword((1,), "returns every answer that it generates"),
    "logits_processors": VllmKeyword(([],), "runs no custom code on the logits"),
    "extra_args": VllmKeyword(({},), "runs no custom code on the logits"),
}


def taking(keywords: Mapping[str, VllmKeyword], none_is_default: Collection[str] = ()) -> Callable[[_Class], _Class]:
    """Let the constructor of a `KnownKeywords` dataclass take these keywords too. They are checked, and not kept."""

    def decorate(owner: Any) -> Any:
        construct = owner.__init__

        @wraps(construct)
        def init(self: object, *args: Any, **given: Any) -> None:
            for name in [name for name in given if name in keywords]:
                check_keyword(name, given.pop(name), keywords[name])
            for name in [name for name in none_is_default if name in given and given[name] is None]:
                del given[name]
            construct(self, *args, **given)

        owner.__init__, owner._other_keywords = init, keywords
        return owner

    return decorate


def check_keyword(name: str, value: object, keyword: VllmKeyword) -> None:
    if isinstance(value, str):  # A flag's value is text.
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if value is None or value in keyword.accepted:
        return
    if keyword.is_switch and not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r:.60}", name)
    if not keyword.idle(value):
        raise InputError(f"{name}={value!r:.60} cannot be honoured: Outrider {keyword.behaviour}; leave it out", name)
    logger.warning("%s=%.60r has no effect: Outrider %s", name, value, keyword.behaviour)
