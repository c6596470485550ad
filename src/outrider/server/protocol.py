"""The request bodies. A null stands for a field's default. `SamplingParams` checks the ranges that are not here."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

MAX_CHOICES = 128

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]  # an error for each item of a long list would take gigabytes
Object = dict[str, Any]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
NumLogprobs = Annotated[int, Field(ge=0, le=20)]
Phrase = Annotated[str, Field(min_length=1, max_length=1024)]

# Fields of OpenAI's and vLLM's that cannot be honoured, with the values that ask for nothing.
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
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}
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


class GenerationRequest(ModelRequest):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: Items[TokenId] | None = None
    bad_words: Annotated[Items[Phrase], Field(max_length=1024)] | None = None
    stop: Phrase | Annotated[Items[Phrase], Field(max_length=64)] | None = None
    stop_token_ids: Items[TokenId] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    echo: bool = False
    prompt_logprobs: NumLogprobs | None = None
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
    speculate: bool = True
    cache_salt: Phrase | None = None
    trace: bool = False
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
