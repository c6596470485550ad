"""Check a request's `tools` and `tool_choice`."""

import re
from typing import Any

Tool = dict[str, Any]
Schema = dict[str, Any]

MAX_TOOLS = 512  # a grammar has an alternative for each, and llguidance fails near 2,000
NAME_CHARACTERS = r"[A-Za-z0-9_.:-]"

_NAME = re.compile(NAME_CHARACTERS + "{1,128}")
_SHAPE = '{"type": "function", "function": {"name": ...}}'


def check_tools(tools: Any, tool_choice: Any) -> None:
    """Raise a ValueError that starts with the name of the field at fault. Either field may be None."""
    if tools is not None and not isinstance(tools, list):
        raise ValueError(f"tools is not a list; pass a list of {_SHAPE}")
    if tools and len(tools) > MAX_TOOLS:
        raise ValueError(f"tools has {len(tools)} entries; pass {MAX_TOOLS} at most")
    names: dict[str, None] = {}
    for index, tool in enumerate(tools or []):
        name = _check_tool(tool, f"tools[{index}]")
        if name in names:
            raise ValueError(f"tools[{index}].function.name repeats {name!r}; give each tool its own name")
        names[name] = None
    if tool_choice in (None, "none", "auto"):
        return
    chosen = chosen_name(tool_choice)
    if chosen is None and tool_choice != "required":
        raise ValueError(f'tool_choice is not understood; use "none", "auto", "required" or {_SHAPE}')
    if not names:
        raise ValueError("tool_choice demands a call, but there are no tools; pass tools, or leave tool_choice out")
    if chosen is not None and chosen not in names:
        raise ValueError(f"tool_choice names {chosen!r}, which is not in tools; use one of {', '.join(names)}")


def chosen_name(tool_choice: Any) -> str | None:
    function = _function(tool_choice)
    return function["name"] if function and isinstance(function.get("name"), str) else None


def parameter_schemas(tools: list[Tool]) -> dict[str, Schema]:
    """Each tool's schema by its name. A tool that declares none takes no arguments."""
    return {tool["function"]["name"]: tool["function"].get("parameters") or {"properties": {}} for tool in tools}


def _function(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, dict) or value.get("type", "function") != "function":
        return None
    return value["function"] if isinstance(value.get("function"), dict) else None


def _check_tool(tool: Any, field: str) -> str:
    function = _function(tool)
    if function is None:
        raise ValueError(f"{field} is not a function tool; write it as {_SHAPE}")
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"{field}.function.name is missing or invalid; use 1 to 128 of a-z, A-Z, 0-9 and _ - . :")
    if not isinstance(function.get("description"), str | None):
        raise ValueError(f"{field}.function.description is not a string; pass a string, or leave it out")
    schema = function.get("parameters")
    if schema is None:
        return name
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError(f'{field}.function.parameters does not describe an object; use a schema of "type": "object"')
    if not isinstance(schema.get("properties", {}), dict):
        raise ValueError(f"{field}.function.parameters.properties is not an object; map each name to its schema")
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise ValueError(f"{field}.function.parameters.required is not a list of strings; list the required names")
    return name
