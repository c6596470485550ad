"""Render chat templates to the text that Transformers gives, without importing it.

A template comes with a downloaded model, so it runs in a sandbox and is handed only plain data.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from outrider.errors import InputError

_END_MARK = "OUTRIDER_END_OF_OPEN_MESSAGE"


def render_chat(
    template: str,
    messages: list[dict[str, Any]],
    variables: Mapping[str, Any],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
) -> str:
    """The prompt's text for `messages`, which text/conversation.py has checked."""
    messages = _plain(messages, "messages")
    variables = {"tools": None, "documents": None, **_plain(variables, "chat_template_kwargs")}
    if continue_final_message:
        # Append a mark, to find the message's end in the text, and a space, to see whether the template trims it.
        last = messages[-1]
        if isinstance(last["content"], str):
            last["content"] += _END_MARK + " "
        elif last["content"] and "text" in last["content"][-1]:
            last["content"][-1]["text"] += _END_MARK + " "
    try:
        text = _compile(template).render(variables, messages=messages, add_generation_prompt=add_generation_prompt)
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(
            f"the chat template failed on these messages: {error}; change the messages, or pass another chat_template",
            "messages",
        ) from error
    if not continue_final_message:
        return text
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise InputError(
            "continue_final_message is set, but the chat template drops the final message; unset it",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


def _plain(value: Any, name: str) -> Any:
    """A deep copy that holds only JSON's types, so that a template can reach no other object."""
    if isinstance(value, Mapping):
        return {_plain(key, name): _plain(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, name) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"{name} holds a {type(value).__name__}; use only strings, numbers, lists and dicts", name)


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training masks, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Refuses private names, through which a template could plant hooks that run outside the sandbox's checks."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"namespace attribute {name!r} is unsafe")
        Namespace.__setitem__(self, name, value)


class _DictMaker:
    """Stands in for `dict`, whose unbound methods would let a template change its input."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which is not the text that models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=32)
def _compile(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
        namespace=_PublicNamespace,
        dict=_DictMaker(),
    )
    tree = environment.parse(template)
    for loop in tree.find_all(nodes.For):
        _end_search_early(loop)
    return environment.from_string(tree)


def _end_search_early(loop: nodes.For) -> None:
    """Add a `break` to a loop that a flag has turned into one that does nothing.

    Plain Jinja has no `break`, so Gemma 4's and GPT-OSS's templates search the whole conversation for each message.
    """
    if loop.else_ or loop.test or not isinstance(loop.target, nodes.Name):
        return
    changing = ("loop", loop.target.name)
    match loop.body:
        case [nodes.If(test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=name))), elif_=[], else_=[]) as step]:
            step.else_ = [] if name in changing else [nodes.Break(lineno=step.lineno)]
        case [nodes.If(test=nodes.Getattr(node=nodes.Name(name=name)), body=[]) as step]:
            step.body = [] if name in changing else [nodes.Break(lineno=step.lineno)]
        case [
            nodes.If(body=[nodes.Assign(target=nodes.NSRef(name=name), node=nodes.Const())], elif_=[], else_=[]) as step
        ]:
            step.body += [] if name in changing else [nodes.Break(lineno=step.lineno)]
