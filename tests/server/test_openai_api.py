"""The API, through the official client, on a tiny model that always drafts."""

import json
import math
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import schemathesis
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from support.environment import ROOT
from support.serving import serving, user
from support.tiny import CHAT_TEMPLATE, make_model
from transformers import AutoModelForCausalLM

from outrider.server.responses import common_length
from outrider.text.replies.tools import MAX_TOOLS

CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
EFFORT = int(os.environ.get("OUTRIDER_FUZZ", "0"))
STORY = "the cat and the dog and the cat and the dog and the"
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit", "days"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "tides")]
CALL = '<tool_call>\n{"name": "%s", "arguments": {"unit": "C", "days": 2}}\n</tool_call>'
THINKING = {"chat_template": CHAT_TEMPLATE + "<think>\n"}
CLOSED = {"chat_template": CHAT_TEMPLATE + "<think></think>"}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "max_new_tokens": 200}))
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = ["--num-speculative-tokens", "4", "--trust-request-chat-template", "--reasoning-parser", "qwen3"]
    with serving(model, tmp_path_factory.mktemp("server"), *flags, "--enable-auto-tool-choice") as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log and "failed" not in server.log


def joined(chunks):
    """Each choice of a chat's stream, as the client's users put it together."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        whole = choices.setdefault(choice.index, {"content": "", "reasoning": "", "calls": [], "logprobs": []})
        assert "finish" not in whole
        whole["content"] += choice.delta.content or ""
        whole["reasoning"] += getattr(choice.delta, "reasoning_content", "")
        whole["logprobs"] += choice.logprobs.content if choice.logprobs else []
        for call in choice.delta.tool_calls or ():
            if call.id:
                whole["calls"].append([call.function.name, ""])
            whole["calls"][call.index][1] += call.function.arguments
        if choice.finish_reason:
            whole["finish"] = choice.finish_reason
    return [choices[index] for index in sorted(choices)]


def chat(server, messages=None, extra=None, **options):
    """The choices, which must be the same streamed or not, with speculation or without."""
    options = {"model": "m", "messages": messages or user(STORY), "seed": 1, **options}
    create, extra = server.client.chat.completions.create, extra or {}
    choices = [
        {
            "content": choice.message.content or "",
            "reasoning": getattr(choice.message, "reasoning", ""),
            "calls": [[call.function.name, call.function.arguments] for call in choice.message.tool_calls or ()],
            "logprobs": choice.logprobs.content if choice.logprobs else [],
            "finish": choice.finish_reason,
        }
        for choice in create(**options, extra_body=extra).choices
    ]
    assert joined(create(**options, stream=True, extra_body=extra)) == choices
    assert (
        joined(create(**options, stream=True, extra_body=extra | {"speculate": False, "prediction": None})) == choices
    )
    return choices


def saying(text, predicted=None):
    return {"cache_salt": f"say:{text}", "prediction": {"type": "content", "content": predicted or text}}


def complete(server, extra=None, **options):
    options = {"model": "m", "prompt": STORY, "temperature": 0, **options}
    result, plain = (
        server.client.completions.create(**options, extra_body=(extra or {}) | {"speculate": speculate})
        for speculate in (True, False)
    )
    assert result.choices == plain.choices
    return result


def test_models_and_tokens(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("m", 1024)]
    assert server.client.models.retrieve("m").id == "m"
    with pytest.raises(openai.NotFoundError, match="other"):
        server.client.completions.create(model="other", prompt="a")
    counted = server.call("/tokenize", {"prompt": "ő the", "return_token_strs": True}).json
    assert counted["token_strs"] == ["bytes:\\xc5", "bytes:\\x91", " the"] and counted["count"] == 3
    assert server.call("/detokenize", {"tokens": counted["tokens"]}).json == {"prompt": "ő the"}
    reply = server.call(CHAT, {"messages": user("hi"), "max_tokens": 1, "return_token_ids": True}).json
    assert server.call("/tokenize", {"messages": user("hi")}).json["tokens"] == reply["prompt_token_ids"]


def test_choices_differ_and_usage_counts_them_all(server):
    assert len({choice["content"] for choice in chat(server, n=3, max_tokens=12)}) == 3
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}, "stream": True, "n": 2}
    events = server.call(CHAT, {"messages": user("hi"), "max_tokens": 9, "ignore_eos": True, **options}).events
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts) and counts[-1] == 18 and events[-1]["choices"] == []
    assert ["metrics" in event for event in events] == [False] * (len(events) - 1) + [True]


def test_defaults_come_from_the_model(server):
    assert server.call(TEXT, {"prompt": "a", "ignore_eos": True}).json["usage"]["completion_tokens"] == 200


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_logprobs_are_the_models_own(server, model, temperature):
    options = {"logprobs": True, "top_logprobs": 5, "temperature": temperature, "max_tokens": 24}
    [choice] = chat(server, extra={"return_tokens_as_token_ids": True, "ignore_eos": True}, **options)
    prompt = server.call("/tokenize", {"messages": user(STORY)}).json["tokens"]
    answer = [int(entry.token.removeprefix("token_id:")) for entry in choice["logprobs"]]
    with torch.no_grad():
        rows = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([prompt + answer])).logits[0].log_softmax(-1)
    assert len(answer) == 24
    for row, token, entry in zip(rows[len(prompt) - 1 :], answer, choice["logprobs"], strict=False):
        assert entry.logprob == pytest.approx(row[token].item(), abs=0.05)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(5).values.tolist(), abs=0.05)


def test_scoring_ignores_the_prefix_cache(server):
    prompts = [list(range(10, 50)), list(range(10, 45))]
    first, second = (complete(server, prompt=prompts, echo=True, logprobs=2, max_tokens=0) for _ in range(2))
    assert first.choices == second.choices and first.usage.completion_tokens == 0
    scores = [choice.logprobs.token_logprobs for choice in first.choices]
    assert len(scores[0]) == 40 and scores[0][0] is None and all(map(math.isfinite, scores[0][1:]))
    assert scores[1] == scores[0][:35]
    [choice] = complete(server, {"prompt_logprobs": 0}, prompt=prompts[0], max_tokens=1).choices
    assert [next(iter(entry.values()))["logprob"] for entry in choice.prompt_logprobs[1:]] == scores[0][1:]


def test_offsets_point_into_the_echoed_text(server):
    options = {"prompt": "é and the", "echo": True, "logprobs": 1}
    [choice] = complete(server, {"cache_salt": "say: of it"}, **options).choices
    assert choice.text == "é and the of it"
    assert choice.logprobs.text_offset == [0, 0, 1, 5, 9, 12, 15]
    events = server.call(TEXT, options | saying(" of it") | {"stream": True}).events
    assert [o for e in events for o in e["choices"][0]["logprobs"]["text_offset"]] == choice.logprobs.text_offset


def test_lists_of_prompts_keep_their_order(server):
    together = complete(server, prompt=["the", "and of"], n=2).choices
    alone = [complete(server, prompt=prompt).choices[0].text for prompt in ("the", "and of")]
    assert [(choice.index, choice.text) for choice in together] == [(i, alone[i // 2]) for i in range(4)]


def test_truncation_echo_and_ids(server):
    extra = {"truncate_prompt_tokens": 2, "return_token_ids": True, "request_id": "abc"}
    result = complete(server, extra, prompt=[5, 6, 7, 8], max_tokens=3)
    assert (result.id, result.choices[0].prompt_token_ids, len(result.choices[0].token_ids)) == ("cmpl-abc", [7, 8], 3)
    opened = [*user("hi"), {"role": "assistant", "content": "Once"}]
    extra = saying(" upon") | {"continue_final_message": True, "echo": True}
    assert chat(server, opened, extra)[0]["content"] == "Once upon"


def test_characters_survive_any_split(server):
    text = "ő 鬱x 🦉🦉"
    for end in range(1, len(text) + 1):
        assert chat(server, extra=saying(text, text[:end] + "?"))[0]["content"] == text
    for count in range(1, len(text.encode())):
        [choice] = chat(server, extra=saying(text), max_tokens=count)
        assert choice["content"] == text.encode()[:count].decode(errors="replace")


def test_no_part_of_a_stop_string_is_sent(server):
    assert chat(server, extra=saying("ENDING"), stop="END!")[0]["content"] == "ENDING"
    assert chat(server, extra=saying("so END! more"), stop=["END!"])[0]["content"] == "so "
    assert complete(server, {"cache_salt": "say:END!"}, stop="END!").choices[0].stop_reason == "END!"


def test_structured_output(server):
    assert json.loads(chat(server, response_format=FORMAT)[0]["content"]).keys() == {"unit", "days"}
    assert chat(server, extra={"structured_outputs": {"choice": ["yes", "no"]}})[0]["content"] in ("yes", "no")
    assert chat(server, extra={"guided_regex": "[0-9]{4}"})[0]["content"].isdigit()
    assert chat(server, response_format={"type": "json_object"}, max_tokens=5)[0]["content"].startswith("{")


def test_reasoning_and_calls(server):
    reply = "<think>\nHm.\n</think>\n\n" + CALL % "weather" + "\n" + CALL % "tides"
    [choice] = chat(server, extra=saying(reply), tools=TOOLS)
    assert (choice["reasoning"], choice["content"], choice["finish"]) == ("Hm.", "", "tool_calls")
    assert choice["calls"] == [[name, '{"unit": "C", "days": 2}'] for name in ("weather", "tides")]
    assert len(chat(server, extra=saying(reply), tools=TOOLS, parallel_tool_calls=False)[0]["calls"]) == 1
    assert chat(server, extra=saying(reply), tools=TOOLS, tool_choice="none")[0]["calls"] == []


@pytest.mark.parametrize(
    ("marker", "reply"),
    [
        ("<|python_tag|>", '{"name": "tides", "parameters": {"days": 2}}'),
        ("[TOOL_CALLS]", '[TOOL_CALLS]tides[ARGS]{"days": 2}'),
    ],
)
def test_the_format_of_calls_follows_the_template(server, marker, reply):
    template = {"chat_template": "{{ tools | length }}" + marker + CHAT_TEMPLATE}
    assert chat(server, extra=saying(reply) | template, tools=TOOLS)[0]["calls"] == [["tides", '{"days": 2}']]


def test_a_template_may_open_the_reasoning(server):
    [choice] = chat(server, extra=saying("Hm.</think>Yes") | THINKING)
    assert (choice["reasoning"], choice["content"]) == ("Hm.", "Yes")
    [choice] = chat(server, extra=THINKING, response_format=FORMAT, max_tokens=8)
    assert choice["reasoning"] and not choice["content"]


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "tides"}}])
def test_a_demanded_call_is_enforced(server, tool_choice):
    [choice] = chat(server, extra=CLOSED, tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False)
    [[name, arguments]] = choice["calls"]
    assert (name == "tides" or tool_choice == "required") and json.loads(arguments).keys() == {"unit", "days"}


def test_tools_and_a_schema_allow_either(server):
    choices = chat(
        server, extra=CLOSED, tools=TOOLS, response_format=FORMAT, parallel_tool_calls=False, n=24, temperature=50
    )
    assert {bool(choice["calls"]) for choice in choices} == {True, False}
    assert all(json.loads(c["content"] or c["calls"][0][1]).keys() == {"unit", "days"} for c in choices)


class Forecast(pydantic.BaseModel):
    unit: Literal["C", "F"]
    rain: bool | None


def test_the_clients_helpers_parse_and_make_a_round_trip(server):
    api = server.client.chat.completions
    options = {"model": "m", "seed": 1, "extra_body": {"chat_template": "{{ tools is none }}<think></think>"}}
    assert isinstance(
        api.parse(messages=user("a"), response_format=Forecast, **options).choices[0].message.parsed, Forecast
    )
    tools = [openai.pydantic_function_tool(Forecast)]
    with api.stream(
        messages=user("a"), tools=tools, tool_choice="required", parallel_tool_calls=False, **options
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Forecast)
    messages = [*user("a"), message, {"role": "tool", "tool_call_id": call.id, "content": "dry"}]
    messages += [{"role": "assistant", "content": None, "refusal": "No."}, *user("b")]
    assert chat(server, messages, saying("Dry."))[0]["content"] == "Dry."


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_made(server):
    for stop, finish in (("days", "stop"), ("</tool_call>", "tool_calls")):
        assert chat(server, extra=saying(CALL % "tides"), tools=TOOLS, stop=stop)[0]["finish"] == finish


@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {"response_format": FORMAT}])
def test_as_many_tools_as_the_limit_compile(server, fields):
    tools = [{"type": "function", "function": {"name": f"f{n}"}} for n in range(MAX_TOOLS + 1)]
    body = {"messages": user("a"), "max_tokens": 30, "chat_template": "{{ tools | length }}<think></think>"} | fields
    assert (reply := server.call(CHAT, body | {"tools": tools[1:]})).status == 200, reply.text
    error = server.call(CHAT, body | {"tools": tools}).json["error"]
    assert error["param"] == "tools" and f"{MAX_TOOLS} at most" in error["message"]


def test_a_bad_tool_schema_is_not_blamed_on_a_grammar(server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"$ref": 5}}}]
    error = server.call(CHAT, {"messages": user("a"), "tools": tools, "tool_choice": "required"}).json["error"]
    assert error["param"] == "tools" and "$ref" in error["message"] and "Lark" not in error["message"]


def test_whitespace_stays_disabled_beside_tools(server):
    extra = CLOSED | {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}}
    choices = chat(server, extra=extra, tools=TOOLS, parallel_tool_calls=False, n=24, temperature=50)
    assert (text := "".join(choice["content"] for choice in choices)) and " " not in text


def test_tools_reach_any_template(server):
    call = {"id": "1", "type": "function", "function": {"name": "tides", "arguments": '{"days": 2}'}}
    messages = [*user("hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "high"}]

    def prompt(**fields):
        tokens = server.call("/tokenize", {"messages": messages, "tools": TOOLS, **fields}).json["tokens"]
        return server.call("/detokenize", {"tokens": tokens}).json["prompt"]

    for piece in ('"name": "weather"', '{"name": "tides", "arguments": {"days": 2}}', "<tool_response>\nhigh"):
        assert piece in prompt()
    template = "{{ tools | length }} {{ messages[1].tool_calls[0].function.arguments.days }} {{ documents[0].text }}"
    assert prompt(chat_template=template, documents=[{"text": "doc"}]) == "2 2 doc"


def test_predictions_are_drafted_and_counted(server):
    before = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    body = {"messages": user("hi"), **saying("ABCDEFGHIJKLMNOP", "ABCDEFGH123KLMNOP")}
    reply = server.call(CHAT, body).json
    assert reply["usage"]["completion_tokens_details"] == {
        "accepted_prediction_tokens": 14,
        "rejected_prediction_tokens": 3,
    }
    figures = reply["metrics"]["speculative_decoding"]
    accepted = sum(length * count for length, count in enumerate(figures["acceptance_histogram"]))
    assert accepted == figures["num_accepted_draft_tokens"] > 0
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") == before + accepted
    assert server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total") == before + accepted
    checked = "vllm:spec_decode_num_verified_tokens"
    assert server.metric(f"{checked}_per_pos_total") == server.metric(f"{checked}_total")
    assert server.metric(f"{checked}_per_pos_total", 'position="3"') > 0


def test_alignment_finds_the_longest_common_subsequence():
    rng = random.Random(0)
    for _ in range(200):
        first, second = ([rng.randrange(4) for _ in range(rng.randrange(20))] for _ in range(2))
        row = [0] * (len(second) + 1)
        for token in first:
            above, row = row, [0]
            for place, other in enumerate(second):
                row.append(above[place] + 1 if token == other else max(above[place + 1], row[-1]))
        assert common_length(first, second) == row[-1]


def test_trace_adds_pieces_and_trees(server):
    events = server.call(CHAT, {"messages": user("hi"), "stream": True, "trace": True, **saying("ABCDEFGHIJ")}).events
    pieces = [piece for event in events for piece in event["outrider"]["pieces"]]
    steps = [step for event in events for step in event["outrider"]["steps"]]
    assert "".join(piece["text"] for piece in pieces) == "ABCDEFGHIJ"
    assert len(steps) == events[-1]["metrics"]["num_steps"] == len(events) - 1
    drafted = [piece["text"] for piece in pieces if piece["drafted"]]
    assert drafted and drafted == [s["tokens"][n] for s in steps for n in s["accepted"] if s["token_ids"][n] != 2]


def test_salts_keep_prefixes_apart(server):
    def cached(salt):
        usage = server.call(TEXT, {"prompt": list(range(60, 100)), "max_tokens": 1, "cache_salt": salt}).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "a", "b")] == [0, 32, 0]


def test_company_changes_no_answer(server):
    def answer(number):
        return complete(server, prompt=f"{number} {STORY}", temperature=0.9, seed=number, max_tokens=30).choices

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [-1]}, "prompt[0]"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [5] * 1024}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"messages": user(None)}, "messages[0].content"),
        ({"messages": user(5)}, "messages[0].content"),
        ({"messages": [{"role": "cat", "content": "a"}]}, "messages[0].role"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:;base64,AA"}}])}, "messages"),
        ({"n": 129}, "n"),
        ({"top_k": 2**70}, "top_k"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"priority": 1}, "priority"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"regex": "a"}, "allowed_token_ids": [5], "stream": True}, "structured_outputs"),
        ({"metadata": [""] * 2**19}, "metadata"),
        ({"metadata": json.loads("[" * 70 + "]" * 70)}, "metadata"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param):
    path, body = (TEXT, fields) if "prompt" in fields else (CHAT, {"messages": user("hi")} | fields)
    reply = server.call(path, body)
    assert (reply.status, reply.json["error"]["code"], reply.json["error"]["param"]) == (400, 400, param), reply.text
    assert server.call(TEXT, {"prompt": "a", "max_tokens": 1}).status == 200


@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p", "repetition_penalty", "seed", "max_tokens"])
def test_extreme_numbers_harm_nothing(server, name):
    for value in (5e-324, 1e-45, 1e39, 1.7e308, 2**31 - 1, 10**400):
        assert server.call(TEXT, {"prompt": STORY, "max_tokens": 12, name: value}).status in (200, 400), value


def test_unknown_fields_are_named(server):
    body = {"prompt": "a", "max_tokens": 1, "colour\r\n": 1, "user": "me", "store": False, "priority": 0, "n": None}
    for _ in range(2):
        assert server.call(TEXT, body).headers["X-Outrider-Ignored-Fields"] == "colour??"
    assert server.log.count("colour??") == 1
    nested = {"prompt": "a", "max_tokens": 1, "response_format": {"type": "json_object", "schema": SCHEMA}}
    assert server.call(TEXT, nested).headers["X-Outrider-Ignored-Fields"] == "response_format.schema"


@pytest.mark.slow
def test_no_generated_request_gets_a_5xx(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    sound_bodies = {
        path: {"messages": user("a")} for path in (CHAT, CHAT + "/render", MESSAGES, MESSAGES + "/count_tokens")
    }
    sound_bodies |= {TEXT: {"prompt": "a"}, "/tokenize": {"prompt": "a"}, "/detokenize": {"tokens": [5]}}
    sound_bodies["/v1/responses"] = {"input": "a", "max_output_tokens": 2}
    assert sound_bodies.keys() == {operation.path for operation in operations if operation.method.upper() == "POST"}
    for operation in (operation for operation in operations if operation.method.upper() == "POST"):
        modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @seed(0)
        @settings(
            max_examples=15 * (EFFORT or 1),
            deadline=None,
            database=None,
            suppress_health_check=HealthCheck,
            phases=[Phase.generate],
        )
        @given(modes[0] | modes[1])
        def run(case):
            assert case.call().status_code < 500
            if isinstance(case.body, dict):
                # Few whole bodies get as far as the engine, so each field is also tried in a sound one.
                sound = sound_bodies[case.path]
                for name, value in case.body.items():
                    if not isinstance(value, bytes):
                        assert server.call(case.path, sound | {"max_tokens": 2, name: value}).status < 500

        run()


@pytest.mark.slow
def test_the_load_test_runs(server, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("the cat\nand the dog\n")
    command = [sys.executable, ROOT / "scripts" / "load_test.py", server.url, prompts]
    flags = ["--clients", "1,3", "--rounds", "1", "--max-tokens", "8", "--soak", "60", "--json"]
    flags += ["--max-growth", "inf"]  # the server may still be indexing the phrase prior
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert [row["identical"] for row in report["load"]] == [True, True] and report["soak"]["lost"] == 0


def test_kv_transfer_params_need_the_extraction_method(server):
    body = {"prompt": "a", "max_tokens": 1}
    assert "kv_transfer_params" not in server.call(TEXT, body | {"kv_transfer_params": {}}).json
    refused = server.call(TEXT, body | {"kv_transfer_params": {"include_output_tokens": True}})
    assert (refused.status, refused.json["error"]["param"]) == (400, "kv_transfer_params")
