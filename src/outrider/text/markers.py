"""The markers with which models write reasoning and tool calls, and which of them a chat template speaks of."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

_ASSISTANT_HEADER = re.compile(r"assistant\W{0,8}$", re.IGNORECASE)
_TURN_MARKER = re.compile(r"<[|｜]|</s>|\[/INST\]")


class CallStyle(Enum):
    """How a model writes calls. The value holds the markers, the opening one first."""

    TAGGED = ("<tool_call>", "</tool_call>")
    GLM = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    LLAMA = ("<|python_tag|>",)
    MISTRAL = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    GRANITE = ("<|tool_call|>",)
    PHI = ("<|tool_call|>", "<|/tool_call|>")
    PYTHONIC = ("<|tool_call_start|>", "<|tool_call_end|>", "<|python_start|>", "<|python_end|>")
    GEMMA = ("<|tool_call>", "<tool_call|>", '<|"|>')
    HARMONY = ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>")
    FORCED = ()


@dataclass(frozen=True)
class Thinking:
    """The markers around a model's reasoning. `is_open` means that the prompt has already written `start`."""

    start: str = "<think>"
    end: str = "</think>"
    is_open: bool = False

    @property
    def is_harmony(self) -> bool:
        """Whether reasoning and answer are separate messages, each with a header that names its channel."""
        return self.start == HARMONY_THINKING.start

    @property
    def closing(self) -> str:
        """The text that ends the reasoning and leads up to the answer or a call."""
        return self.end + ("<|start|>assistant" if self.is_harmony else "")

    def after(self, prompt_tail: str) -> "Thinking | None":
        """These markers as they stand after a prompt. None if the prompt has already closed the reasoning."""
        if prompt_tail.rstrip().endswith(self.end):
            return None
        if self.is_harmony and HARMONY_ANSWER in prompt_tail.rpartition("<|start|>")[2]:
            return None
        before, found, rest = prompt_tail.rpartition(self.start)
        # A marker that a user's message merely mentions opens nothing.
        is_prefill = _ASSISTANT_HEADER.search(before[-32:]) and not _TURN_MARKER.search(rest)
        if not found or (rest.strip() and not is_prefill):
            return self
        return None if self.end in rest else replace(self, is_open=True)

    def around(self, reasoning: str) -> str:
        """Reasoning as a model writes it. Only <think> stands on lines of its own, with a blank one after its end."""
        gap = "\n" if self.start == "<think>" else ""
        return f"{self.start}{gap}{reasoning.strip()}{gap}{self.end}{gap}{gap}"


MISTRAL_THINKING = Thinking("[THINK]", "[/THINK]")
GEMMA_THINKING = Thinking("<|channel>thought", "<channel|>")
HARMONY_THINKING = Thinking("<|channel|>analysis<|message|>", "<|end|>")
HARMONY_ANSWER = "<|channel|>final<|message|>"

# The first style with one of its signs in a template is that template's.
_SIGNS = {
    CallStyle.GLM: ("<arg_key>",),
    CallStyle.TAGGED: ("<tool_call>",),
    CallStyle.MISTRAL: ("[TOOL_CALLS]",),
    CallStyle.HARMONY: ("<|channel|>",),
    CallStyle.GEMMA: ("<|tool_call>",),
    CallStyle.PYTHONIC: ("<|tool_call_start|>", "<|tool_list_start|>", "<|python_start|>"),
    CallStyle.PHI: ("<|/tool|>", "<|/tool_call|>", "functools["),
    CallStyle.GRANITE: ("<|tool_call|>",),
    CallStyle.LLAMA: ("<|python_tag|>",),
}


def style_of(template: str) -> CallStyle | None:
    style = next((style for style, signs in _SIGNS.items() if any(sign in template for sign in signs)), None)
    return style or (CallStyle.LLAMA if "<|start_header_id|>" in template and '"parameters' in template else None)


def thinking_of(template: str) -> Thinking | None:
    if "<|channel|>analysis" in template:  # Its closing marker ends every turn in other families.
        return HARMONY_THINKING
    known = (Thinking(), MISTRAL_THINKING, GEMMA_THINKING)
    return next((thinking for thinking in known if thinking.start in template or thinking.end in template), None)


def write_calls(style: CallStyle, calls: Sequence[Mapping[str, Any]], template: str) -> str:
    """Calls, each a `name` and its `arguments`, as a model writes them. Hermes's form serves the other styles."""
    match style:
        case CallStyle.GRANITE if "<|start_of_role|>tools<" in template and "thought process" not in template:
            # Granite 3.1 does not write the token that its template asks for, and it names the tool last.
            return "<tool_call>" + _json([{"arguments": call["arguments"], "name": call["name"]} for call in calls])
        case CallStyle.GRANITE | CallStyle.MISTRAL:
            return style.value[0] + _json(calls)
        case CallStyle.PHI:
            return f"<|tool_call|>{_json(calls)}<|/tool_call|>"
        case CallStyle.LLAMA:
            return "; ".join(_json({"name": call["name"], "parameters": call["arguments"]}) for call in calls)
        case CallStyle.PYTHONIC:
            return f"<|tool_call_start|>[{', '.join(map(_python_call, calls))}]<|tool_call_end|>"
    return "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)


def _python_call(call: Mapping[str, Any]) -> str:
    return f"{call['name']}({', '.join(f'{key}={_python(value)}' for key, value in call['arguments'].items())})"


def _python(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_json(key)}: {_python(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_python, value))}]"
    return repr(value) if value is None or isinstance(value, bool) else _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
