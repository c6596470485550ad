"""A flag for each field of `EngineOptions` and `SamplingParams`, derived from the fields and shared by all commands."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from outrider.config import EngineOptions, SamplingParams
from outrider.config.checks import Option, options_of
from outrider.config.vllm_keywords import ENGINE_KEYWORDS, VllmKeyword
from outrider.errors import InputError


def _checked_encoding(name: str | None) -> str | None:
    try:
        "a".encode("utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise typer.BadParameter(f"{name!r} is not a text encoding; give one such as cp1250 or shift_jis") from None
    return name


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.", show_default=False)]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message to put first.")]
NoThink = Annotated[bool, typer.Option("--no-think", help="Have a model that reasons answer at once.")]
ChatTemplateKwargs = Annotated[str | None, typer.Option(metavar="JSON", help="Variables for the chat template.")]
Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The input file's encoding, such as cp1250.", callback=_checked_encoding),
]

SAMPLING_FLAGS = {name: option for name, option in options_of(SamplingParams).items() if option.has_flag}
ENGINE_FLAGS = {name: option for name, option in options_of(EngineOptions).items() if option.has_flag}

_METAVARS: dict[type | None, str | None] = {bool: None, int: "N", float: "X"}
# Commands decode greedily unless told otherwise, whereas the field's default is 1.
_HELPS = {"temperature": "Sample at this temperature. The default, 0, is greedy."}


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True)
class Flags:
    """The shared flags that the user gave, by field name. `--seed` is the request's, which overrides the engine's."""

    given: dict[str, Any]

    def engine_options(self, model: str, **fixed: Any) -> EngineOptions:
        return EngineOptions(model, **self._among(ENGINE_FLAGS), **self._among(ENGINE_KEYWORDS), **fixed)

    def sampling_params(self, *, default_max_tokens: int) -> SamplingParams:
        values = {name: _parsed(name, value) for name, value in self._among(SAMPLING_FLAGS).items()}
        params = SamplingParams(**{"temperature": 0.0, "max_tokens": default_max_tokens, **values})
        for name in ("top_p", "top_k", "min_p"):
            if name in values and "temperature" not in values:
                raise InputError(
                    f"{flag_name(name)} shapes sampling, but the default is greedy; add --temperature", name
                )
        return params

    def _among(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if name in names}


def check_encoding_applies(encoding: str | None, prompts: object) -> None:
    if encoding is not None and not prompts:
        raise ValueError("--encoding applies to a file, and this command reads none; leave it out")


def with_shared_flags(
    *, without: Collection[str] = (), helps: Mapping[str, str] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A decorator that adds the shared flags to a command. Its `flags` parameter receives those that the user gave.

    `helps` replaces the help of flags that mean something else to this command.
    """
    shared = [
        _parameter(name, heading, option, {**_HELPS, **(helps or {})}.get(name))
        for heading, table in (("Sampling", SAMPLING_FLAGS), ("Engine", ENGINE_FLAGS))
        for name, option in table.items()
        if name not in without
    ]
    shared += [_vllm_parameter(name, keyword) for name, keyword in ENGINE_KEYWORDS.items()]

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


def _parameter(name: str, heading: str, option: Option, text: str | None) -> inspect.Parameter:
    """The keyword parameter from which Typer makes the option's flag. `text` replaces its help."""
    spellings = [flag_name(name)]
    if option.default is True:
        spellings[0] += "/" + flag_name(f"no_{name}")
    if name == "speculative_config":
        spellings.append(f"--{name}")  # as speculators' launcher spells it
    if text is None:
        text = option.help.replace("{default}", str(option.default))
        if option.repeats:
            text += " May repeat, or list ids with commas." if option.metavar == "ID" else " May repeat."
    metavar = option.metavar or _METAVARS.get(option.scalar, "TEXT")
    flag = typer.Option(*spellings, metavar=metavar, help=text, rich_help_panel=heading, show_default=False)
    # An option's own check reads the text, so that a size may be given as 8k.
    kind: Any = list[str] if option.repeats else str if option.check and name in ENGINE_FLAGS else option.scalar or str
    return _keyword_parameter(name, kind, flag)


def _vllm_parameter(name: str, keyword: VllmKeyword) -> inspect.Parameter:
    """A hidden flag for one of vLLM's options, whose value `EngineOptions` accepts or refuses by name."""
    spelling = flag_name(name) + (f"/{flag_name(f'no_{name}')}" if keyword.is_switch else "")
    return _keyword_parameter(name, bool if keyword.is_switch else str, typer.Option(spelling, hidden=True))


def _keyword_parameter(name: str, kind: Any, flag: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]
    )


def _parsed(name: str, value: Any) -> Any:
    """A sampling flag's value as its field takes it. Token ids and JSON arrive from Typer as text."""
    option, flag = SAMPLING_FLAGS[name], flag_name(name)
    if option.metavar == "ID":
        try:
            return [int(word) for text in value for word in text.strip("[] ").split(",")]
        except ValueError:
            raise InputError(f"{flag} takes token ids, as in 2 or 2,17, not {' '.join(value)!r}", name) from None
    if option.example is not None:
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{flag} takes a JSON object, as in '{option.example}', not {value!r}", name) from None
    return value
