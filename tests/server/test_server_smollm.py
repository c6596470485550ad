"""The server as installed, on a trained model."""

import pydantic
import pytest
from support.serving import serving, user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [pytest.mark.slow, pytest.mark.network]


class Capital(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    flags = ["--quantization", "int8", "--temperature", "0", "--max-tokens", "32"]
    with serving(MODEL, tmp_path_factory.mktemp("server"), *flags, scripted=False) as server:
        yield server.client


def test_a_prediction_changes_nothing(client):
    request = {"model": "m", "messages": user("Why is the sky blue?"), "logprobs": True, "top_logprobs": 5}
    plain = client.chat.completions.create(**request, extra_body={"speculate": False})
    prediction = {"type": "content", "content": plain.choices[0].message.content}
    predicted = client.chat.completions.create(**request, prediction=prediction)
    assert predicted.choices == plain.choices and "blue" in prediction["content"]
    assert predicted.usage.completion_tokens_details.accepted_prediction_tokens >= 30


def test_the_clients_helpers_parse_a_schema_and_a_call(client):
    messages = user("What is the capital of France?")
    parsed = client.chat.completions.parse(model="m", messages=messages, response_format=Capital)
    assert "Paris" in parsed.choices[0].message.parsed.city
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": Capital.model_json_schema()}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(model="m", messages=messages, **options) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.name == "look_up" and Capital.model_validate_json(call.function.arguments).city
