"""Replies parse the same however they are split, and the grammars force what the parser reads."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer
from support import replies
from support.tiny import CHAT_TEMPLATE, make_model
from tokenizers import Tokenizer

from outrider.text.replies import TOOL_CALL_PARSERS, CallArguments, ReplyFormat, check_tools


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"$ref": "#/$defs/Value"}},
    "required": ["city"],
    "$defs": {"Value": {"type": "integer"}},
}
TAGS = {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2}
LAMP = {
    "properties": {"colour": {"$ref": "#/$defs/Value"}, "on": {"type": "boolean"}, "tags": TAGS},
    "required": ["colour"],
    "$defs": {"Value": {"enum": ["red", "7"]}},
}
TOOLS = [tool("weather", WEATHER), tool("lamp", LAMP), tool("now")]
HEADER = "<|im_start|>user\nWhat is <think> for?<|im_end|>\n<|im_start|>assistant\n"
OPENED, CLOSED = HEADER + "<think>\n", HEADER + "<think>\n\n</think>\n\n"

LISTING = "{% if tools %}{{ tools | tojson }}{% endif %}"
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {"open": "<use>", "close": "</use>", "repeats": True, "content": "json"},
        "content": {"content": "text"},
    },
}
CONFIGS = {
    "plain": {"chat_template": CHAT_TEMPLATE},
    "qwen": {"chat_template": LISTING + "<tool_call></tool_call><think></think>"},
    "llama": {"chat_template": LISTING + '<|start_header_id|>{"name": ..., "parameters": ...}'},
    "mistral": {"chat_template": [{"name": "tool_use", "template": LISTING + "[TOOL_CALLS]"}]},
    "glm": {"chat_template": LISTING + "<tool_call><arg_key><think>"},
    "granite": {"chat_template": LISTING + "<|tool_call|>"},
    "phi": {"chat_template": "<|tool|><|/tool|>"},
    "lfm": {"chat_template": LISTING + "<|tool_list_start|>"},
    "gemma": {"chat_template": LISTING, "response_schema": {"x-parser": "gemma4-tool-call"}},
    "harmony": {"chat_template": LISTING + "<|channel|>analysis"},
    "declared": {"chat_template": LISTING, "response_template": RESPONSE_TEMPLATE},
}

OSLO_ARGUMENTS = r'{"city": "Oslo \"}\\ </tool_call> é", "days": 2}'
OSLO = f'{{"name": "weather", "arguments": {OSLO_ARGUMENTS}}}'
NOW = '{"name": "now", "arguments": {}}'
BOTH = [("weather", OSLO_ARGUMENTS), ("now", "{}")]


def detect(folder, config, **overrides):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ReplyFormat.detect(folder, **overrides)


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    return {name: detect(tmp_path_factory.mktemp(name), config) for name, config in CONFIGS.items()}


def parse(form, pieces, prompt=HEADER, tools=TOOLS, **options):
    return replies.parse(form, pieces, prompt, tools, **options)


def parse_every_way(form, text, prompt=HEADER, tools=TOOLS, **options):
    return replies.parse_every_way(form, text, prompt, tools, **options)


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(name, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return tagged(f"<function={name}>\n{body}</function>")


def glm(name, gap, **values):
    body = "".join(f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in values.items())
    return f"<tool_call>{name}{gap}{body}</tool_call>"


def python(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def gemma(call):
    return f"<|tool_call>call:{call}<tool_call|>".replace("`", '<|"|>')


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
TO_WEATHER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
BUDE = [("weather", '{"city": "Bude", "days": 2}')]
UNCLOSED = xml("weather", city="Bude", days=2).replace("</parameter>\n", "")
QUOTING = "a </function>\n</tool_call> <parameter=city> b"

REPLIES = [
    ("qwen", "<think>Hm, <tool_call>.\n" + xml("now"), ("Hm, <tool_call>.", "", [("now", "{}")])),
    ("qwen", f"<think>{tagged(NOW)} or</think>No.", (f"{tagged(NOW)} or", "No.", [])),
    ("qwen", f"<think>{tagged(NOW)} or", (f"{tagged(NOW)} or", "", [])),
    ("qwen", f"{UNCLOSED}\n{UNCLOSED}", ("", "", BUDE * 2)),
    ("qwen", xml("weather", city=QUOTING), ("", "", [("weather", json.dumps({"city": QUOTING}))])),
    ("qwen", xml("lamp", tags="['a', \"b\", (None,)]"), ("", "", [("lamp", '{"tags": ["a", "b", [null]]}')])),
    ("qwen", "So.\n" + xml("weather", city="Bude", days=2).removeprefix("<tool_call>"), ("", "So.", BUDE)),
    ("qwen", "<function=now></function>", ("", "", [("now", "{}")])),
    ("glm", "\n<think>Hm.</think>\nSo.\n" + glm("weather", "\n", city="Bude", days=2), ("Hm.", "So.", BUDE)),
    ("glm", glm("a-b", "") + glm("lamp", "", colour=7), ("", "", [("a-b", "{}"), ("lamp", '{"colour": "7"}')])),
    ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>Bu", ("", "", [("weather", '{"city": "Bu')])),
    ("granite", f"<|tool_call|>[{OSLO}, {NOW}]", ("", "", BOTH)),
    ("granite", f"<tool_call>[{OSLO}, {NOW}]", ("", "", BOTH)),
    ("granite", f"[{OSLO}, {NOW}]", ("", "", BOTH)),
    ("phi", f"<|tool_call|>[{OSLO}, {NOW}]<|/tool_call|>", ("", "", BOTH)),
    ("phi", f"So. functools[{OSLO}, {NOW}]", ("", "So.", BOTH)),
    ("mistral", f"[TOOL_CALLS]a-b[CALL_ID]a1B2c3D4e[ARGS]{OSLO_ARGUMENTS}", ("", "", [("a-b", OSLO_ARGUMENTS)])),
    ("lfm", python('weather(city="Bude", days=2), a-b()') + "Wait.", ("", "Wait.", [*BUDE, ("a-b", "{}")])),
    ("lfm", "[weather(city='Bude', days=2,)]", ("", "", BUDE)),
    ("lfm", python(f"{OSLO}, {NOW}"), ("", "", BOTH)),
    (
        "lfm",
        python(r"""f(a='it's\n\x41\d', b={'k': [True, None, -1.5]}, c="")"""),
        ("", "", [("f", r"""{"a": "it's\nA\\d", "b": {"k": [true, null, -1.5]}, "c": ""}""")]),
    ),
    ("lfm", "<|tool_call_start|>[weather(city='Bu", ("", "", [("weather", '{"city": "Bu')])),
    (
        "gemma",
        "<|channel>thought\nHm.\n<channel|>" + gemma("weather{city:`Bude`,days:2}") + "<|tool_response>",
        ("Hm.", "", BUDE),
    ),
    (
        "gemma",
        "So." + gemma('a-b{x:{`y`:[`"},\\`,true]}}') + gemma("now{}"),
        ("", "So.", [("a-b", r'{"x": {"y": ["\"},\\", true]}}'), ("now", "{}")]),
    ),
    ("harmony", f"{ANALYSIS}{FINAL}Hi<|return|>", ("Hm.", "Hi", [])),
    ("harmony", ANALYSIS + TO_WEATHER + BUDE[0][1], ("Hm.", "", BUDE)),
    ("harmony", " to=functions.a-b<|channel|>commentary json<|message|>{}<|call|>", ("", "", [("a-b", "{}")])),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant{TO_WEATHER}" + '{"ci',
        ("Hm.", "So.", [("weather", '{"ci')]),
    ),
    ("harmony", ANALYSIS + "<|channel|>fin", ("Hm.", "", [])),
    ("qwen", f"<think>\nA < b.\n\nSo.\n</think>\n\n{tagged(OSLO)}\n{tagged(NOW)}", ("A < b.\n\nSo.", "", BOTH)),
    ("qwen", f"One moment.\n{tagged(f'[{OSLO}, {NOW}]')}\n", ("", "One moment.", BOTH)),
    ("qwen", f"A {tagged(NOW)} b", ("", "A  b", [("now", "{}")])),
    ("qwen", tagged('{"arguments": {"a": [1]}, "name": "other"}'), ("", "", [("other", '{"a": [1]}')])),
    ("qwen", tagged(r'{"name": "now", "arguments": "{\"a\": 1}"}'), ("", "", [("now", '{"a": 1}')])),
    ("qwen", tagged('{"name": "now"}'), ("", "", [("now", "{}")])),
    ("qwen", tagged('{"name": "now", "arguments": {}'), ("", "", [("now", "{}")])),
    ("qwen", f"<tool_call>{NOW}</tool_c", ("", "", [("now", "{}")])),
    ("qwen", '<tool_call>{"name": "now", "arguments": {"a": "b', ("", "", [("now", '{"a": "b')])),
    ("qwen", "<think>Never ends", ("Never ends", "", [])),
    ("qwen", xml("weather", city=' 1\n"x"\n', days=3), ("", "", [("weather", r'{"city": " 1\n\"x\"\n", "days": 3}')])),
    (
        "qwen",
        xml("lamp", colour=7, on=True, more="[1]", nan="NaN") + "\n" + xml("now"),
        ("", "", [("lamp", '{"colour": "7", "on": true, "more": [1], "nan": "NaN"}'), ("now", "{}")]),
    ),
    ("qwen", "<tool_call><function=weather><parameter=city>Os", ("", "", [("weather", '{"city": "Os')])),
    ("llama", f"{OSLO}; {NOW}".replace("arguments", "parameters"), ("", "", BOTH)),
    ("granite", f"<|tool_call|>[{OSLO}, {NOW}]".replace('"name"', '"function"'), ("", "", BOTH)),
    ("llama", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', ("", "", [("now", "{}")])),
    ("mistral", f"[TOOL_CALLS] [{OSLO}, {NOW}]", ("", "", BOTH)),
    ("mistral", f"Yes.[TOOL_CALLS]weather[ARGS]{OSLO_ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}", ("", "Yes.", BOTH)),
    ("declared", f"<think>\nHm.\n</think>\n\nYes.\n<use>{OSLO}</use>\n<use>{NOW}</use>", ("Hm.", "Yes.", BOTH)),
    ("declared", f"A<<use>{{x</use><use>{NOW}</use>", ("", "A<<use>{x</use>", [("now", "{}")])),
]


@pytest.mark.parametrize(("name", "text", "expected"), REPLIES)
def test_a_reply_parses_the_same_at_every_split(formats, name, text, expected):
    assert parse_every_way(formats[name], text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain", f" <think>a</think>{tagged(NOW)} "),
        ("qwen", "  a <b> <think> <tool_ca \n"),
        ("qwen", "<thin"),
        ("qwen", "See " + tagged("no JSON") + " there"),
        ("qwen", tagged('{"name": 3, "arguments": {}}')),
        ("qwen", tagged('{"name": "now", "arguments": [1]}')),
        ("qwen", '<tool_call>{"name": "wea'),
        ("qwen", "<tool_call>\n<function=wea"),
        ("llama", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("llama", '{"name": "weather", "kind": "noun"}'),
        ("llama", "[1] is a note"),
        ("llama", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS]now[AR"),
        ("qwen", "Write <function=other> there"),
        ("glm", "See " + tagged("no call") + " there"),
        ("granite", '[{"name": "Ada"}]'),
        ("phi", "import functools\nfunctools[0]"),
        ("lfm", "[1] and [print(a=1)]"),
        ("lfm", python("weather('Bude')")),
        ("gemma", "<|tool_call>call:wea"),
        ("harmony", " An answer with no header"),
        ("declared", 'So <use>{"name": "wea'),
        ("declared", "<use>[3]</use> and on"),
    ],
)
def test_what_is_no_call_stays_content(formats, name, text):
    assert parse_every_way(formats[name], text) == ("", text, [])


@pytest.mark.parametrize("name", ["qwen", "declared"])
def test_without_tools_calls_stay_content(formats, name):
    text = f"{tagged(NOW)}<use>{NOW}</use>"
    assert parse_every_way(formats[name], "<think>a</think>" + text, HEADER, None) == ("a", text, [])


@pytest.mark.parametrize("name", ["qwen", "declared"])
def test_the_prompt_can_open_or_close_the_reasoning(formats, name):
    for prompt in (OPENED, OPENED + "Well,"):
        assert parse_every_way(formats[name], "a\n</think>\n\nb", prompt) == ("a", "b", [])
    for prompt in (HEADER, CLOSED):
        assert parse_every_way(formats[name], "b", prompt) == ("", "b", [])


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("plain", "declared")])
def test_damaged_replies_parse_the_same_at_any_split(formats, name):
    rng = random.Random(0)
    texts = [text for kind, text, _ in REPLIES if kind == name]
    for _ in range(120):
        first, second = rng.choices(texts, k=2)
        text = first[: rng.randrange(len(first))] + second[rng.randrange(len(second)) :]
        reasoning, content, calls = parse(formats[name], [text])
        assert parse(formats[name], text) == (reasoning, content, calls)
        assert calls or "<think>" in text or "<|channel" in text or name == "harmony" or content == text


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("qwen", '<tool_call>{"name": "weather", "arguments": {"city": "Os'),
        ("qwen", "<tool_call><function=weather><parameter=city>\nOs"),
        ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>Os"),
        ("lfm", "<|tool_call_start|>[weather(city='Os"),
        ("gemma", '<|tool_call>call:weather{city:<|"|>Os'),
        ("harmony", TO_WEATHER + '{"city": "Os'),
    ],
)
def test_arguments_stream_before_the_call_ends(formats, name, start):
    parser = formats[name].parser(HEADER, TOOLS)
    assert replies.joined(parser.feed(start)) == ("", "", [("weather", '{"city": "Os')])
    assert parser.feed("lo") == [CallArguments(0, "lo")]


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("qwen", "", " "),
        ("qwen", "", '<tool_call>{"a":"'),
        ("qwen", '<tool_call>{"a":', "["),
        ("qwen", "<think>", "<tool_call>"),
        ("qwen", "", "<function=now><parameter=a></function>"),
        ("lfm", "<|tool_call_start|>[now(a=", "["),
    ],
)
def test_the_work_is_linear(formats, name, start, unit):
    def work(size):
        text = start + unit * (size // len(unit))
        return sum(replies.num_calls(parse, formats[name], pieces) for pieces in (text, [text]))

    assert work(1600) < 5 * work(400)


def test_detection(formats, tmp_path):
    assert [name for name, form in formats.items() if not form.parses_tools] == ["plain"]
    assert [name for name, form in formats.items() if not form.template_takes_tools] == ["plain"]
    assert not detect(tmp_path, {"chat_template": "No tools. {{ 'no tools' }}"}).template_takes_tools
    (tmp_path / "chat_template.jinja").write_text(CONFIGS["qwen"]["chat_template"])
    assert detect(tmp_path, CONFIGS["plain"]) == formats["qwen"]
    assert ReplyFormat.detect(tmp_path, chat_template=CHAT_TEMPLATE) == formats["plain"]


def test_overrides(tmp_path):
    text = f"<think>a</think>{tagged(NOW)}"
    for name in ("plain", "declared"):
        form = detect(tmp_path, CONFIGS[name], tool_call_parser="hermes", reasoning_parser="deepseek_r1")
        assert parse(form, [text]) == ("a", "", [("now", "{}")])
    form = detect(tmp_path, CONFIGS["qwen"], tool_call_parser="none", reasoning_parser="none")
    assert parse(form, [text]) == ("", text, [])
    with pytest.raises(ValueError, match=r"^tool_call_parser 'x' .*hermes.*llama3_json"):
        ReplyFormat.detect(tmp_path, tool_call_parser="x")
    with pytest.raises(ValueError, match=r"^reasoning_parser 'x' .*qwen3"):
        ReplyFormat.detect(tmp_path, reasoning_parser="x")
    with pytest.raises(ValueError, match=r"response_template .* is invalid"):
        detect(tmp_path, {"response_template": {"fields": 3}})


@pytest.mark.slow
def test_importing_leaves_transformers_alone():
    code = "import sys, outrider.text.replies; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


class Model:
    """A reasoning model whose markers are ordinary text, added tokens or special tokens."""

    def __init__(self, folder, markers):
        self.markers = markers
        self.tokenizer = Tokenizer.from_file(str(make_model(folder) / "tokenizer.json"))
        add = {"text": len, "added": self.tokenizer.add_tokens, "special": self.tokenizer.add_special_tokens}[markers]
        add(["<think>", "</think>", "<tool_call>", "</tool_call>", *TOOL_CALL_PARSERS["openai"].value])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        self.vocabulary = LLTokenizer(self.tokenizer.to_str(), eos_token=2)
        self.format = detect(folder, CONFIGS["qwen"])

    def matcher(self, grammar):
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, grammar, *pieces):
        matcher = self.matcher(grammar)
        tokens = [token for piece in pieces for token in self.tokenizer.encode(piece).ids]
        return all(matcher.compute_logit_bias()[t] and matcher.consume_token(t) for t in [*tokens, 2])


@pytest.fixture(scope="module", params=["text", "added", "special"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp(request.param), request.param)


def test_special_tokens_are_kept_only_if_markers_need_them(model):
    assert model.format.needs_special_tokens == (model.markers == "special")


def test_a_required_call_may_follow_reasoning(model):
    calls = f"[{OSLO.replace('</tool_call>', '')}, {NOW}]"
    for prompt, reasoning in [(HEADER, ""), (HEADER, "<think>a<b</think>\n\n"), (OPENED, "a</think>"), (CLOSED, "")]:
        grammar = model.format.tool_grammar(TOOLS, "required", parallel=True, prompt_tail=prompt)
        assert model.allows(grammar, reasoning + calls)
        for wrong in ("", "Hello", "[]", " " * 9 + calls, '[{"name": "now", "arguments": {"a": 1}}]'):
            assert not model.allows(grammar, reasoning + wrong)
        _, content, found = parse_every_way(model.format, reasoning + calls, prompt, constrained=True)
        assert (content, [name for name, _ in found]) == ("", ["weather", "now"])


def test_a_named_tool_is_called_once_with_its_own_definitions(model):
    grammar = model.format.tool_grammar(TOOLS, tool("lamp"), parallel=True, prompt_tail=HEADER)
    call = '{"name": "lamp", "arguments": {"colour": "red"}}'
    assert model.allows(grammar, call)
    for wrong in (NOW, call + call, call.replace('"red"', "7"), call.replace(': "red', ':  "red')):
        assert not model.allows(grammar, wrong)


def test_the_schema_binds_from_the_token_after_the_reasoning(model, formats):
    grammar = model.format.after_reasoning(WEATHER, OPENED)
    answer = '{"city": "Oslo", "days": 2}'
    assert model.allows(grammar, "Any {text}\n</think>\n\n" + answer)
    assert model.allows(grammar, "</think>" + answer)
    assert not model.allows(grammar, answer)
    assert not model.allows(grammar, "a</think>So" + answer)
    assert not model.allows(grammar, "a</th", "ink>So</think>" + answer)
    assert model.format.after_reasoning(WEATHER, CLOSED) is None
    assert formats["plain"].after_reasoning(WEATHER, HEADER) is None


def test_harmony_is_forced_in_its_own_messages(model, tmp_path):
    form = replace(detect(tmp_path, CONFIGS["harmony"]), token_ids=model.format.token_ids)
    prompt, call, answer = "<|start|>assistant", TO_WEATHER + BUDE[0][1], FINAL + BUDE[0][1]
    grammars = [
        (form.tool_grammar(TOOLS, "required", parallel=True, prompt_tail=prompt), [call]),
        (form.call_or_json(TOOLS, WEATHER, parallel=True, prompt_tail=prompt), [call, answer]),
        (form.after_reasoning(WEATHER, prompt), [answer]),
    ]
    for (grammar, allowed), start, text in product(grammars, ("", ANALYSIS), (call, answer, BUDE[0][1])):
        assert model.allows(grammar, start + text) == (text in allowed)
    assert parse(form, ANALYSIS + call, prompt, constrained=True) == ("Hm.", "", BUDE)
    assert parse(form, ANALYSIS + answer, prompt, None) == ("Hm.", BUDE[0][1], [])


def test_harmony_goes_on_from_a_prefill(formats):
    prompt = f"<|start|>assistant{ANALYSIS}{FINAL}Well,"
    assert parse(formats["harmony"], " to=be", prompt) == ("", " to=be", [])
    assert formats["harmony"].after_reasoning(WEATHER, prompt) is None


def test_a_declared_pattern_takes_a_hyphen_in_a_name(tmp_path):
    transform = {"name": "{name}", "arguments": "{content}"}
    calls = {"open_pattern": r"<use (?P<name>\w+)>", "close": "</use>", "content": "json", "transform": transform}
    template = RESPONSE_TEMPLATE | {"fields": RESPONSE_TEMPLATE["fields"] | {"tool_calls": calls}}
    form = detect(tmp_path, {"response_template": template})
    assert parse(form, ['<use a-b>{"c": 1}</use>']) == ("", "", [("a-b", '{"c": 1}')])


def test_required_may_be_null(model):
    tools = [tool("f", {"properties": {"a": {"type": "object", "required": None}}, "required": None})]
    grammar = model.format.tool_grammar(tools, "required", parallel=False, prompt_tail=CLOSED)
    assert model.allows(grammar, '{"name": "f", "arguments": {"a": {}}}')


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "harmony"])
@pytest.mark.parametrize("parallel", [False, True])
def test_any_walk_of_the_grammar_is_a_valid_call(model, formats, name, parallel):
    rng = random.Random(1)
    closed = CLOSED + "<channel|>" * (name == "gemma")
    grammar = formats[name].tool_grammar(TOOLS[1:], "required", parallel=parallel, prompt_tail=closed)
    for _ in range(2):
        matcher, tokens = model.matcher(grammar), []
        while not matcher.is_stopped():
            tokens.append(rng.choice([token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]))
            assert matcher.consume_token(tokens[-1])
        _, content, calls = parse(formats[name], model.tokenizer.decode(tokens), closed, constrained=True)
        assert not content and calls and (parallel or len(calls) == 1)
        for called, text in calls:
            arguments = json.loads(text)
            assert arguments == {} if called == "now" else arguments["colour"] in ("red", "7")


@pytest.mark.parametrize(
    ("tools", "choice", "start"),
    [
        ({}, None, "tools is not a list"),
        ([{"type": "search"}], None, "tools[0] is not"),
        ([tool("a b")], None, "tools[0].function.name"),
        ([tool("a"), tool("a")], None, "tools[1].function.name repeats"),
        ([tool("a", {"type": "array"})], None, "tools[0].function.parameters does"),
        ([tool("a", {"properties": []})], None, "tools[0].function.parameters.properties"),
        ([tool("a", {"required": "b"})], None, "tools[0].function.parameters.required"),
        (TOOLS, "any", "tool_choice is not"),
        (None, "required", "tool_choice demands"),
        (TOOLS, tool("other"), "tool_choice names 'other'"),
    ],
)
def test_bad_tools_are_refused_with_a_remedy(tools, choice, start):
    with pytest.raises(ValueError, match="; ") as caught:
        check_tools(tools, choice)
    assert str(caught.value).startswith(start)


def test_good_tools_pass():
    for choice in (None, "none", "auto", "required", tool("now")):
        check_tools(TOOLS, choice)
    check_tools(None, "auto")
