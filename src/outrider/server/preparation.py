"""Turns a validated request body into checked generations.

Tokenizing and compiling grammars may be slow, so all of this runs off the event loop.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from outrider.config import SamplingParams, checks
from outrider.config.generation_config import model_sampling
from outrider.errors import InputError, PromptTooLongError
from outrider.llm.input_processor import check_prompt, check_text_length
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.output_processor import Generation
from outrider.llm.rules import AnswerStart
from outrider.server.api_errors import ApiError, to_json
from outrider.server.constraints import constrained_part, constraint_and_parser, constraint_of
from outrider.server.costs import MAX_LISTED_CHARACTERS, MIN_TEXT_TOKENS, RequestCost
from outrider.server.options import ServerOptions
from outrider.server.protocol import (
    SAMPLING_FIELDS,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Object,
    TemplateFields,
)
from outrider.text.conversation import text_of
from outrider.text.grammar.sources import GrammarError
from outrider.text.image_processor import ImageInputs
from outrider.text.replies import TOOL_CALL_PARSERS, ReplyFormat, ReplyParser, check_tools


@dataclass
class PreparedRequest:
    """The generations to run for one request, and what the response needs besides their answers."""

    generations: list[Generation]
    echoes: list[str]  # the text to put before each generation's answers
    prediction: list[int] | None  # its token ids, for the counts in `usage`
    num_bytes: int  # the memory that it is sure to hold
    new_parser: Callable[[], ReplyParser] | None = None
    ignored: list[str] = field(default_factory=list)  # fields that had no effect
    hidden_states_path: Path | None = None


def prompts_of(body: CompletionRequest) -> list[Any]:
    prompt = body.prompt
    return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else list(prompt)


class RequestPreparer:
    """The argument `check_wanted` raises if the client has left. It is called between the steps of the work."""

    def __init__(self, llm: LLMEngine, options: ServerOptions) -> None:
        self._llm, self._options, self._tokenizer = llm, options, llm.tokenizer
        self._defaults = default_sampling(llm.checkpoint.folder, options)
        if options.extraction is not None:
            self._defaults["hidden_state_layers"] = options.extraction.layers
        self._format = self._detect_format(options.chat_template)

    def completion(self, body: CompletionRequest, check_wanted: Callable[[], None]) -> PreparedRequest:
        fields = {"max_tokens": 16} | sampling_fields(body, self._defaults) | {"logprobs": body.logprobs}
        if body.max_tokens == 0:
            fields |= {"max_tokens": 1, "speculate": False, "prediction": None}  # Only score the prompt.
        if body.echo and body.prompt_logprobs is None:
            fields["prompt_logprobs"] = body.logprobs
        source, fields["structured_outputs"] = constraint_of(body) or (None, None)
        prompts, prediction = prompts_of(body), self._prediction(fields)
        if len(prompts) > 1 and sum(map(len, prompts)) > MAX_LISTED_CHARACTERS:
            raise ApiError(f"the prompts have over {MAX_LISTED_CHARACTERS:,} characters in all; split them", "prompt")
        cost = RequestCost(body, fields, len(prompts), len(prediction or ()))
        encoded, echoes = [list[int]()] * len(prompts), [""] * len(prompts)
        # The longest come first, so that a refusal does not wait for the rest.
        for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
            check_wanted()
            encoded[index], echoes[index] = self._text_prompt(body, prompts[index], fields["max_tokens"])
            cost.add_prompt(len(encoded[index]), echoes[index])
        fields["max_tokens"] = cost.max_tokens(self._llm.max_model_len, is_given=bool(body.max_tokens))
        generations = self._generations(encoded, fields, source, AnswerStart(), check_wanted)
        return PreparedRequest(generations, echoes, prediction, cost.num_bytes, ignored=_ignored_subfields(body))

    def chat(self, body: ChatRequest, messages: list[Object], check_wanted: Callable[[], None]) -> PreparedRequest:
        check_tools(body.tools, body.tool_choice)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs; set logprobs to true", "top_logprobs")
        fields = sampling_fields(body, self._defaults) | {"max_tokens": self._chat_max_tokens(body)}
        fields["logprobs"] = body.top_logprobs if body.logprobs else None
        prediction = self._prediction(fields)
        cost = RequestCost(body, fields, 1, len(prediction or ()))
        with self._token_limit(must_fit=body.truncate_prompt_tokens is None) as limit:
            tokens, images, reply_format = self._chat_prompt(body, messages, limit)
        last = messages[-1]
        echo = text_of(last) if body.echo and last["role"] == "assistant" else ""
        cost.add_prompt(len(tokens), echo)
        is_given = bool(body.max_completion_tokens or body.max_tokens)
        fields["max_tokens"] = cost.max_tokens(self._llm.max_model_len, is_given=is_given)
        prompt = self._tokenizer.decode(tokens[-self._llm.max_model_len :], skip_special_tokens=False)
        opened = text_of(last) if body.continue_final_message else ""
        prefill = constrained_part(opened, body, reply_format)
        source, fields["structured_outputs"], new_parser = constraint_and_parser(body, reply_format, prompt, prefill)
        if new_parser is not None and reply_format.needs_special_tokens:
            fields["skip_special_tokens"] = False
        may_escape = bool(body.tools) and body.tool_choice != "none" and reply_format.escapes_arguments
        start = AnswerStart(prefill, not opened, reply_format.thinking, may_escape)
        generations = self._generations([tokens], fields, source, start, check_wanted)
        generations[0].images = images
        ignored = _ignored_chat_fields(body, reply_format, source)
        return PreparedRequest(generations, [echo], prediction, cost.num_bytes, new_parser, ignored)

    def render(self, body: ChatRequest, messages: list[Object]) -> list[int]:
        with self._token_limit(must_fit=False) as limit:
            return self._chat_prompt(body, messages, limit)[0]

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        with self._token_limit(must_fit=False) as limit:
            return self._encode(text, add_special_tokens, limit)

    def tokenize_chat(self, body: TemplateFields, messages: list[Object], add_special_tokens: bool) -> list[int]:
        with self._token_limit(must_fit=False) as limit:
            return self._encode_chat(body, messages, add_special_tokens, limit)[0]

    def detokenize(self, tokens: list[int]) -> str:
        if len(tokens) > self._max_text_tokens:
            raise ApiError(f"tokens holds more than {self._max_text_tokens:,} ids; send it in parts", "tokens")
        size = max(self._llm.spec.vocab_size, self._tokenizer.vocab_size)
        if max(tokens, default=0) >= size:
            raise ApiError(f"tokens holds id {max(tokens)}, which is out of range; use 0 to {size - 1}", "tokens")
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    @property
    def _max_text_tokens(self) -> int:
        return max(MIN_TEXT_TOKENS, 2 * self._llm.max_model_len)

    @contextmanager
    def _token_limit(self, *, must_fit: bool) -> Iterator[int]:
        """Gives the most tokens that a text may have. One that is only counted or cut need not fit the context."""
        try:
            yield self._llm.max_model_len if must_fit else self._max_text_tokens
        except PromptTooLongError as error:
            if must_fit:
                raise
            raise PromptTooLongError(
                f"the text has over {self._max_text_tokens:,} tokens, which is the most that the server tokenizes, and "
                f"this model's maximum context length is {self._llm.max_model_len} tokens; send less",
                error.field,
            ) from None

    def _text_prompt(self, body: CompletionRequest, prompt: Any, max_tokens: int | None) -> tuple[list[int], str]:
        """A completion's prompt as checked token ids, and the text that echoes it."""
        is_text = isinstance(prompt, str)
        with self._token_limit(must_fit=body.truncate_prompt_tokens is None) as limit:
            whole = self._encode(prompt, body.add_special_tokens, limit) if is_text else prompt
        tokens = self._truncated(whole, body, max_tokens)
        check_prompt(tokens, 0, self._llm.spec.vocab_size, self._llm.max_model_len)
        if body.echo and not (is_text and tokens == whole):
            prompt = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return tokens, prompt if body.echo else ""

    def _chat_prompt(
        self, body: ChatRequest, messages: list[Object], limit: int
    ) -> tuple[list[int], ImageInputs | None, ReplyFormat]:
        whole, images, reply_format = self._encode_chat(body, messages, body.add_special_tokens, limit)
        tokens = self._truncated(whole, body, self._chat_max_tokens(body))
        if images is not None and tokens != whole:
            raise ApiError("truncate_prompt_tokens cannot cut a prompt with images", "truncate_prompt_tokens")
        return tokens, images, reply_format

    def _encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, limit=limit)

    def _encode_chat(
        self, body: TemplateFields, messages: list[Object], add_special_tokens: bool, limit: int
    ) -> tuple[list[int], ImageInputs | None, ReplyFormat]:
        check_tools(body.tools, None)
        reply_format = self._format_for(body.chat_template)
        length = sum(len(text_of(message)) for message in messages) + len(to_json([body.tools, body.documents]))
        check_text_length(length, limit, "messages")
        if body.tools and not reply_format.template_takes_tools and self._options.tool_call_parser != "none":
            # The prompt will ask for calls in the Hermes style.
            reply_format = replace(reply_format, style=TOOL_CALL_PARSERS["hermes"], response_template=None)
        opens_turn = body.add_generation_prompt
        tokens, images = self._llm.input_processor.encode_chat(
            messages,
            limit=limit,
            add_generation_prompt=not body.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=body.continue_final_message,
            chat_template=body.chat_template or self._options.chat_template,
            chat_template_kwargs=_template_variables(body, reply_format, self._options.default_chat_template_kwargs),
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
        try:
            return self._encode(fields["prediction"], False, limit := self._llm.max_model_len)
        except PromptTooLongError:
            raise ApiError(f"prediction has more tokens than max_model_len ({limit}); cut it", "prediction") from None

    def _generations(
        self,
        prompts: list[list[int]],
        fields: dict[str, Any],
        source: str | None,
        start: AnswerStart,
        check_wanted: Callable[[], None],
    ) -> list[Generation]:
        """Check prompts and their options. `source` is the request's field that `structured_outputs` was made from."""
        try:
            params, generations = SamplingParams(**fields), []  # One object, so that it is compiled once.
            for tokens in prompts:
                check_wanted()
                generations.append(self._llm.prepare({"prompt_token_ids": tokens}, params, *start))
            return generations
        except InputError as error:
            if source in (None, "structured_outputs") or checks.top_level(error.field) != "structured_outputs":
                raise
            reason = str(error)
            was_written_here = source in ("tools", "response_format") and error.field == "structured_outputs.grammar"
            if was_written_here and isinstance(error, GrammarError):  # The client sent a schema, and knows no Lark.
                reason = f"{error.reason}; correct or simplify the schema"
            raise ApiError(f"{source} cannot be enforced: {reason}", source) from None


def _template_variables(body: TemplateFields, reply_format: ReplyFormat, defaults: Object) -> Object:
    if body.documents and not reply_format.template_reads("documents"):
        raise ApiError("documents are not read by this chat template; put their text in a message", "documents")
    variables: Object = {}
    if body.reasoning_effort is not None:
        variables = {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    variables |= body.chat_template_kwargs or {}
    variables = _with_both_switches(defaults, reply_format) | _with_both_switches(variables, reply_format)
    check_tools(variables.get("tools"), None)
    return variables | {name: value for name in ("tools", "documents") if (value := getattr(body, name))}


def _with_both_switches(variables: Object, reply_format: ReplyFormat) -> Object:
    """Granite's and DeepSeek's templates call their switch for reasoning `thinking`."""
    if "enable_thinking" in variables and reply_format.template_reads("thinking"):
        return {"thinking": variables["enable_thinking"]} | variables
    return variables


def _ignored_chat_fields(body: ChatRequest, reply_format: ReplyFormat, source: str | None) -> list[str]:
    """The fields that have no effect on this chat. Common clients always send them, so they are not refused."""
    names = _ignored_subfields(body)
    if source is None and body.tool_choice == "auto" and any(t["function"].get("strict") for t in body.tools or ()):
        names.append("tools.function.strict")
    switches = "reasoning_effort", "enable_thinking", "thinking"
    if body.reasoning_effort and not any(map(reply_format.template_reads, switches)):
        names.append("reasoning_effort")
    return names


def default_sampling(folder: Path, options: ServerOptions) -> dict[str, Any]:
    """The server's sampling defaults: those of its flags, and otherwise those of generation_config.json."""
    if options.generation_config != "auto":
        return dict(options.sampling)
    return model_sampling(folder, "pass --generation-config vllm to ignore that file", **options.sampling)


def sampling_fields(body: GenerationRequest, defaults: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `SamplingParams` that both kinds of completion share."""
    if body.best_of not in (None, body.n):
        raise ApiError("best_of is not supported unless it equals n; leave it out", "best_of")
    if body.stream_options is not None and not body.stream:
        raise ApiError("stream_options needs stream; set stream to true, or leave it out", "stream_options")
    fields = defaults | {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
    if body.max_tokens is None and "max_tokens" in body.model_fields_set:
        fields["max_tokens"] = None
    for name in fields.keys() & {"stop_token_ids", "allowed_token_ids"}:
        fields[name] = list(dict.fromkeys(fields[name]))
    if body.prediction is not None:
        content = body.prediction.content
        fields["prediction"] = content if isinstance(content, str) else "".join(part.text for part in content)
    return fields


def _ignored_subfields(body: GenerationRequest) -> list[str]:
    """The keys within `stream_options` and `response_format` that have no effect, and `store`, which never has."""
    parts = {"stream_options": body.stream_options, "response_format": body.response_format}
    if body.response_format is not None and body.response_format.type == "structural_tag":
        del parts["response_format"]
    names = [f"{name}.{key}" for name, part in parts.items() if part for key in part.model_extra or ()]
    if (form := body.response_format) and form.json_schema and form.type != "json_schema":
        names.append("response_format.json_schema")
    return names + ["store"] * body.store
