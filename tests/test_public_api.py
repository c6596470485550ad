"""The public interface is what public_api.txt lists. Run as a program, this adds what is new to that file."""

import dataclasses
import enum
import importlib
import inspect
import re
from argparse import ArgumentParser
from pathlib import Path
from types import SimpleNamespace
from typing import get_args, is_typeddict
from unittest import mock

import pytest
import typer

import outrider
from outrider.cli.commands import run
from outrider.config import EngineOptions

PINNED = Path(__file__).with_name("public_api.txt")
HEADING = """\
# Outrider's public interface. A line that changes or goes breaks somebody's program.
# `python tests/test_public_api.py` adds what is new, and never removes a line.
"""
VLLM_MODULES = (
    "sampling_params",
    "inputs",
    "outputs",
    "engine.arg_utils",
    "v1.engine.async_llm",
    "v1.metrics.reader",
    "utils.argparse_utils",
    "benchmarks.datasets",
)
SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__", "__getitem__", "__call__")


def describe_parameters(parameters, noun="argument"):
    """The first line changes with a new required parameter, so that it does not pass for an addition."""
    parameters = [one for one in parameters if one.name != "self"]
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    lines = [needs(one.name for one in named if one.default is one.empty)]
    for place, one in enumerate(parameters, 1):
        default = "" if one.default is one.empty else f" = {one.default!r}"
        if one not in named:
            lines.append(f"any {'keywords' if one.kind is one.VAR_KEYWORD else 'arguments'}")
        elif one.kind is one.KEYWORD_ONLY:
            lines.append(f"{noun} {one.name}{default}")
        else:
            lines.append(f"{noun} {place}: {one.name}{default}{', by position' * (one.kind is one.POSITIONAL_ONLY)}")
    return lines


def needs(names):
    return f"needs {', '.join(sorted(names)) or 'nothing'}"


def parameters_of(function):
    return list(inspect.signature(function).parameters.values())


def describe_class(name, kind):
    parameters = parameters_of(kind.__init__)
    if kind in (outrider.LLM, outrider.AsyncLLM):
        options = [one for one in parameters_of(EngineOptions.__init__) if one.kind is one.KEYWORD_ONLY]
        parameters = [one for one in parameters if one.kind is not one.VAR_KEYWORD] + options
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    sections = {name: describe_parameters(parameters, "field" if fields else "argument")}
    inherited = dir(ValueError) if issubclass(kind, ValueError) else ()
    for member in dir(kind):
        if member in inherited:
            continue
        if member in (one.name for one in parameters) and member in fields:
            continue
        if member.startswith("_") and not (member in SPECIAL_METHODS and inspect.isfunction(getattr(kind, member))):
            continue
        if callable(value := getattr(kind, member)):
            sections[f"{name}.{member}"] = describe_parameters(parameters_of(value))
        else:
            sections[name].append(f"attribute {member}")
    return sections


def python_names():
    sections = {"outrider": list(outrider.__all__)}
    values = {name: getattr(outrider, name) for name in outrider.__all__}
    for path in VLLM_MODULES:
        module = importlib.import_module(f"outrider.{path}")
        sections[module.__name__] = list(module.__all__)
        values |= {name: getattr(module, name) for name in module.__all__}
    for name, value in values.items():
        if is_typeddict(value):
            sections[name] = [needs(value.__required_keys__), *map("key {}".format, value.__annotations__)]
        elif isinstance(value, enum.EnumType):
            sections[name] = [f"{member.name} = {member.value}" for member in value]
        elif inspect.isfunction(value):
            sections[name] = describe_parameters(parameters_of(value))
        elif inspect.isclass(value) and value.__name__ == name and not issubclass(value, ArgumentParser):
            sections |= describe_class(name, value)  # What a parser inherits differs between Python's versions.
    return sections


SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")


def describe_flags(command, function):
    """Types come from the annotations, as Typer's names for them differ between its versions."""
    declared = {one.name: get_args(one.annotation)[0] for one in parameters_of(function)}
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    lines = [needs(one.opts[0] if one not in arguments else one.name.upper() for one in command.params if one.required)]
    for one in command.params:
        kind = re.sub(r"(\w+\.)+|<class '|'>|Optional\[(.*)\]| \| None", r"\2", str(declared[one.name]))
        kind += "" if one.default is None or one.required else f" = {one.default!r}"
        if one in arguments:
            lines.append(f"argument {arguments.index(one) + 1}: {one.name.upper()} {kind}")
        else:
            kinds = ["int", kind] if one.name in SIZES else [kind]  # A size may still be a plain integer.
            lines += [f"{spelling} {kind}" for spelling in (*one.opts, *one.secondary_opts) for kind in kinds]
    return lines


def commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as called:
        run([])
    [app] = called.call_args.args
    group = typer.main.get_command(app)
    sections = {"outrider": describe_flags(group, app.info.callback)}
    for name, command in group.commands.items():
        sections[f"outrider {name}"] = describe_flags(command, inspect.unwrap(command.callback))
    return sections


def server():
    from outrider.server.app import create_app
    from outrider.server.options import ServerOptions
    from outrider.server.service import Service

    service = object.__new__(Service)  # routes need no engine
    service.options, service.llm = ServerOptions(names=("m",)), SimpleNamespace(max_model_len=1)
    app = create_app(service, on_loopback=True)
    routes = [f"{method} {route.path}" for route in app.routes for method in sorted(getattr(route, "methods", ["GET"]))]
    sections, description = {"routes": routes}, app.openapi()
    for path, methods in description["paths"].items():
        if "post" in methods:
            name = methods["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            body = description["components"]["schemas"][name]
            sections[f"POST {path}"] = [needs(body.get("required", ())), *map("field {}".format, body["properties"])]
    return sections


def ray_serve():
    from outrider.cluster import serving

    keys = [f"key {name}" for name in sorted({*serving._SERVER_FIELDS, *serving._TEXTS, *serving.DEFAULTED_FIELDS})]
    return {"outrider.cluster.serving.application": describe_parameters(parameters_of(serving.application)) + keys}


PARTS = {"python": python_names, "command": commands, "server": server, "ray": ray_serve}


def current(part):
    return {f"{part}: {name}": lines for name, lines in PARTS[part]().items()}


def pinned():
    blocks = [block.splitlines() for block in PINNED.read_text(encoding="utf-8").split("\n\n")[1:]]
    return {heading.strip("[]"): lines for heading, *lines in blocks}


def only_in(these, those):
    return [f"[{name}] {line}" for name, lines in these.items() for line in lines if line not in those.get(name, ())]


def check(was, now):
    gone, new = only_in(was, now), only_in(now, was)
    if gone:
        lines = (*(f"- {line}" for line in gone), *(f"+ {line}" for line in new))
        pytest.fail("\n".join(("This breaks the public interface; keep the old form working:", *lines)))
    if new:
        pytest.fail("\n".join(("To make this public for good, run `python tests/test_public_api.py`:", *new)))


@pytest.mark.parametrize("part", PARTS)
def test_the_interface_is_as_pinned(part):
    check({name: lines for name, lines in pinned().items() if name.startswith(f"{part}: ")}, current(part))


@pytest.mark.parametrize(
    ("changed", "verdict"),
    [
        (lambda a, b=1: None, "breaks"),
        (lambda a, b=2, *, c=None: None, "breaks"),
        (lambda a, renamed=1, *, c=None: None, "breaks"),
        (lambda a, inserted=0, b=1, *, c=None: None, "breaks"),
        (lambda a, *, b=1, c=None: None, "breaks"),
        (lambda a, /, b=1, *, c=None: None, "breaks"),
        (lambda a, b=1, *, c=None, required: None, "breaks"),
        (lambda a, b=1, last=0, *, c=None: None, "run `python"),
        (lambda a, b=1, *, new=0, c=None: None, "run `python"),
    ],
)
def test_a_break_is_told_from_an_addition(changed, verdict):
    was, now = ({"f": describe_parameters(parameters_of(one))} for one in (lambda a, b=1, *, c=None: None, changed))
    with pytest.raises(pytest.fail.Exception, match=verdict):
        check(was, now)


if __name__ == "__main__":
    sections = pinned()
    for name, lines in (item for part in PARTS for item in current(part).items()):
        sections[name] = list(dict.fromkeys((*sections.get(name, ()), *lines)))
    blocks = ("\n".join((f"[{name}]", *lines, "")) for name, lines in sections.items())
    PINNED.write_text("\n".join((HEADING, *blocks)), encoding="utf-8")
