"""The Responses and Messages APIs, through the official clients, on a model whose replies are scripted."""

import json
import runpy

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.environment import ROOT
from support.serving import PATIENCE, read, serving, user
from support.tiny import make_model

from outrider.server.apis.response_store import ResponseStore, StoredResponse

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
# It keeps reasoning, and shows its switch and the effort.
TEMPLATE = (
    "{% if enable_thinking is false %}[plain]{% endif %}{{ reasoning_effort }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
CHAT_TOOL = {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": SCHEMA}}
FUNCTION = {"type": "function"} | CHAT_TOOL["function"]
TOOL = {"name": "weather", "description": "Today's.", "input_schema": SCHEMA}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


TURNS = [
    "<think>First the order.</think>" + call("find_parcel", order_id="4821"),
    call("track_parcel", parcel_id="ZX-77"),
    "It is in Tromso.",
]
MIXED = "<think>Hm é.</think>Let me see.\n" + call("weather", unit="C") + "\n" + call("weather", unit="F")


class Forecast(pydantic.BaseModel):
    unit: str


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)
    (model / "turns.json").write_text(json.dumps(TURNS))
    flags = ["--chat-template", TEMPLATE, "--no-think", "--max-body-bytes", "100000", "--max-pending", "2"]
    with serving(model, tmp_path_factory.mktemp("server"), *flags, "--drafter", "none", key="sesame") as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log and "failed" not in server.log


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="sesame", max_retries=0, timeout=PATIENCE) as client:
        yield client


def saying(text):
    return {"cache_salt": f"say:{text}"}


def events_of(reply):
    blocks = [block.split("\n") for block in reply.text.split("\n\n") if block.startswith("event: ")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [f"event: {event['type']}" for event in events] == [name for name, _ in blocks]
    return [event for event in events if event["type"] != "ping"]


def kinds_of(events):
    """The events' types, with a run of one type as one."""
    kinds = [event["type"].removeprefix("response.") for event in events]
    return [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before]


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def respond(server, text, **fields):
    """A response, which must fit the SDK's types and be the same streamed or not. Its events come too."""
    body = {"input": "hi", **saying(text), **fields}
    whole, events = server.call(RESPONSES, body).json, events_of(server.call(RESPONSES, body | {"stream": True}))
    Response.model_validate(whole)
    for event in events:
        STREAM_EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert without_ids(events[-1]["response"]["output"]) == without_ids(whole["output"])
    for item in events[-1]["response"]["output"]:
        streamed = "".join(event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"])
        assert streamed == (
            item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        )
    return whole, events


STREAM_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def message(claude, text, **fields):
    """A message, which the SDK's stream helper must accumulate to the same blocks."""
    options = {"model": "m", "max_tokens": 500, "messages": user("hi"), "extra_body": saying(text), **fields}
    whole = claude.messages.create(**options).to_dict()
    anthropic.types.Message.model_validate(whole)
    with claude.messages.stream(**options) as stream:
        final = stream.get_final_message()
    assert without_ids(block.model_dump(exclude_none=True) for block in final.content) == without_ids(whole["content"])
    assert (final.stop_reason, final.usage.output_tokens) == (whole["stop_reason"], whole["usage"]["output_tokens"])
    return whole


def assert_same_prompt(server, path, body, **chat):
    """The chat request leaves its prompt in the cache, where the other must find all of it."""
    salt = {"cache_salt": f"say:{hash(json.dumps(body))}"}
    chat["messages"] = [*chat["messages"], *user("This message fills the last page of the cache.")]
    key = "input" if path == RESPONSES else "messages"
    body = body | {key: [*body[key], chat["messages"][-1]]}
    expected = server.call("/v1/chat/completions", chat | salt | {"max_tokens": 1}).json["usage"]["prompt_tokens"]
    reply = server.call(path, body | salt | {"max_output_tokens" if path == RESPONSES else "max_tokens": 1})
    assert reply.status == 200, reply.text
    usage = reply.json["usage"]
    cached = usage["input_tokens_details"]["cached_tokens"] if path == RESPONSES else usage["cache_read_input_tokens"]
    assert (usage["input_tokens"] + cached * (path == MESSAGES), cached) == (expected, (expected - 1) // 16 * 16)
    return reply.headers.get("X-Outrider-Ignored-Fields", "").split(", ")


def chat_call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", ["chat", "responses", "anthropic"])
def test_a_client_finishes_two_rounds_and_reads_nothing_twice(server, client, stream):
    script = runpy.run_path(str(ROOT / "scripts" / "check_agents.py"))
    row = script["attempt"](client, script["Task"](server.url, "sesame", "m", stream, chained=True))
    assert row["passed"] and len(row["turns"]) == 3 and row["cached"] > 0.95, row


def test_a_response_has_reasoning_text_and_calls_in_order(server):
    whole, events = respond(server, MIXED, tools=[FUNCTION])
    reasoning, text, *calls = whole["output"]
    assert (reasoning["content"][0]["text"], text["content"][0]["text"]) == ("Hm é.", "Let me see.")
    assert [json.loads(one["arguments"]) for one in calls] == [{"unit": "C"}, {"unit": "F"}]
    assert whole["usage"]["output_tokens_details"] == {"reasoning_tokens": len("Hm é.".encode())}

    def item(name, has_part):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    items = item("reasoning_text", True) + item("output_text", True) + item("function_call_arguments", False) * 2
    assert kinds_of(events) == ["created", "in_progress", *items, "completed"]
    assert len(respond(server, MIXED, tools=[FUNCTION], parallel_tool_calls=False)[0]["output"]) == 3


def test_a_message_has_thinking_text_and_calls_in_order(server, claude):
    whole = message(claude, MIXED, tools=[TOOL], thinking={"type": "adaptive"})
    thinking, text, *calls = whole["content"]
    assert (thinking["thinking"], text["text"], whole["stop_reason"]) == ("Hm é.", "Let me see.", "tool_use")
    assert [one["input"] for one in calls] == [{"unit": "C"}, {"unit": "F"}]
    body = {"messages": user("hi"), "max_tokens": 500, "stream": True, **saying(MIXED)}
    lazy, eager = (
        events_of(server.call(MESSAGES, body | {"tools": [TOOL | {"eager_input_streaming": flag}]}))
        for flag in (False, True)
    )
    blocks = ["content_block_start", "content_block_delta", "content_block_stop"] * 4
    assert kinds_of(lazy) == kinds_of(eager) == ["message_start", *blocks, "message_delta", "message_stop"]
    assert len(eager) > len(lazy)


def test_an_answer_says_why_it_ended(server, claude):
    whole, events = respond(server, "ABCDEF", max_output_tokens=3)
    assert (whole["status"], whole["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (whole["output"][0]["status"], events[-1]["type"]) == ("incomplete", "response.incomplete")
    assert message(claude, "ABCDEF", max_tokens=3)["stop_reason"] == "max_tokens"
    stopped = message(claude, "ABCDEF", stop_sequences=["DE"])
    assert (stopped["content"][0]["text"], stopped["stop_reason"], stopped["stop_sequence"]) == (
        "ABC",
        "stop_sequence",
        "DE",
    )
    assert message(claude, "")["content"] == [{"type": "text", "text": ""}]
    full = message(claude, "ABCDEFGHIJ" * 3, messages=user("x" * 2010), max_tokens=64000)
    assert full["stop_reason"] == "model_context_window_exceeded"


def test_a_call_that_was_cut_off_can_be_sent_back(server, claude):
    text = call("weather", unit="Celsius")
    [item] = respond(server, text, tools=[FUNCTION], max_output_tokens=len(text) - 20)[0]["output"]
    output = {"type": "function_call_output", "call_id": item["call_id"], "output": None}
    assert item["status"] == "incomplete"
    assert respond(server, "OK", tools=[FUNCTION], input=[*user("hi"), item, output])[0]["status"] == "completed"
    [block] = message(claude, text, tools=[TOOL], max_tokens=len(text) - 20)["content"]
    assert block["input"] == {"INVALID_JSON": item["arguments"]}


def test_structured_output_and_forced_calls(server, claude):
    options = {"model": "m", "extra_body": saying('{"unit": "C"}')}
    assert server.client.responses.parse(input="hi", text_format=Forecast, **options).output_parsed == Forecast(
        unit="C"
    )
    parsed = claude.messages.parse(messages=user("hi"), max_tokens=50, output_format=Forecast, **options)
    assert parsed.parsed_output == Forecast(unit="C")
    bad = {"type": "json_schema", "schema": {"type": "x"}}
    assert server.call(RESPONSES, {"input": "hi", "text": {"format": bad}}).json["error"]["param"] == "text.format"
    assert server.call(MESSAGES, {"messages": user("hi"), "max_tokens": 9, "output_format": bad}).status == 400
    forced = '{"name": "weather", "arguments": {"unit": "F"}}'  # Without the grammar, this would be text.
    choice = {"type": "function", "name": "weather"}
    assert respond(server, forced, tools=[FUNCTION], tool_choice=choice)[0]["output"][0]["name"] == "weather"
    choice = {"type": "any", "disable_parallel_tool_use": True}
    assert message(claude, forced, tools=[TOOL], tool_choice=choice)["content"][0]["input"] == {"unit": "F"}


def test_a_last_assistant_message_is_continued(claude):
    form = {"format": {"type": "json_schema", "schema": SCHEMA}}
    messages = [*user("hi"), {"role": "assistant", "content": '{"unit": "'}]
    assert message(claude, 'C"}', messages=messages, output_config=form)["content"][0]["text"] == 'C"}'
    with pytest.raises(anthropic.BadRequestError, match="does not fit"):
        message(claude, "", messages=[*user("hi"), {"role": "assistant", "content": "Well"}], output_config=form)


def test_logprobs_follow_the_text(server):
    whole, events = respond(server, "AB", include=["message.output_text.logprobs"], top_logprobs=2)
    entries = whole["output"][0]["content"][0]["logprobs"]
    assert [entry["token"] for entry in entries[:2]] == ["A", "B"] and len(entries[0]["top_logprobs"]) == 2
    assert [e["logprobs"] for e in events if e["type"] == "response.output_text.delta"] == [entries[:1], entries[1:2]]


def test_what_codex_sends(server):
    patch = {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    tools = [
        patch,
        {"type": "namespace", "name": "mcp__sky__", "description": "", "tools": [FUNCTION]},
        {"type": "web_search"},
    ]
    fields = {"tools": tools, "store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    fields |= {"instructions": "Be brief.", "reasoning": {"effort": "low", "summary": "auto"}, "client_metadata": {}}
    text = "<think>Hm.</think>" + call("apply_patch", input='+ "a"\n') + call("mcp__sky__weather", unit="C")
    thought, edit, lookup = respond(server, text, **fields)[0]["output"]
    assert (edit["type"], edit["name"], edit["input"]) == ("custom_tool_call", "apply_patch", '+ "a"\n')
    assert (lookup["type"], lookup["namespace"], lookup["name"]) == ("function_call", "mcp__sky__", "weather")

    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "No network."}]},
        *user("hi"),
        thought | {"content": None},  # Only its encrypted content holds the text.
        {"type": "web_search_call", "status": "completed"},
        edit,
        lookup,
        {"type": "custom_tool_call_output", "call_id": edit["call_id"], "output": "Done"},
        {"type": "function_call_output", "call_id": lookup["call_id"], "output": [{"type": "input_text", "text": "9"}]},
    ]
    calls = [chat_call("a", "apply_patch", input='+ "a"\n'), chat_call("b", "mcp__sky__weather", unit="C")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "No network."},
        *user("hi"),
    ]
    messages += [{"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls}]
    messages += [{"role": "tool", "content": "Done"}, {"role": "tool", "content": "9"}]
    flat = {"type": "function", "function": CHAT_TOOL["function"] | {"name": "mcp__sky__weather"}}
    body = fields | {"input": items, "tools": tools[1:]}
    ignored = assert_same_prompt(server, RESPONSES, body, messages=messages, tools=[flat], reasoning_effort="low")
    assert ignored == ["tools.web_search", "input.web_search_call", "reasoning.summary"]


def test_what_claude_code_sends(server, claude):
    fields = {"tools": [TOOL], "thinking": {"type": "adaptive", "display": "omitted"}}
    blocks = message(claude, "<think>Hm.</think>" + call("weather", unit="C"), **fields)["content"]
    assert blocks[0]["thinking"] == ""  # Only its signature holds the text.
    result = {"type": "tool_result", "tool_use_id": blocks[1]["id"], "content": "No data", "is_error": True}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
    body = fields | {
        "model": "claude-haiku-4-5",
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.0; cch=5f3a1;"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            *user("hi"),
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result]},
            {"role": "system", "content": "A reminder."},
            {"role": "user", "content": [document]},
        ],
        "tools": [TOOL | {"cache_control": {"type": "ephemeral"}}, {"type": "web_search_20250305", "name": "search"}],
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    messages = [{"role": "system", "content": "x-anthropic-billing-header: cch=00e27;\nBe brief."}, *user("hi")]
    messages += [{"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [chat_call("a", "weather", unit="C")]}]
    messages += [{"role": "tool", "content": "Error:\nNo data"}, body["messages"][3]]
    chat = {"messages": messages, "tools": [CHAT_TOOL], "reasoning_effort": "high"}
    ignored = assert_same_prompt(server, MESSAGES, body | {"messages": body["messages"][:4]}, **chat)
    assert ignored == ["tools.web_search_20250305", "model", "context_management"]
    rendered = server.call("/v1/chat/completions/render", chat | {"messages": messages + user("Notes\nRain.")}).json
    assert server.call(COUNT + "?beta=true", body).json == {"input_tokens": len(rendered["token_ids"])}
    forced = {"tool_choice": {"type": "tool", "name": "search"}, "max_tokens": 1, **saying("a")}
    assert "tool_choice" in server.call(MESSAGES + "?beta=true", body | forced).headers["X-Outrider-Ignored-Fields"]
    assert [model.display_name for model in claude.models.list()] == ["m"]


def test_each_api_switches_thinking_on(server):
    def size(path, **fields):
        body = {"input": "hi"} if path == RESPONSES else {"messages": user("hi"), "max_tokens": 1}
        usage = server.call(path, body | fields | saying(path + str(fields))).json["usage"]
        return usage.get("input_tokens") or usage["prompt_tokens"]

    plain = size("/v1/chat/completions")
    thinking = plain - len("[plain]")
    assert size("/v1/chat/completions", chat_template_kwargs={"enable_thinking": True}) == thinking
    assert (size(RESPONSES), size(RESPONSES, reasoning={"effort": "low"})) == (plain, thinking + len("low"))
    assert size(MESSAGES) == size(MESSAGES, thinking={"type": "disabled"}) == plain
    assert size(MESSAGES, thinking={"type": "enabled", "budget_tokens": 1024.0}) == thinking


def test_a_thinking_budget_ends_the_reasoning(server):
    body = {"messages": user("hi"), "max_tokens": 30, **saying("<think>" + "A" * 40)}
    blocks = server.call(MESSAGES, body | {"thinking": {"type": "enabled", "budget_tokens": 5}}).json["content"]
    assert [block["type"] for block in blocks] == ["thinking", "text"] and blocks[0]["thinking"] == "AAAAA"


def test_stored_responses_are_private_to_their_salt(server):
    api, salt = server.client.responses, saying("Yes.")
    first = api.create(model="m", input="hi", instructions="Not inherited.", extra_body=salt)
    messages = [*user("hi"), {"role": "assistant", "content": "Yes."}, *user("so?")]
    expected = server.call("/tokenize", {"messages": messages}).json["count"]
    reference = {"type": "item_reference", "id": first.output[0].id}
    for fields in {"previous_response_id": first.id, "input": "so?"}, {"input": [messages[0], reference, messages[2]]}:
        assert api.create(model="m", extra_body=salt, **fields).usage.input_tokens == expected
        assert server.call(RESPONSES, fields).status == server.call(RESPONSES, fields | saying("No.")).status == 404
    assert server.call(RESPONSES, {"input": [reference] * 1000, **salt}).status == 413
    assert api.retrieve(first.id, extra_query=salt) == first
    api.delete(first.id, extra_query=salt)
    unstored = api.create(model="m", input="hi", store=False, extra_body=salt)
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError) as caught:
            api.create(model="m", input="so?", previous_response_id=gone.id, extra_body=salt)
        assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")


def test_the_store_drops_what_was_used_longest_ago():
    entry = StoredResponse(b"{}", b"[]" * 500, {})
    store = ResponseStore(2 * entry.num_bytes)
    assert store.put(None, "a", entry) and store.put(None, "b", entry) and store.find(None, "a")
    assert store.put(None, "c", entry) and not store.put(None, "d", entry._replace(response=b" " * 5000))
    assert [name for name in "abcd" if store.find(None, name)] == ["a", "c"] and store.num_bytes == store.max_bytes


def test_errors_have_each_apis_shape(server, tmp_path):
    def errors(status, fields=None, headers=None, suffix=""):
        bodies = {RESPONSES: {"input": "hi"}, MESSAGES: {"messages": user("hi"), "max_tokens": 1}}
        first, second = (server.call(path + suffix, body | (fields or {}), headers) for path, body in bodies.items())
        assert (first.status, second.status, second.json["type"]) == (status, status, "error")
        assert openai.types.ErrorObject.model_validate(first.json["error"]).message
        return first.json["error"]["code"], second.json["error"]["type"]

    assert errors(401, headers={"Authorization": "", "x-api-key": "other"}) == (
        "invalid_api_key",
        "authentication_error",
    )
    assert errors(404, {"model": "other"}) == ("model_not_found", "not_found_error")
    assert errors(404, suffix="/a/b") == (None, "not_found_error")
    assert errors(413, {"metadata": {"a": " " * 100_000}}) == (None, "request_too_large")
    assert errors(400, {"temperature": -1}) == (None, "invalid_request_error")
    holder = server.open(
        "/v1/completions", {"prompt": "a", "n": 2, "cache_salt": f"wait:{tmp_path / 'go'}", "max_tokens": 1}
    )
    server.wait_for("outrider:num_pending", 2)
    assert errors(429) == ("rate_limit_exceeded", "rate_limit_error")
    (tmp_path / "go").touch()
    read(holder)


@pytest.mark.parametrize("size", [2040, 90_000])
def test_a_long_prompt_is_refused_in_each_apis_words(server, size):
    error = server.call(RESPONSES, {"input": "x" * size, "stream": True}).json["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "maximum context length is 2048 tokens" in error["message"]
    body = {"messages": user("x" * size), "max_tokens": 1}
    assert server.call(MESSAGES, body).json["error"]["message"].startswith("prompt is too long: ")
    assert server.call(COUNT, body).json["input_tokens"] > size


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "cat", "content": "a"}]}, "input[0].role"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"input": user([{"type": "input_file", "file_id": "f"}])}, "input[0].content[0].type"),
        ({"input": user([{"type": "input_image", "image_url": "data:;base64,AA=="}])}, "input"),
        ({"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 1, "min_tokens": 2}, "min_tokens"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param):
    reply = server.call(RESPONSES, {"input": "hi"} | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, param), reply.text
