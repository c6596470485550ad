"""Finds out what a chat template keeps, by rendering short conversations in which each text is a word of its own.

A question is asked only when a conversation raises it, and once for each template.
"""

import re
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

from outrider.errors import InputError
from outrider.text.markers import Thinking
from outrider.text.messages import Turn, for_template, text_part

_JINJA_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_JINJA_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)

_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_LISTED = "ProbeListed"
_CALLED = "probe_called"
_ID = "ProbeId0"  # A digit completes it to the nine characters that Mistral's templates demand.
_TEXT = {"type": "string", "description": "Text"}


@lru_cache(maxsize=32)
def template_reads(template: str, variable: str) -> bool:
    """Whether a template's Jinja code uses a variable. A mention in its text or in a string does not count."""
    name = re.compile(rf"(?<![\w.]){variable}\b")
    return any(name.search(_JINJA_STRING.sub("", code)) for code in _JINJA_CODE.findall(template))


@lru_cache(maxsize=64)
def probe_of(template: str, takes_images: bool, has_tools: bool) -> "TemplateProbe":
    return TemplateProbe(template, takes_images, has_tools)


class TemplateProbe:
    """What one template does with the shapes of conversation that clients send."""

    def __init__(self, template: str, takes_images: bool, has_tools: bool) -> None:
        self._template, self._takes_images = template, takes_images
        self._tools = [_tool()] if has_tools else None
        self.keeps = cache(self._keeps)
        self.keeps_inline = cache(self._keeps_inline)

    def _keeps(self, *turns: str) -> bool:
        """Whether these turns are accepted, and all that they say is in the prompt, in order.

        A turn is a role, or what an assistant's turn holds, such as "reasoning text call call".
        """
        messages, words = _conversation(turns)
        prompt = self._render(messages)
        drops_tools = self._tools and _LISTED not in prompt and self.lists_tools
        return not drops_tools and re.search(".*".join(words), prompt, re.DOTALL) is not None

    def _keeps_inline(self, thinking: Thinking) -> bool:
        """Whether reasoning that is written into an earlier answer's text stays there."""
        messages, _ = _conversation(("user", "assistant", "user"))
        messages[1]["content"] = thinking.around("ProbeThought") + "Text"
        return "ProbeThought" in self._render(messages)

    @cached_property
    def is_understood(self) -> bool:
        """Whether a plain exchange renders. If not, the template needs input of its own, and no answer here counts."""
        return self.keeps("user", "assistant", "user")

    @cached_property
    def lists_tools(self) -> bool:
        return _LISTED in self._listing(_tool())

    @cached_property
    def lists_tools_of_system_message(self) -> bool:
        """Whether tools are read as JSON text from the system message's `tools`, as Phi-4-mini's are."""
        messages, _ = _conversation(("system", "user"))
        return _LISTED in self._render([messages[0] | {"tools": _LISTED}, messages[1]])

    @cached_property
    def repeats_tools(self) -> bool:
        """Whether tools are listed before every user's turn that equals the last one."""
        (question, answer), _ = _conversation(("user", "assistant"))
        return self._render([question, answer, question]).count(_LISTED) > 1

    @cached_property
    def needs_description(self) -> bool:
        return not self._listing({"type": "function", "function": {"name": _CALLED}})

    @cached_property
    def needs_text_defaults(self) -> bool:
        return not self._listing(_tool(level={"type": "integer", "description": "Text", "enum": [1], "default": 1}))

    @cached_property
    def hides_keyword_parameters(self) -> bool:
        """Whether a parameter is left out if a keyword of JSON Schema is its name."""
        plain, keyword = (_tool(**{name: _TEXT | {"description": "ProbeNamed"}}) for name in ("kind", "type"))
        return "ProbeNamed" in self._listing(plain) and "ProbeNamed" not in self._listing(keyword)

    @cached_property
    def checks_call_ids(self) -> bool:
        messages, words = _conversation(("user", "call", "tool"))
        messages[1]["tool_calls"][0]["id"] = "call_1"
        del messages[2]["tool_call_id"], messages[2]["name"]
        return words[-1] not in self._render(messages)

    @cached_property
    def escapes_arguments(self) -> bool:
        messages, _ = _conversation(("user", "call", "tool"))
        messages[1]["tool_calls"][0]["function"]["arguments"] = {"text": "Probe\\"}
        return "Probe\\\\" in self._render(messages)

    @cached_property
    def takes_empty_answer(self) -> bool:
        messages, _ = _conversation(("user", "assistant", "user"))
        return bool(self._render([messages[0], messages[1] | {"content": ""}, messages[2]]))

    @cached_property
    def takes_thinking_parts(self) -> bool:
        messages, _ = _conversation(("user", "assistant", "user"))
        messages[1]["content"] = [{"type": "thinking", "thinking": "ProbeThought"}, text_part("Text")]
        text = self._render_as_given(messages, self._tools)
        return "ProbeThought" in text and not re.search("""thinking['"]""", text)  # Some print any list as it is.

    @property
    def has_one_place_before_calls(self) -> bool:
        """Whether a turn with calls may hold reasoning or text but not both, as in GPT-OSS's template."""
        return self.keeps("user", "reasoning call", "tool") and not self.keeps("user", "reasoning text call", "tool")

    @cached_property
    def call_opening(self) -> str | None:
        """What stands between the header of an assistant's turn and the name of its first call, if that is constant."""
        answered = self._render(_conversation(("user", "assistant"))[0])
        called = self._render(_conversation(("user", "call", "tool"))[0])
        start = next((at for at, pair in enumerate(zip(answered, called, strict=False)) if pair[0] != pair[1]), 0)
        opening, found, _ = called[start:].partition(_CALLED)
        return opening if found and "Probe" not in opening else None

    def _listing(self, tool: dict[str, Any]) -> str:
        return self._render(_conversation(("user",))[0], [tool])

    def _render(self, messages: list[Turn], tools: list[Any] | None = None) -> str:
        ready = [for_template(dict(turn), self._template, [] if self._takes_images else None) for turn in messages]
        return self._render_as_given(ready, tools or self._tools)

    def _render_as_given(self, messages: list[Turn], tools: list[Any] | None) -> str:
        """The prompt, or nothing if the template refuses the conversation."""
        from outrider.text.chat_template import render_chat

        variables = _SPECIAL_TOKENS | {"tools": tools}
        try:
            return render_chat(
                self._template, messages, variables, add_generation_prompt=True, continue_final_message=False
            )
        except InputError:
            return ""


def _tool(**properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"text": _TEXT} | properties, "required": ["text"]}
    return {"type": "function", "function": {"name": _CALLED, "description": _LISTED, "parameters": parameters}}


def _conversation(turns: Sequence[str]) -> tuple[list[Turn], list[str]]:
    """The messages for `TemplateProbe.keeps`, and their words in order."""
    messages: list[Turn] = []
    words: list[str] = []
    num_calls = num_results = 0
    for turn in turns:
        message: Turn = {"role": "assistant", "content": ""}
        for item in turn.split():
            words.append(word := f"Probe{len(words)}Word")
            if item == "call":
                function = {"name": _CALLED, "arguments": {"text": word}}
                call = {"id": f"{_ID}{num_calls}", "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
                num_calls += 1
            elif item in ("reasoning", "text"):
                message["reasoning" if item == "reasoning" else "content"] = word
            else:
                message = {"role": item, "content": word}
        if turn == "tool":
            message |= {"tool_call_id": f"{_ID}{num_results}", "name": _CALLED}
            num_results += 1
        messages.append(message)
    return messages, words
