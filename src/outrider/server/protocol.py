"""The request bodies as pydantic models, followed by the functions that read and validate one.

A null stands for a field's default. The sampling fields are derived from `SamplingParams`, which checks what the
models here cannot.
"""

import asyncio
import json
import logging
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from starlette.requests import ClientDisconnect, Request

from outrider.config import MAX_LOGPROBS, SamplingParams
from outrider.config.checks import Option, options_of
from outrider.server.api_errors import ApiError
from outrider.server.options import DEFAULTED_FIELDS

MAX_CHOICES = 128

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]  # Without it, a long bad list would make gigabytes of errors.
Object = dict[str, Any]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Phrase = Annotated[str, Field(min_length=1, max_length=1024)]

# Fields of OpenAI's and vLLM's that cannot be honoured, each with the values that are accepted since they ask for
# nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "ec_transfer_params": ({},),
    "function_call": ("none",),
    "functions": ([],),
    "guided_decoding_backend": ("auto", "guidance"),
    "hidden_state_layers": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "priority": (0,),
    "prompt_embeds": (),
    "repetition_detection": (),
    "spaces_between_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}
# Fields that cannot change an answer, and so are ignored without a warning.
HARMLESS = ("user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention")


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class Message(Body):
    role: str = Field(examples=["user"])
    content: str | Items[Object | str] | None = None
    tool_calls: Items[Object] | None = None


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Body):
    schema_: Object = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None


class TextPart(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"]
    content: str | Items[TextPart]


class KvTransferParams(Body):
    hidden_states_path: str | None = Field(default=None, max_length=4096)
    include_output_tokens: bool | None = None


class ModelRequest(Body):
    model: str | None = None


# The fields that go from a request to `SamplingParams` as they are. The others have another form on the wire, which
# server/preparation.py translates, or are not offered.
SAMPLING_FIELDS = {
    name: option
    for name, option in options_of(SamplingParams).items()
    if name not in ("logprobs", "prediction", "structured_outputs", "hidden_state_layers")
}


def _wire_field(name: str, option: Option) -> Any:
    """The pydantic type and field of a sampling option. Left out, one of `DEFAULTED_FIELDS` is the server's to set."""
    default = None if name in DEFAULTED_FIELDS else option.default
    kind: Any = option.scalar or Any
    limit = 2**31 if kind is int and option.ge is not None and option.le is None else None
    return kind | None if default is None else kind, Field(default, ge=option.ge, gt=option.gt, le=option.le, lt=limit)


if TYPE_CHECKING:

    class SamplingFields(ModelRequest):  # Those that the server's own code reads.
        skip_special_tokens: bool
        prompt_logprobs: int | None
        trace: bool
else:
    _FIELDS = {name: _wire_field(name, option) for name, option in SAMPLING_FIELDS.items()}
    SamplingFields = create_model("SamplingFields", __base__=ModelRequest, **_FIELDS)


class GenerationRequest(SamplingFields):
    # Sampling fields whose type or limits differ on the wire.
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Count | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: Items[TokenId] | None = None
    bad_words: Annotated[Items[Phrase], Field(max_length=1024)] | None = None
    stop: Phrase | Annotated[Items[Phrase], Field(max_length=64)] | None = None
    stop_token_ids: Items[TokenId] | None = None
    cache_salt: Phrase | None = None
    # The API's own fields.
    best_of: int | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: Object | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    request_id: str | None = Field(None, pattern=r"^[!-~]{1,128}$")
    prediction: Prediction | None = None
    kv_transfer_params: KvTransferParams | None = None


class CompletionRequest(GenerationRequest):
    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]] = Field(examples=["Once upon a time"])
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = True


class TemplateFields(Body):
    tools: Items[Object] | None = None
    documents: Items[Object] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Object | None = None
    reasoning_effort: str | None = None


class ChatRequest(GenerationRequest, TemplateFields):
    messages: Items[Message] = Field(min_length=1, examples=[[{"role": "user", "content": "Why is the sky blue?"}]])
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False


class TokenizeRequest(ModelRequest, TemplateFields):
    prompt: str | None = None
    messages: Items[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[TokenId]


MAX_DEPTH = 64
MAX_VALUES = 2**19  # JSON values other than integers. Validating them holds the GIL, which stalls the engine.
BODY_SECONDS = 60  # A request counts against --max-pending while its body arrives, so that time is limited.

_log = logging.getLogger("outrider")
_MOST_NAMED, _MOST_LOGGED = 16, 64
_UNION_MEMBER = re.compile(r"^(str|int|float|bool|constrained-\w+|[A-Z]\w*)$|\[")

B = TypeVar("B", bound=Body)


async def read_body(request: Request, limit: int) -> bytearray:
    # Requiring JSON makes browsers send a CORS preflight, which they skip for forms and plain text.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the body must be JSON; send the header Content-Type: application/json", status=415)
    too_large = f"the body is larger than {limit:,} bytes; send less, or raise --max-body-bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(too_large, status=413)
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise ApiError(too_large, status=413)
    except TimeoutError:
        raise ApiError(f"the body took more than {BODY_SECONDS} seconds to arrive", status=408) from None
    except ClientDisconnect:
        raise ApiError("the body was cut off") from None
    return data


def parse_body(data: bytearray, kind: type[B]) -> B:
    try:
        fields = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep(None) from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object")
    room = MAX_VALUES
    for name, value in fields.items():
        room = _check_value([name, value], name[:64], 0, room)
        if value is not None and name in UNSUPPORTED and value not in UNSUPPORTED[name]:
            remedy = "use tools and tool_choice" if name.startswith("function") else "leave it out"
            raise ApiError(f"{name} is not supported; {remedy}", name)
    try:
        # A null max_tokens asks for no limit, which is not its default.
        return kind.model_validate({k: v for k, v in fields.items() if v is not None or k == "max_tokens"})
    except ValidationError as error:
        raise _invalid(error) from None


class IgnoredFields:
    """Names a request's fields that had no effect in a response header, and warns of each name once in the log."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def headers(self, body: Body, also: list[str] | None = None) -> dict[str, str]:
        unknown = [name for name in body.model_extra or () if name not in UNSUPPORTED and name not in HARMLESS]
        unknown += also or ()
        names = [re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII) or "?" for name in unknown[:_MOST_NAMED]]
        for name in names:
            if name not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(name)
                _log.warning("a request's field %r was ignored", name)
        return {"X-Outrider-Ignored-Fields": ", ".join(names)} if names else {}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _too_deep(name: str | None) -> ApiError:
    return ApiError(f"{name or 'the body'} is nested more than {MAX_DEPTH} levels deep; flatten it", name)


def _check_value(value: Any, name: str, depth: int, room: int) -> int:
    """Check a JSON value's depth, size and Unicode. `room` is how many more values are allowed; returns the rest."""
    if room == 0:
        raise ApiError(f"{name} takes the body past {MAX_VALUES:,} JSON values; send fewer", name)
    room -= 1
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise ApiError(f"{name} holds a lone surrogate, which is not valid Unicode; remove it", name)
    elif isinstance(value, list | dict):
        if depth >= MAX_DEPTH:
            raise _too_deep(name)
        for item in value if isinstance(value, list) else (*value, *value.values()):
            if not isinstance(item, int):
                room = _check_value(item, name, depth + 1, room)
    return room


def _invalid(error: ValidationError) -> ApiError:
    """Pydantic's first error, for the API. A union fails once for each member, and the deepest is the one meant."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    first = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(first, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    parts = [f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"] if not _UNION_MEMBER.search(str(p))]
    name = "".join(parts).removeprefix(".")[:200]
    return ApiError(f"{name}: {problem['msg']}", name)
