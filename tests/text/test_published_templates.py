"""With every published chat template, a reply that is sent back is accepted, is in the prompt, and parses as before."""

import copy
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.replies import num_calls, parse_every_way

from outrider.text.chat_template import render_chat
from outrider.text.conversation import encode_conversation
from outrider.text.replies import TOOL_CALL_PARSERS, ReplyFormat

# The parser of each model's calls. A template that takes no tools is asked for Hermes's.
PARSERS = {
    "GLM-4.5": "glm45",
    "GLM-4.7-Flash": "glm45",
    "LFM2": "lfm2",
    "LFM2.5": "lfm2",
    "Llama-3.1-8B": "llama3_json",
    "Llama-3.2-3B": "llama3_json",
    "Ministral-3-Reasoning": "mistral",
    "Mistral-Nemo": "mistral",
    "Mistral-Small-3.2": "mistral",
    "Nemotron-3-Nano": "qwen3_xml",
    "Phi-4-mini": "phi4_mini_json",
    "Phi-4-mini-reasoning": "phi4_mini_json",
    "Qwen2.5-7B": "hermes",
    "Qwen2.5-VL-7B": "hermes",
    "Qwen3-8B": "hermes",
    "Qwen3-Coder": "qwen3_xml",
    "Qwen3-Instruct-2507": "hermes",
    "Qwen3-VL-4B": "hermes",
    "Qwen3.5-27B": "qwen3_xml",
    "Qwen3.6": "qwen3_xml",
    "R1-Distill-Llama-8B": "hermes",
    "R1-Distill-Qwen": "hermes",
    "SmolLM3": "hermes",
    "gemma-3": "hermes",
    "gemma-4-31B": "gemma4",
    "gemma-4-E": "gemma4",
    "gpt-oss-20b": "openai",
    "granite-3.3": "granite",
    "phi-4": "hermes",
}
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TEXT = {"type": "string", "description": "Some text"}
SCHEMA = {
    "type": "object",
    "properties": {"port": TEXT, "days": {"type": "integer"}, "tags": {"type": "array"}, "more": {"type": "object"}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "get-tide.v2", "description": "Tides", "parameters": SCHEMA}}]
ARGUMENTS = {
    "port": "St Mary's \"quay\", é\n  f('a', 'b') < \\n",
    "days": 2,
    "tags": ["a", 1.5, True],
    "more": {"deep": [{"on": False}], "none": None},
}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*arguments, content=None, first=0, **fields):
    texts = [value if isinstance(value, str) else json.dumps(value) for value in arguments]
    calls = [
        {"id": f"call_{first + i}", "type": "function", "function": {"name": "get-tide.v2", "arguments": text}}
        for i, text in enumerate(texts)
    ]
    return turn("assistant", content, tool_calls=calls, **fields)


def result(content, index=0):
    return turn("tool", content, tool_call_id=f"call_{index}")


def at(port):
    return {"port": port}


class Published:
    """A published template, with a tokenizer whose ids are the prompt's characters."""

    def __init__(self, folder):
        self.name, self.format = folder.name, ReplyFormat.detect(folder)
        if not self.format.template_takes_tools:
            self.format = replace(self.format, style=TOOL_CALL_PARSERS["hermes"])
        self._tokenizer = SimpleNamespace(
            chat_templates={"default": self.format.template},
            has_chat_template=True,
            transformers_tokenizer=None,
            special_tokens=SPECIAL_TOKENS,
            encode=lambda text, **_: text.encode(),
        )

    def prompt(self, messages, tools=TOOLS):
        before = copy.deepcopy([messages, tools])
        text = encode_conversation(self._tokenizer, messages, chat_template_kwargs={"tools": tools})[0].decode()
        assert [messages, tools] == before
        return text

    def unadapted(self, messages, tools=None):
        template, variables = self._tokenizer.chat_templates["default"], SPECIAL_TOKENS | {"tools": tools}
        return render_chat(template, messages, variables, add_generation_prompt=True, continue_final_message=False)


@pytest.fixture(scope="module", params=PARSERS)
def model(request, shared):
    return Published(shared / "fixtures" / "published" / request.param)


def in_order(prompt, *words):
    position = 0
    for word in words:
        assert word in prompt[position:], (word, prompt)
        position = prompt.index(word, position) + len(word)
    return True


def test_every_published_template_is_listed(shared):
    folders = (shared / "fixtures" / "published").iterdir()
    assert {folder.name for folder in folders if folder.is_dir() and ReplyFormat.detect(folder).template} == set(
        PARSERS
    )


def test_the_parser_is_detected(model):
    assert model.format.tool_parser_name == PARSERS[model.name]


def test_a_plain_conversation_is_left_to_the_template(model):
    messages = [
        turn("system", "S"),
        turn("user", "Q"),
        turn("assistant", "A", reasoning_content="R"),
        turn("user", "Q"),
    ]
    if model.name == "Ministral-3-Reasoning":  # Its template has a place for earlier reasoning, though not that field.
        assert "[THINK]R[/THINK]A" in model.prompt(messages, None)
        del messages[2]["reasoning_content"]
    assert model.prompt(messages, None) == model.unadapted(messages)


def test_a_call_in_the_prompt_parses_to_the_same_call(model):
    prompt = model.prompt([turn("user", "~Q"), calling(ARGUMENTS, content="~Looking."), result("~R")])
    text = prompt[prompt.index("~Q") : prompt.index("~R")]
    if model.name == "gpt-oss-20b":
        text = text[text.index("<|start|>") :]
    elif model.name != "LFM2":
        text = text[text.index("~Looking.") :]
    _, _, calls = parse_every_way(model.format, text, "", TOOLS, splits=False)
    assert [(name, json.loads(arguments)) for name, arguments in calls] == [("get-tide.v2", ARGUMENTS)]


CONVERSATIONS = {
    "two rounds": [
        turn("user", "~1"),
        calling(at("~2")),
        result("~3"),
        calling(at("~4"), first=1),
        result("~5", 1),
        turn("assistant", "~6"),
        turn("user", "~7"),
    ],
    "a user after a result": [turn("user", "~1"), calling(at("~2")), result("~3"), turn("user", "~4")],
    "a user after a call": [turn("user", "~1"), calling(at("~2")), turn("user", "~3")],
    "a call that was cut": [turn("user", "~1"), calling('{"days": 1, "port": "~2 and'), result("~3")],
    "a malformed call": [turn("user", "~1"), calling("{port: ~2}"), result("~3")],
    "a result of null": [turn("user", "~1"), calling(at("~2")), result(None), turn("user", "~3")],
    "a result with no call": [turn("user", "~1"), turn("assistant", "~2"), result("~3"), turn("assistant", "~4")],
    "a result with no id": [turn("user", "~1"), calling(at("~2")), turn("tool", "~3")],
    "text, then a call": [turn("user", "~1"), turn("assistant", "~2"), calling(at("~3")), result("~4")],
    "an empty reply": [turn("user", "~1"), turn("assistant", None), turn("user", "~2")],
    "reasoning alone": [turn("user", "~1"), turn("assistant", None, reasoning="Hm"), turn("user", "~2")],
    "an empty reply at the end": [turn("user", "~1"), turn("assistant", None)],
    "a call first": [calling(at("~1")), result("~2"), turn("user", "~3")],
    "a result first": [result("~1"), turn("assistant", "~2")],
    "two users": [turn("user", "~1"), turn("user", "~2")],
    "two answers": [turn("user", "~1"), turn("assistant", "~2"), turn("assistant", "~3"), turn("user", "~4")],
    "a greeting": [turn("assistant", "~1"), turn("user", "~2")],
    "only a system message": [turn("system", "~1")],
    "no user": [turn("system", "~1"), calling(at("~2")), result("~3")],
    "two system messages": [turn("system", "~1"), turn("developer", "~2"), turn("system", "~3"), turn("user", "~4")],
    "a system message in a round": [turn("system", "~1"), turn("user", "~2"), calling(at("~3")), result("~4")],
    "late system messages": [
        turn("user", "~1"),
        turn("system", "~2"),
        turn("assistant", "~3"),
        turn("developer", "~4"),
        turn("user", "~5"),
        calling(at("~6")),
        result("~7"),
        turn("system", "~8"),
    ],
}


def test_all_that_was_said_is_in_the_prompt_in_order(model):
    for name, messages in CONVERSATIONS.items():
        words = [f"~{number}" for number in range(1, json.dumps(messages).count("~") + 1)]
        for tools in (TOOLS, None):
            prompt = model.prompt(messages, tools)
            assert in_order(prompt, *words), name
            assert not tools or "Tides" in prompt, name


def test_parallel_calls_keep_their_results(model):
    prompt = model.prompt([turn("user", "Q"), calling(at("~a"), at("~b")), result("~B", 1), result("~A", 0)])
    assert in_order(prompt, "~a", "~b", "~B") and in_order(prompt, "~a", "~A")


def test_the_reasoning_before_a_call_is_kept(model):
    parts = [{"type": "thinking", "thinking": "~Hm"}, {"type": "text", "text": "~So"}]
    as_field, as_part = (
        model.prompt([turn("user", "Q"), reply, result("R")])
        for reply in (calling(at("~Bude"), content="~So", reasoning="~Hm"), calling(at("~Bude"), content=parts))
    )
    assert as_field == as_part and "~So" in as_part
    if model.format.thinking and not model.name.startswith("R1"):  # R1's template removes all earlier reasoning.
        assert in_order(as_part, "~Hm", "~Bude")


def test_a_growing_conversation_keeps_its_start(model):
    """Only the prompt's last few characters, which open the assistant's turn, may change."""
    messages = [turn("system", "S"), turn("user", "Q")]
    additions = [
        [calling(at("a"), content="So.", reasoning="Hm. " * 20), result("R" * 80)],
        [calling(at("b"), at("c"), first=1), result("R", 1), result("R" * 80, 2), turn("system", "Hurry. " * 20)],
        [calling('{"port": "cu', first=3), result(None, 3), turn("developer", "Be brief.")],
        [calling(at("d"), first=4), result("R", 4)],
    ]
    for addition in additions:
        earlier = model.prompt(messages)
        messages += addition
        assert model.prompt(messages).startswith(earlier[: -len("<|channel>thought\n<channel|>")])


def test_any_tool_is_listed_once_and_whole(model):
    properties = {"description": TEXT | {"description": "~Why"}, "level": {"enum": [1, 2], "default": 1}}
    parameters = {"type": "object", "properties": properties, "required": None}
    tools = [{"type": "function", "function": {"name": "~tool", "parameters": parameters}}]
    prompt = model.prompt([turn("user", "Go on"), turn("assistant", "A"), turn("user", "Go on")], tools)
    assert (prompt.count("~tool"), prompt.count("~Why")) == (1, 1)


def test_half_a_surrogate_pair_is_replaced(model):
    prompt = model.prompt([turn("user", "a\ud83e"), calling(r'{"port": "b\ud83e"}'), result("c\udd14")])
    assert in_order(prompt, "a\ufffd", "b\ufffd", "c\ufffd")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SmolLM3", "assistant\n<think>\nHm\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>"),
        ("granite-3.3", "<|tool_call|>[{call}]<|end_of_text|>"),
        ("Phi-4-mini", "<|assistant|><|tool_call|>[{call}]<|/tool_call|><|end|><|tool_response|>R<|end|>"),
        ("LFM2", 'assistant\n<|tool_call_start|>[get-tide.v2(port="Bude")]<|tool_call_end|><|im_end|>'),
    ],
)
def test_a_supplied_call_is_in_the_format_of_the_model(shared, name, expected):
    model = Published(shared / "fixtures" / "published" / name)
    prompt = model.prompt([turn("user", "Q"), calling(at("Bude"), reasoning="Hm"), result("R")])
    assert expected.format(call='{"name": "get-tide.v2", "arguments": {"port": "Bude"}}') in prompt


def test_the_work_is_linear_in_tools_and_turns(model):
    def work(size):
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"name": f"f{i}"}} for i in range(size)]
        exchange = [turn("user", "Q"), calling(at("a"), at("b"), content="So"), result("A"), result("B", 1)]
        return num_calls(model.prompt, [*exchange, turn("assistant", "A"), turn("system", "S")] * size, tools)

    work(2)  # The template is probed once.
    assert work(12) < 4.2 * work(3)
