"""`EngineArgs`, vLLM's holder of an engine's options. It is here only for that import path; no engine code uses it."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import field, fields, make_dataclass
from typing import Any, Self

from outrider.config import EngineOptions, checks, vllm_keywords

__all__ = ["AsyncEngineArgs", "EngineArgs"]

_OPTIONS = checks.options_of(EngineOptions)
_Fields: Any = make_dataclass(
    "_Fields",
    [
        ("model", str),
        *(
            (f.name, f.type, field(default=f.default, kw_only=True))
            for f in fields(EngineOptions)
            if f.name in _OPTIONS
        ),
    ],
    bases=(checks.KnownKeywords,),
)


@vllm_keywords.taking(vllm_keywords.ENGINE_KEYWORDS)
class EngineArgs(_Fields):
    """The arguments of `LLM` as a dataclass, for `from_engine_args`. Their values are checked when an engine starts."""

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """Add `--model` and a flag for each option, so that `LLM(**vars(parser.parse_args()))` works."""
        add = parser.add_argument_group("Engine").add_argument
        add("--model", help="A Hub id, a folder or a GGUF file.")
        for name, option in _OPTIONS.items():
            how: dict[str, Any] = {"type": str if option.check else option.scalar, "metavar": option.metavar}
            if option.scalar is bool:
                how = {"action": BooleanOptionalAction}
            elif option.repeats:
                how["nargs"] = "+"
            text = option.help.replace("{default}", str(option.default)).replace("%", "%%")
            add(_flag(name), default=option.default, help=text, **how)
        for name, keyword in vllm_keywords.ENGINE_KEYWORDS.items():
            add(
                _flag(name),
                action=BooleanOptionalAction if keyword.is_switch else "store",
                default=SUPPRESS,
                help=SUPPRESS,
            )
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        """Take the engine's arguments, and leave the script's own."""
        known = {"model", *_OPTIONS, *vllm_keywords.ENGINE_KEYWORDS}
        return cls(**{name: value for name, value in vars(args).items() if name in known})


AsyncEngineArgs = EngineArgs


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
