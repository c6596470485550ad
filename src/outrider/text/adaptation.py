"""Supplies what a chat template would drop or refuse: tools, calls, their results, and the reasoning before a call.

A conversation that the template renders whole is left as it is. The order of turns is turn_order.py's concern.
"""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

from outrider.errors import InputError
from outrider.text.markers import CallStyle, style_of, thinking_of, write_calls
from outrider.text.messages import (
    REASONING_KEYS,
    Turn,
    parts_of,
    reasoning_of,
    text_of,
    text_part,
    without_null_keywords,
)
from outrider.text.template_probe import probe_of, template_reads
from outrider.text.turn_order import order_turns

_MARK = secrets.token_hex(12).upper()  # It passes through a template unchanged, and no message can hold it.
_ID_LENGTH = 9
_SCHEMA_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_MISREAD_IN_QUOTES = re.compile(r"\\|'\s*[,:)\]}]")
_ROUND = ("user", "call", "tool")
_EXAMPLE_CALL = {"name": "the function's name", "arguments": {"an argument's name": "its value"}}
_TOOLS_PREAMBLE = """\
You can call these functions, each given as JSON:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
{call}"""


def takes_tools(template: str) -> bool:
    """Whether a model has a format of calls of its own. Any other is asked for calls in the Hermes style."""
    return template_reads(template, "tools") or style_of(template) is CallStyle.PHI


class ConversationAdapter:
    """Adapts one conversation: `adapt` before it is rendered, and `complete` afterwards.

    Args:
        template: The template that will render it.
        family: The text that says how the model writes calls, which may join several of its templates.
        variables: The template's variables. Their `tools` are changed in place.
    """

    def __init__(self, template: str, family: str, variables: dict[str, Any], takes_images: bool) -> None:
        self._variables, self._family = variables, family
        self._is_native = template_reads(family, "tools")
        self._style = (takes_tools(family) and style_of(family)) or CallStyle.TAGGED
        self._probe = probe_of(template, takes_images, self._is_native and bool(variables.get("tools")))
        self._texts_before_calls: list[str] = []
        self.needs_completion = False

    def adapt(self, messages: list[Turn], in_openai_form: bool, continues_last: bool) -> list[Turn]:
        """Calls and tools that are not `in_openai_form` were written for this very template, and stay as they are."""
        probe = self._probe
        for message in messages:
            self._rename_role(message)
        if not probe.is_understood:
            return self._write_tool_use(messages) if in_openai_form and not self._is_native else messages
        self._write_reasoning(messages)
        if not in_openai_form:
            return order_turns(messages, probe, continues_last)
        messages = order_turns(self._write_tool_use(messages), probe, continues_last)
        if any("tool_calls" in message for message in messages):
            messages = self._fit_calls(messages)
        if self._variables.get("tools") and probe.repeats_tools:
            messages = [message | {"index": index} for index, message in enumerate(messages)]
        return messages

    def complete(self, prompt: str) -> str:
        """Put in the text that the template has no place for, and remove the marks."""
        if self._texts_before_calls:
            joint = CallStyle.LLAMA.value[0] if self._style is CallStyle.LLAMA else ""  # Bare JSON must come first.
            pattern = f"({re.escape(self._probe.call_opening or '')})?{_MARK}([0-9]+){_MARK}"
            texts = self._texts_before_calls
            prompt = re.sub(pattern, lambda m: "" if m[1] is None else texts[int(m[2])] + joint + m[1], prompt)
        return prompt.replace(_MARK, "")

    def _rename_role(self, message: Turn) -> None:
        role, probe = message["role"], self._probe
        if role == "developer":
            if role not in self._family or (probe.is_understood and not probe.keeps(role, "user")):
                message["role"] = "system"
        elif role in ("function", "ipython") and probe.is_understood and not probe.keeps("user", "assistant", role):
            message["role"] = "tool"

    def _write_reasoning(self, messages: list[Turn]) -> None:
        """Write reasoning into the text, if the template never reads it and it led to a call or is the whole turn.

        The reasoning behind an earlier answer is left out, as most reasoning models expect.
        """
        probe = self._probe
        reasoned = [m for m in messages if m["role"] == "assistant" and isinstance(reasoning_of(m), str)]
        thinking = thinking_of(self._family) if reasoned else None
        if not thinking or self._variables.get("enable_thinking") is False:
            return
        if probe.keeps("user", "reasoning call", "tool") or probe.keeps("user", "reasoning text"):
            return
        for message in reasoned if probe.keeps_inline(thinking) else ():
            reasoning, text = reasoning_of(message), text_of(message)
            is_needed = "tool_calls" in message or not text or probe.takes_thinking_parts
            if is_needed and reasoning.strip() and thinking.end not in text:
                images = [part for part in parts_of(message) if "image" in part]
                message["content"] = [text_part(thinking.around(reasoning) + text), *images]

    def _write_tool_use(self, messages: list[Turn]) -> list[Turn]:
        """Write as text whichever of tools, calls and results the template would not show."""
        written: list[Turn] = []
        follows_call = follows_result = False
        for message in messages:
            is_result = message["role"] == "tool"
            if is_result and not self._is_native and self._style is CallStyle.PHI:
                message["role"] = "tool_response"
            elif is_result and not self._keeps_result(follows_call):
                if not follows_result:  # Results in a row share one user's turn.
                    written.append({"role": "user", "content": []})
                written[-1]["content"].append(text_part(f"<tool_response>\n{text_of(message)}\n</tool_response>"))
                written[-1]["content"] += [part for part in parts_of(message) if "image" in part]
                follows_result = True
                continue
            follows_call, follows_result = "tool_calls" in message or (is_result and follows_call), False
            if "tool_calls" in message and not (self._is_native and self._probe.keeps("user", "call")):
                self._write_calls(message)
            written.append(message)
        return self._list_tools(written)

    def _keeps_result(self, follows_call: bool) -> bool:
        if not self._is_native:
            return False
        if follows_call and self._probe.keeps("user", "call"):
            return self._probe.keeps(*_ROUND)
        return self._probe.keeps("user", "assistant", "tool", "assistant", "user")

    def _write_calls(self, message: Turn) -> None:
        try:
            calls = write_calls(self._style, [call["function"] for call in message.pop("tool_calls")], self._family)
        except TypeError as error:
            raise _not_json("messages", error) from None
        text, images = text_of(message), [part for part in parts_of(message) if "image" in part]
        reasoning, end, text = text.rpartition("</think>\n\n")
        if self._style is CallStyle.PYTHONIC:  # LFM2 says what it is doing after the call.
            text = calls + text
        elif text and self._style is CallStyle.TAGGED:
            text += "\n" + calls
        else:
            text += (CallStyle.LLAMA.value[0] if text and self._style is CallStyle.LLAMA else "") + calls
        message["content"] = [*images, text_part(reasoning + end + text)]

    def _list_tools(self, messages: list[Turn]) -> list[Turn]:
        tools = self._variables.get("tools") if self._is_native else self._variables.pop("tools", None)
        if not tools:
            return messages
        tools = [without_null_keywords(tool) for tool in tools]
        if self._is_native and self._probe.lists_tools:
            self._variables["tools"] = [self._fit_tool(tool) for tool in tools]
            return messages
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system"})
        try:
            if self._probe.lists_tools_of_system_message:
                messages[0].setdefault("content", "You are a helpful assistant with some tools.")
                messages[0].setdefault("tools", json.dumps([tool["function"] for tool in tools], ensure_ascii=False))
                return messages
            listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        except TypeError as error:
            raise _not_json("chat_template_kwargs", error) from None
        preamble = _TOOLS_PREAMBLE.format(tools=listing, call=write_calls(self._style, [_EXAMPLE_CALL], self._family))
        messages[0]["content"] = [*parts_of(messages[0]), text_part(preamble)]
        return messages

    def _fit_tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(function := tool["function"], Mapping):
            return tool
        if function.get("description") is None and self._probe.needs_description:
            function = {**function, "description": ""}
        if "parameters" in function:
            function = {**function, "parameters": self._fit_schema(function["parameters"])}
        return {**tool, "function": function}

    def _fit_schema(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        fitted = dict(schema)
        is_choice = "enum" in schema or "oneOf" in schema
        if is_choice and not isinstance(schema.get("default", ""), str) and self._probe.needs_text_defaults:
            fitted["default"] = json.dumps(schema["default"], default=str)
        if "items" in schema:
            fitted["items"] = self._fit_schema(schema["items"])
        if isinstance(properties := schema.get("properties"), dict):
            fitted["properties"] = {}
            for name, value in properties.items():
                if name in _SCHEMA_KEYWORDS and self._probe.hides_keyword_parameters:
                    name, self.needs_completion = name + _MARK, True
                fitted["properties"][name] = self._fit_schema(value)
        return fitted

    def _fit_calls(self, messages: list[Turn]) -> list[Turn]:
        """Shape the calls that the template writes itself, so that it writes all of each turn."""
        fitted: list[Turn] = []
        for message, results in _with_results(messages):
            if not (calls := message.get("tool_calls")):
                fitted += [message, *results]
                continue
            owners = _owners(calls, results)
            if self._probe.checks_call_ids:
                _fit_ids(calls, results, owners, len(fitted))
            if self._style is CallStyle.PYTHONIC and not self._probe.escapes_arguments:
                for function in (call["function"] for call in calls):
                    function["arguments"] = {key: _in_quotes(value) for key, value in function["arguments"].items()}
            self._fit_text(message)
            if len(calls) == 1 or self._probe.keeps("user", "call call", "tool", "tool"):
                fitted += [message, *results]
                continue
            rounds = [
                [(message if i == 0 else {"role": "assistant"}) | {"tool_calls": [c]}] for i, c in enumerate(calls)
            ]
            for result, owner in zip(results, owners, strict=True):
                rounds[owner].append(result)
            fitted += [turn for turns in rounds for turn in turns]
        return fitted

    def _fit_text(self, message: Turn) -> None:
        """Keep the text of a turn that also calls, and keep it before the calls."""
        probe, text = self._probe, text_of(message)
        if not text.strip():
            return
        if not probe.keeps("user", "text call", "tool"):
            if probe.call_opening is not None:
                function = message["tool_calls"][0]["function"]
                function["name"] = f"{_MARK}{len(self._texts_before_calls)}{_MARK}{function['name']}"
                self._texts_before_calls.append(text)
                message["content"], self.needs_completion = "", True
        elif (reasoning := reasoning_of(message)) and probe.has_one_place_before_calls:
            message |= dict.fromkeys(REASONING_KEYS, f"{reasoning}\n\n{text}") | {"content": ""}


def _with_results(messages: list[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Each message, and the tools' results that follow it."""
    starts = [index for index, message in enumerate(messages) if message["role"] != "tool" or index == 0]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]


def _owners(calls: list[dict[str, Any]], results: list[Turn]) -> list[int]:
    """The call that each result answers: the one with its id, or else the one in its place."""
    places = {str(call["id"]): index for index, call in enumerate(calls) if call.get("id")}
    places = places if len(places) == len(calls) else {}
    return [places.get(str(result.get("tool_call_id")), min(i, len(calls) - 1)) for i, result in enumerate(results)]


def _fit_ids(calls: list[dict[str, Any]], results: list[Turn], owners: list[int], position: int) -> None:
    """Give each call an id of nine characters, made from its own or its place, and each result that of its call."""
    for index, call in enumerate(calls):
        if not isinstance(given := call.get("id"), str) or len(given) != _ID_LENGTH:
            call["id"] = sha256(ascii(given or (position, index)).encode()).hexdigest()[:_ID_LENGTH]
    for result, owner in zip(results, owners, strict=True):
        result["tool_call_id"] = calls[owner]["id"]


def _in_quotes(value: Any) -> Any:
    """An argument for a template that puts it between single quotes as it is."""
    if not isinstance(value, str) or not _MISREAD_IN_QUOTES.search(value):
        return value
    return value.replace("\\", "\\\\").replace("'", "\\'")


def _not_json(field: str, error: TypeError) -> InputError:
    return InputError(f"{field} is not JSON ({error}); use only strings, numbers, lists and dicts", field)
