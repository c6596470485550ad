"""The request bodies of the chat, completion and token routes, as pydantic models. server/bodies.py reads them.

A null stands for a field's default. The sampling fields are derived from `SamplingParams`, which checks what the
models here cannot.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model

from outrider.config import MAX_LOGPROBS, SamplingParams
from outrider.config.checks import Option, options_of
from outrider.config.generation_config import DEFAULTED_FIELDS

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

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = UNSUPPORTED
    harmless: ClassVar[tuple[str, ...]] = HARMLESS
    renamed: ClassVar[Mapping[str, str]] = {}  # What this body calls the fields of a chat request, for errors.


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

    @property
    def takes_any_model(self) -> bool:
        """Whether the served model answers, whatever `model` names."""
        return False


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
        thinking_token_budget: int | None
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
    store: bool = False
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
