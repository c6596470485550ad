"""A flag for each field of `EngineOptions` and `SamplingParams`, declared once for all commands."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from outrider.config import EngineOptions, SamplingParams

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.", show_default=False)]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message to put first.")]

# Each field's type on the command line, its placeholder and its help. Defaults and ranges stay with the field.
SAMPLING_FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "max_tokens": (int, "N", "Longest answer."),
    "temperature": (float, "X", "Sample at this temperature. The default, 0, is greedy."),
    "top_p": (float, "X", "Keep the likeliest tokens whose probabilities add up to this."),
    "top_k": (int, "N", "Keep this many tokens."),
    "min_p": (float, "X", "Drop tokens less likely than this fraction of the top token."),
    "seed": (int, "N", "Makes sampling repeatable."),
    "n": (int, "N", "Number of answers to each prompt."),
    "min_tokens": (int, "N", "Shortest answer."),
    "ignore_eos": (bool, None, "Carry on past the checkpoint's stop tokens."),
    "stop": (list[str], "TEXT", "A string that ends the answer. May repeat."),
    "stop_token_ids": (list[str], "ID", "A token that ends the answer. May repeat, or list ids with commas."),
    "include_stop_str_in_output": (bool, None, "Keep the stop string in the text."),
    "skip_special_tokens": (bool, None, "Leave special tokens out of the text (the default)."),
    "logprobs": (int, "N", "Report each token's log-probability, with N alternatives."),
    "prompt_logprobs": (int, "N", "The same for the prompt's tokens."),
    "logit_bias": (str, "JSON", """Amounts added to the logits, as in '{"42": -5}'."""),
    "allowed_token_ids": (list[str], "ID", "Generate only these tokens. May repeat, or list ids with commas."),
    "bad_words": (list[str], "TEXT", "A word or phrase to ban. May repeat."),
    "structured_outputs": (str, "JSON", """The answer's form, as in '{"regex": "yes|no"}' or '{"json": SCHEMA}'."""),
    "presence_penalty": (float, "X", "Subtracted from the logit of each token already in the answer."),
    "frequency_penalty": (float, "X", "The same, once for each occurrence."),
    "repetition_penalty": (float, "X", "Above 1, discourages tokens in the prompt or the answer."),
    "speculate": (bool, None, "Draft tokens (the default), or decode plainly."),
    "prediction": (str, "TEXT", "Text that the answer should resemble, used as a source of drafts."),
    "cache_salt": (str, "TEXT", "Only requests of one salt share prefix pages and lookup memory."),
    "trace": (bool, None, "Report every verification step."),
}
ENGINE_FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "quantization": (str, "int8|int4", "Quantise the weights as they load."),
    "dtype": (str, "TYPE", "The weights' type: auto, float32, bfloat16 or float16."),
    "drafter": (
        list[str],
        "NAME",
        "auto, none, lookup, ngram, suffix, mtp, or the Hub id or folder of a draft head or model. May repeat.",
    ),
    "num_speculative_tokens": (int, "N", "Draft a fixed chain of this length, not a planned tree."),
    "speculative_token_tree": (str, "PATHS", "Draft a fixed tree, as in '[(0,), (1,), (0, 0)]'."),
    "speculative_config": (str, "JSON", "vLLM's form of the three flags above."),
    "max_model_len": (int, "N", "Longest prompt plus answer. The default is the model's limit."),
    "max_num_seqs": (int, "N", f"Most requests in one pass ({EngineOptions.max_num_seqs})."),
    "max_num_batched_tokens": (int, "N", f"Most rows in one pass ({EngineOptions.max_num_batched_tokens})."),
    "kv_cache_memory_bytes": (int, "N", "Limit on the KV cache. The default follows the free memory."),
    "enable_prefix_caching": (bool, None, "Reuse the KV of prompts that start alike (the default)."),
    "revision": (str, "REF", "A branch, tag or commit on the Hub."),
    "trust_remote_code": (bool, None, "Run the code that comes with the model."),
    "device": (str, "NAME", "auto, cpu, cuda or cuda:N."),
    "gpu_memory_utilization": (float, "X", "Share of the GPU's memory to use (0.9)."),
    "enforce_eager": (bool, None, "Use no CUDA graphs."),
    "batch_invariant": (bool, None, "On CUDA, give bit-identical text with and without drafts, as the CPU does."),
    "model_impl": (str, "NAME", "native, transformers, or auto: native where there is a decoder."),
    "tensor_parallel_size": (int, "N", "Processes that share each layer's weights."),
    "pipeline_parallel_size": (int, "N", "Stages that share the layers."),
    "data_parallel_size": (int, "N", "Independent engines that share the requests."),
    "draft_tensor_parallel_size": (int, "N", "1 keeps learned drafters whole on one rank."),
}


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True)
class Flags:
    """The shared flags that the user gave, by field name. `--seed` is the request's, which overrides the engine's."""

    given: dict[str, Any]

    def engine_options(self, model: str, **fixed: Any) -> EngineOptions:
        return EngineOptions(model, **self._among(ENGINE_FLAGS), **fixed)

    def sampling_params(self, *, default_max_tokens: int) -> SamplingParams:
        values = self._among(SAMPLING_FLAGS)
        for name in ("stop_token_ids", "allowed_token_ids"):
            if name in values:
                values[name] = _token_ids(name, values[name])
        for name, example in (("logit_bias", '{"42": -5}'), ("structured_outputs", '{"regex": "yes|no"}')):
            if name in values:
                values[name] = _json(name, values[name], example)
        params = SamplingParams(**{"temperature": 0.0, "max_tokens": default_max_tokens, **values})
        for name in ("top_p", "top_k", "min_p"):
            if name in values and "temperature" not in values:
                raise ValueError(f"{flag_name(name)} shapes sampling, but the default is greedy; add --temperature")
        return params

    def _among(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if name in names}


def with_shared_flags(
    *, without: Collection[str] = (), helps: Mapping[str, str] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show Typer the shared flags in place of a command's `flags` parameter, which then receives those given.

    `helps` replaces the help of flags that mean something else to this command.
    """
    shared = [
        _parameter(name, heading, kind, metavar, (helps or {}).get(name, text))
        for heading, table in (("Sampling", SAMPLING_FLAGS), ("Engine", ENGINE_FLAGS))
        for name, (kind, metavar, text) in table.items()
        if name not in without
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def call(**values: Any) -> None:
            taken = {parameter.name: values.pop(parameter.name) for parameter in shared}
            command(flags=Flags({name: value for name, value in taken.items() if value not in (None, [])}), **values)

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "flags"]
        call.__name__, call.__doc__ = command.__name__, command.__doc__
        call.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
        return call

    return decorate


def _parameter(name: str, heading: str, kind: Any, metavar: str | None, text: str) -> inspect.Parameter:
    spelling = flag_name(name)
    if kind is bool and getattr(EngineOptions if heading == "Engine" else SamplingParams, name):
        spelling += "/" + flag_name(f"no_{name}")
    aliases = [f"--{name}"] if name == "speculative_config" else []  # as speculators' launcher spells it
    option = typer.Option(spelling, *aliases, metavar=metavar, help=text, rich_help_panel=heading, show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _token_ids(name: str, values: list[str]) -> list[int]:
    try:
        return [int(word) for value in values for word in value.strip("[] ").split(",")]
    except ValueError:
        raise ValueError(f"{flag_name(name)} takes token ids, as in 2 or 2,17, not {' '.join(values)!r}") from None


def _json(name: str, text: str, example: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{flag_name(name)} takes a JSON object, as in '{example}', not {text!r}") from None
