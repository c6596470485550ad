"""Turns a validated request body into checked generations, and decides how their text will be parsed.

Tokenizing and compiling grammars may be slow, so all of this runs off the event loop.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from outrider.config import SamplingParams, checks
from outrider.errors import InputError
from outrider.files import read_optional_json
from outrider.llm.input_processor import check_text_length
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.output_processor import Generation
from outrider.server.api_errors import ApiError, to_json
from outrider.server.options import DEFAULTED_FIELDS, ServerOptions
from outrider.server.protocol import (
    SAMPLING_FIELDS,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Object,
    ResponseFormat,
    TemplateFields,
)
from outrider.text.conversation import text_of
from outrider.text.grammar.sources import UNSPACED, GrammarError
from outrider.text.image_processor import ImageInputs
from outrider.text.replies import TOOL_CALL_PARSERS, ReplyFormat, ReplyParser, check_tools


@dataclass
class PreparedRequest:
    """The generations to run for one request, and what the response needs besides their answers."""

    generations: list[Generation]
    echoes: list[str]  # the text to put before each generation's answers
    prediction: list[int] | None  # its token ids, for the counts in `usage`
    new_parser: Callable[[], ReplyParser] | None = None
    ignored: list[str] = field(default_factory=list)  # fields that had no effect


def prompts_of(body: CompletionRequest) -> list[Any]:
    prompt = body.prompt
    return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else list(prompt)


def may_compile_grammar(body: GenerationRequest) -> bool:
    """Whether preparing this request may have to compile a grammar, which can take seconds."""
    return constraint_of(body) is not None or (
        isinstance(body, ChatRequest) and body.tool_choice not in ("auto", "none")
    )


class RequestPreparer:
    def __init__(self, llm: LLMEngine, options: ServerOptions) -> None:
        self._llm, self._options, self._tokenizer = llm, options, llm.tokenizer
        self._defaults = default_sampling(llm.checkpoint.folder, options)
        if options.extraction is not None:
            self._defaults["hidden_state_layers"] = options.extraction.layers
        self._format = self._detect_format(options.chat_template)

    def completion(self, body: CompletionRequest) -> PreparedRequest:
        fields = {"max_tokens": 16} | sampling_fields(body, self._defaults) | {"logprobs": body.logprobs}
        if body.max_tokens == 0:
            fields |= {"max_tokens": 1, "speculate": False, "prediction": None}  # Only score the prompt.
        if body.echo and body.prompt_logprobs is None:
            fields["prompt_logprobs"] = body.logprobs
        source, fields["structured_outputs"] = constraint_of(body) or (None, None)
        prepared = PreparedRequest([], [], self._prediction(fields), ignored=_ignored_subfields(body))
        for prompt in prompts_of(body):
            is_text = isinstance(prompt, str)
            whole = (self.encode(prompt, body.add_special_tokens) if prompt else []) if is_text else prompt
            tokens = self._truncated(whole, body, fields["max_tokens"])
            prepared.generations.append(self._generation(tokens, fields, source))
            if body.echo and not (is_text and tokens == whole):
                prompt = self._tokenizer.decode(tokens, skip_special_tokens=False)
            prepared.echoes.append(prompt if body.echo else "")
        return prepared

    def chat(self, body: ChatRequest, messages: list[Object]) -> PreparedRequest:
        check_tools(body.tools, body.tool_choice)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs; set logprobs to true", "top_logprobs")
        fields = sampling_fields(body, self._defaults) | {"max_tokens": self._chat_max_tokens(body)}
        fields["logprobs"] = body.top_logprobs if body.logprobs else None
        tokens, images, reply_format = self.chat_prompt(body, messages)
        prompt = self._tokenizer.decode(tokens[-self._llm.max_model_len :], skip_special_tokens=False)
        source, fields["structured_outputs"], new_parser = _constraint_and_parser(body, reply_format, prompt)
        if new_parser is not None and reply_format.needs_special_tokens:
            fields["skip_special_tokens"] = False
        generation = self._generation(tokens, fields, source)
        generation.images = images
        last = messages[-1]
        echo = text_of(last) if body.echo and last["role"] == "assistant" else ""
        return PreparedRequest(
            [generation], [echo], self._prediction(fields), new_parser, _ignored_chat_fields(body, reply_format, source)
        )

    def chat_prompt(
        self, body: ChatRequest, messages: list[Object]
    ) -> tuple[list[int], ImageInputs | None, ReplyFormat]:
        whole, images, reply_format = self.encode_chat(body, messages, body.add_special_tokens)
        tokens = self._truncated(whole, body, self._chat_max_tokens(body))
        if images is not None and tokens != whole:
            raise ApiError("truncate_prompt_tokens cannot cut a prompt with images", "truncate_prompt_tokens")
        return tokens, images, reply_format

    def encode(self, text: str, add_special_tokens: bool, field: str | None = None) -> list[int]:
        check_text_length(len(text), self._llm.max_model_len, field)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def encode_chat(
        self, body: TemplateFields, messages: list[Object], add_special_tokens: bool
    ) -> tuple[list[int], ImageInputs | None, ReplyFormat]:
        check_tools(body.tools, None)
        reply_format = self._format_for(body.chat_template)
        length = sum(len(text_of(message)) for message in messages) + len(to_json([body.tools, body.documents]))
        check_text_length(length, self._llm.max_model_len, "messages")
        if body.tools and not reply_format.template_takes_tools and self._options.tool_call_parser != "none":
            # The prompt will ask for calls in the Hermes style.
            reply_format = replace(reply_format, style=TOOL_CALL_PARSERS["hermes"], response_template=None)
        opens_turn = body.add_generation_prompt
        tokens, images = self._llm.input_processor.encode_chat(
            messages,
            add_generation_prompt=not body.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=body.continue_final_message,
            chat_template=body.chat_template or self._options.chat_template,
            chat_template_kwargs=_template_variables(body, reply_format),
            adapt_to=reply_format.template,
        )
        if add_special_tokens and images is not None:
            raise ApiError("add_special_tokens cannot be used with images; leave it out", "add_special_tokens")
        return self._with_special_tokens(tokens) if add_special_tokens else tokens, images, reply_format

    def _chat_max_tokens(self, body: ChatRequest) -> int | None:
        given = body.max_tokens if "max_tokens" in body.model_fields_set else self._defaults.get("max_tokens")
        return body.max_completion_tokens or given

    def _detect_format(self, template: str | None) -> ReplyFormat:
        return ReplyFormat.detect(
            self._llm.checkpoint.tokenizer_folder,
            tool_call_parser=self._options.tool_call_parser,
            reasoning_parser=self._options.reasoning_parser,
            chat_template=template,
        )

    def _format_for(self, template: str | None) -> ReplyFormat:
        if template is None:
            return self._format
        if not self._options.trust_request_chat_template:
            message = "chat_template is refused unless the server runs with --trust-request-chat-template"
            raise ApiError(message, "chat_template")
        return self._detect_format(template)

    def _with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Add what the tokenizer puts around a text, such as a BOS. Encoding one letter shows what that is."""
        bare, framed = (self._tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        return framed[:start] + tokens + framed[start + len(bare) :]

    def _truncated(self, tokens: list[int], body: GenerationRequest, max_tokens: int | None) -> list[int]:
        if (size := body.truncate_prompt_tokens) is None:
            return tokens
        size = self._llm.max_model_len - (max_tokens or 1) if size == -1 else size
        if size < 1:
            message = "truncate_prompt_tokens leaves no prompt; raise it, or lower max_tokens"
            raise ApiError(message, "truncate_prompt_tokens")
        return tokens[-size:] if body.truncation_side == "left" else tokens[:size]

    def _prediction(self, fields: dict[str, Any]) -> list[int] | None:
        if fields.get("prediction") is None:
            return None
        tokens, limit = self.encode(fields["prediction"], False, "prediction"), self._llm.max_model_len
        if len(tokens) > limit:
            raise ApiError(f"prediction has {len(tokens)} tokens, and max_model_len is {limit}; cut it", "prediction")
        return tokens

    def _generation(self, tokens: list[int], fields: dict[str, Any], source: str | None) -> Generation:
        """Check a prompt and its options. `source` is the request's field that `structured_outputs` was made from."""
        try:
            return self._llm.prepare({"prompt_token_ids": tokens}, SamplingParams(**fields))
        except InputError as error:
            if source in (None, "structured_outputs") or checks.top_level(error.field) != "structured_outputs":
                raise
            reason = str(error)
            was_written_here = source in ("tools", "response_format") and error.field == "structured_outputs.grammar"
            if was_written_here and isinstance(error, GrammarError):  # The client sent a schema, and knows no Lark.
                reason = f"{error.reason}; correct or simplify the schema"
            raise ApiError(f"{source} cannot be enforced: {reason}", source) from None


def _template_variables(body: TemplateFields, reply_format: ReplyFormat) -> Object:
    if body.documents and not reply_format.template_reads("documents"):
        raise ApiError("documents are not read by this chat template; put their text in a message", "documents")
    variables: Object = {}
    if body.reasoning_effort is not None:
        variables = {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    variables |= body.chat_template_kwargs or {}
    check_tools(variables.get("tools"), None)
    return variables | {name: value for name in ("tools", "documents") if (value := getattr(body, name))}


def _constraint_and_parser(
    body: ChatRequest, reply_format: ReplyFormat, prompt: str
) -> tuple[str | None, Object | None, Callable[[], ReplyParser] | None]:
    """The field that constrains a chat, its `structured_outputs`, and a factory of reply parsers. Each may be None."""
    source, constraint = constraint_of(body) or (None, None)
    schema = json_schema_of(constraint) if constraint else None
    tools, parallel = None if body.tool_choice == "none" else body.tools, body.parallel_tool_calls
    if tools and (source or body.tool_choice != "auto"):
        if body.tool_choice != "auto":  # the answer is a call, so it has no content to constrain
            grammar = reply_format.tool_grammar(tools, body.tool_choice, parallel=parallel, prompt_tail=prompt)
            if source and source != "response_format":
                raise ApiError(f"{source} and tool_choice each constrain the answer; keep one", source)
            source = "tools"
        elif schema is not None:
            grammar = reply_format.call_or_json(tools, schema, parallel=parallel, prompt_tail=prompt)
        else:
            raise ApiError(f'{source} leaves no way to call tools; ask for JSON, or set tool_choice "none"', source)
        return source, {"grammar": grammar}, partial(reply_format.parser, prompt, tools, constrained=True)
    if source:
        if schema is None or (after_reasoning := reply_format.after_reasoning(schema, prompt)) is None:
            return source, constraint, None
        return source, {"grammar": after_reasoning}, partial(reply_format.parser, prompt, None)
    if tools and not reply_format.parses_tools:
        message = 'tool_choice "auto" needs this model\'s format of calls; start the server with --tool-call-parser'
        raise ApiError(message, "tool_choice")
    needs_parser = tools or reply_format.thinking or reply_format.response_template
    return None, None, partial(reply_format.parser, prompt, tools) if needs_parser else None


def _ignored_chat_fields(body: ChatRequest, reply_format: ReplyFormat, source: str | None) -> list[str]:
    """The fields that have no effect on this chat. Common clients always send them, so they are not refused."""
    names = _ignored_subfields(body)
    if source is None and body.tool_choice == "auto" and any(t["function"].get("strict") for t in body.tools or ()):
        names.append("tools.function.strict")
    if body.reasoning_effort and not any(map(reply_format.template_reads, ("reasoning_effort", "enable_thinking"))):
        names.append("reasoning_effort")
    return names


def default_sampling(folder: Path, options: ServerOptions) -> dict[str, Any]:
    """The server's sampling defaults: those of its flags, and otherwise those of generation_config.json."""
    path = folder / "generation_config.json"
    config = read_optional_json(path) if options.generation_config == "auto" else {}
    config = {**config, "max_tokens": config.get("max_new_tokens")}
    defaults = {name: config[name] for name in DEFAULTED_FIELDS if config.get(name) is not None} | options.sampling
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"{path}: {error}; pass --generation-config vllm to ignore that file") from None
    return defaults


def sampling_fields(body: GenerationRequest, defaults: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `SamplingParams` that both kinds of completion share."""
    if body.best_of not in (None, body.n):
        raise ApiError("best_of is not supported unless it equals n; leave it out", "best_of")
    if body.stream_options is not None and not body.stream:
        raise ApiError("stream_options needs stream; set stream to true, or leave it out", "stream_options")
    fields = defaults | {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
    if body.max_tokens is None and "max_tokens" in body.model_fields_set:
        fields["max_tokens"] = None
    if body.prediction is not None:
        content = body.prediction.content
        fields["prediction"] = content if isinstance(content, str) else "".join(part.text for part in content)
    return fields


def constraint_of(body: GenerationRequest) -> tuple[str, Object] | None:
    """The field that constrains the answer, and its meaning as `structured_outputs`."""
    found = {}
    if body.response_format is not None and body.response_format.type != "text":
        found["response_format"] = _as_structured_outputs(body.response_format)
    if body.structured_outputs is not None:
        found["structured_outputs"] = {k: v for k, v in body.structured_outputs.items() if v is not None}
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(body, f"guided_{kind}")) is not None:
            found[f"guided_{kind}"] = {kind: value}
    if len(found) > 1:
        raise ApiError(f"{' and '.join(found)} each constrain the answer; keep one", next(iter(found)))
    return next(iter(found.items()), None)


def json_schema_of(constraint: Object) -> Object | None:
    """A constraint as one JSON schema. None if it is not for JSON, or has an option that a schema cannot express."""
    given = {key: value for key, value in constraint.items() if value is not False}
    spacing = {"x-guidance": UNSPACED} if given.pop("disable_any_whitespace", False) else {}
    if given == {"json_object": True}:
        return {"type": "object"} | spacing
    schema = given.get("json") if len(given) == 1 else None
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        return None
    return schema | spacing if isinstance(schema, dict) else None


def _ignored_subfields(body: GenerationRequest) -> list[str]:
    """The keys within `stream_options` and `response_format` that have no effect."""
    parts = {"stream_options": body.stream_options, "response_format": body.response_format}
    if body.response_format is not None and body.response_format.type == "structural_tag":
        del parts["response_format"]
    names = [f"{name}.{key}" for name, part in parts.items() if part for key in part.model_extra or ()]
    if (form := body.response_format) and form.json_schema and form.type != "json_schema":
        names.append("response_format.json_schema")
    return names


def _as_structured_outputs(response_format: ResponseFormat) -> Object:
    if response_format.type == "json_object":
        return {"json_object": True}
    if response_format.type == "structural_tag":
        return {"structural_tag": json.dumps({"type": "structural_tag", **(response_format.model_extra or {})})}
    if response_format.json_schema is None:
        raise ApiError('response_format.json_schema is missing; give {"name": ..., "schema": ...}', "response_format")
    return {"json": response_format.json_schema.schema_}
