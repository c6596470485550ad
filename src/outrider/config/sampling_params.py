"""The options of one request: how to sample, when to stop, and the form that the answer must take."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from outrider.config import checks

MAX_GRAMMAR_CHARACTERS = 2**18
KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")

_JSON_OPTIONS = ("disable_any_whitespace", "whitespace_pattern", "disable_additional_properties")

MAX_CHOICES = 1024
MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 100
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams(checks.KnownKeywords):
    """A constraint on the answer, with vLLM's names. Give exactly one of the first six. JSON is stored as text.

    Attributes:
        json: A JSON schema, as a dict, its text or a pydantic class.
        regex: A regular expression that the whole answer matches.
        choice: The answer is one of these strings.
        grammar: A grammar in llguidance's Lark dialect, or in GBNF.
        json_object: The answer is any JSON object.
        structural_tag: Free text in which each trigger starts a tag that holds JSON, as a dict or its text.
        disable_any_whitespace: Allow no whitespace between JSON's parts. The default is one space after , and :.
        whitespace_pattern: A regular expression for the whitespace between JSON's parts.
        disable_additional_properties: An object that lists properties takes no others, unless it says so.
    """

    json: Any = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | Mapping[str, Any] | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False

    def __post_init__(self) -> None:
        normalised = {
            "json": _document("json", self.json),
            "regex": _text("regex", self.regex),
            "choice": _choices(self.choice),
            "grammar": _text("grammar", self.grammar),
            "json_object": _flag("json_object", self.json_object) or None,
            "structural_tag": _document("structural_tag", self.structural_tag),
            "disable_any_whitespace": _flag("disable_any_whitespace", self.disable_any_whitespace),
            "whitespace_pattern": _text("whitespace_pattern", self.whitespace_pattern) or None,
            "disable_additional_properties": _flag("disable_additional_properties", self.disable_additional_properties),
        }
        if self.whitespace_pattern == "":
            normalised["disable_any_whitespace"] = True
        for name, value in normalised.items():
            object.__setattr__(self, name, value)
        given = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise ValueError(
                f"structured_outputs sets {' and '.join(given) or 'no constraint'}; "
                f"give exactly one of {', '.join(KINDS)}"
            )
        for name in _JSON_OPTIONS:
            if getattr(self, name) and self.kind in ("regex", "choice", "grammar"):
                raise ValueError(f"structured_outputs.{name} applies to JSON, not to {self.kind}; leave it out")
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise ValueError("structured_outputs.whitespace_pattern contradicts disable_any_whitespace; give only one")

    @property
    def kind(self) -> str:
        """The name of the field that holds the constraint."""
        return next(kind for kind in KINDS if getattr(self, kind) is not None)


def structured_outputs(value: object) -> StructuredOutputsParams | None:
    if value is None or isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise checks.invalid("structured_outputs", "a StructuredOutputsParams, or a dict such as {'json': {}}", value)
    checks.refuse_unknown("structured_outputs", map(str, value), [f.name for f in fields(StructuredOutputsParams)])
    return StructuredOutputsParams(**value)


def _flag(name: str, value: object) -> bool:
    return value is not None and checks.flag(f"structured_outputs.{name}", value)


def _text(name: str, value: object) -> str | None:
    text = checks.optional_text(f"structured_outputs.{name}", value)
    if text is None:
        return None
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"structured_outputs.{name} has {len(text)} characters; shorten it to {MAX_GRAMMAR_CHARACTERS} at most"
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"structured_outputs.{name} holds a lone surrogate; give valid Unicode") from None
    return _plain(text)


def _plain(text: str) -> str:
    """Not of a subclass such as an enum, which the process that tries grammars would have to import."""
    return "".join(text)


def _document(name: str, value: Any) -> str | None:
    """As text, which keeps the order of the keys, can be hashed, and is safe from later changes by the caller."""
    if value is None:
        return None
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    text = _text(name, value) if isinstance(value, str) else None
    try:
        document = value if text is None else json.loads(text)
        text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"structured_outputs.{name} is not valid JSON ({error}); give a JSON object") from None
    if not isinstance(document, dict):
        raise checks.invalid(f"structured_outputs.{name}", "a JSON object, as a dict or its text", value)
    return _text(name, text)


def _choices(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    items = checks.items("structured_outputs.choice", value, "a list of strings")
    strings = tuple(_plain(item) for item in items if isinstance(item, str))
    if not items or len(strings) < len(items):
        raise checks.invalid("structured_outputs.choice", "a list of one or more strings", value)
    _text("choice", "|".join(strings))
    return strings


@dataclass(frozen=True, kw_only=True)
class SamplingParams(checks.KnownKeywords):
    """How to decode one request, with vLLM's names, defaults and ranges. Lists are stored as tuples.

    Attributes:
        n: Number of answers to the prompt.
        temperature: 0 is greedy.
        top_p: Keep the likeliest tokens whose probabilities add up to this.
        top_k: Keep this many tokens; 0 or -1 keeps all.
        min_p: Drop tokens less likely than this fraction of the top token's probability.
        seed: Makes sampling repeatable.
        max_tokens: Longest answer; None runs up to the context limit.
        min_tokens: No stop token or stop string ends an answer shorter than this.
        ignore_eos: Carry on past the checkpoint's stop tokens.
        stop: Strings that end the answer.
        stop_token_ids: Tokens that end the answer, besides the checkpoint's.
        include_stop_str_in_output: Keep the stop string in the text.
        skip_special_tokens: Leave special tokens out of the text.
        logprobs: Report each generated token's log-probability, with this many top alternatives.
        prompt_logprobs: The same for the prompt's tokens.
        logit_bias: Amounts added to the logits, by token id.
        allowed_token_ids: Generate only these tokens.
        bad_words: Words or phrases whose last token is banned wherever it would complete them.
        presence_penalty: Subtracted from the logit of each token already in the answer.
        frequency_penalty: The same, once for each occurrence.
        repetition_penalty: Above 1, discourages tokens in the prompt or the answer.
        speculate: False decodes this request plainly.
        prediction: Text that the answer is expected to resemble, used as a source of drafts.
        cache_salt: Only requests of the same salt share prefix pages and lookup memory.
        trace: Record every verification step.
        structured_outputs: The form that the answer must take. A dict is stored as a `StructuredOutputsParams`.
        hidden_state_layers: Return these layers' states, in this order. Id k is the stream entering layer k, and the
            number of layers is the last one's output before the final norm.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    speculate: bool = True
    prediction: str | None = None
    cache_salt: str | None = None
    trace: bool = False
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    hidden_state_layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "speculate", "trace"):
            checks.flag(name, getattr(self, name))
        for name, value in self._normalised().items():
            object.__setattr__(self, name, value)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}); "
                "lower the first or raise the second"
            )
        if self.prediction is not None and not self.speculate:
            raise ValueError("prediction is a source of drafts, but speculate is False; leave one of them out")

    def _normalised(self) -> dict[str, object]:
        return {
            "n": checks.integer("n", self.n, 1, MAX_CHOICES),
            "temperature": checks.number("temperature", self.temperature, 0),
            "top_p": checks.positive("top_p", self.top_p, 1),
            "top_k": checks.integer("top_k", self.top_k, -1),
            "min_p": checks.number("min_p", self.min_p, 0, 1),
            "seed": checks.optional_integer("seed", self.seed),
            "max_tokens": checks.optional_integer("max_tokens", self.max_tokens, 1),
            "min_tokens": checks.integer("min_tokens", self.min_tokens, 0),
            "stop": _stop_strings(self.stop),
            "stop_token_ids": _token_ids("stop_token_ids", self.stop_token_ids),
            "logprobs": checks.optional_integer("logprobs", self.logprobs, 0, MAX_LOGPROBS),
            "prompt_logprobs": checks.optional_integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS),
            "logit_bias": _logit_bias(self.logit_bias),
            "allowed_token_ids": _allowed_token_ids(self.allowed_token_ids),
            "bad_words": _bad_words(self.bad_words),
            "presence_penalty": checks.number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": checks.number("frequency_penalty", self.frequency_penalty, -2, 2),
            "repetition_penalty": checks.positive("repetition_penalty", self.repetition_penalty),
            "prediction": checks.optional_text("prediction", self.prediction),
            "cache_salt": checks.optional_text("cache_salt", self.cache_salt),
            "structured_outputs": structured_outputs(self.structured_outputs),
            "hidden_state_layers": _layer_ids(self.hidden_state_layers),
        }


def _stop_strings(value: object) -> tuple[object, ...]:
    if value is None:
        return ()
    strings = (value,) if isinstance(value, str) else checks.items("stop", value, "a string or a list of strings")
    for string in strings:
        if not isinstance(string, str) or not string:
            raise checks.invalid("each string in stop", "a non-empty string", string)
    return strings


def _bad_words(value: object) -> tuple[object, ...]:
    words = () if value is None else checks.items("bad_words", value, "a list of strings")
    if len(words) > MAX_BAD_WORDS:
        raise ValueError(f"bad_words has {len(words)} entries; give at most {MAX_BAD_WORDS}")
    for word in words:
        if not isinstance(word, str) or not word.strip() or len(word) > MAX_BAD_WORD_CHARACTERS:
            wanted = f"a list of strings that are not blank, of at most {MAX_BAD_WORD_CHARACTERS} characters each"
            raise checks.invalid("bad_words", wanted, word)
    return words


def _token_ids(name: str, value: object) -> tuple[int, ...]:
    tokens = () if value is None else checks.items(name, value, "a list of token ids")
    return tuple(checks.integer(f"each id in {name}", token, 0) for token in tokens)


def _allowed_token_ids(value: object) -> tuple[int, ...] | None:
    tokens = _token_ids("allowed_token_ids", value)
    if value is not None and not tokens:
        raise ValueError("allowed_token_ids is empty, so nothing could be generated; list some ids or leave it out")
    return tokens or None


def _layer_ids(value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    given = checks.items("hidden_state_layers", value, "a list of layer ids")
    layers = tuple(checks.integer("each id in hidden_state_layers", layer, 0) for layer in given)
    if not layers:
        raise ValueError("hidden_state_layers is empty; list some layer ids or leave it out")
    if len(set(layers)) < len(layers):
        raise ValueError("hidden_state_layers names a layer twice; list each id once")
    return layers


def _is_id(key: object) -> bool:
    return isinstance(key, str) and key.isdecimal() and len(key) < 20


def _logit_bias(value: object) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise checks.invalid("logit_bias", "a dict from token id to bias", value)
    biases = {}
    for key, bias in value.items():
        # JSON objects have only string keys.
        token = checks.integer("each key of logit_bias", int(key) if _is_id(key) else key, 0)
        if token in biases:
            raise ValueError(f"logit_bias gives token {token} twice; keep one entry")
        biases[token] = checks.number(f"logit_bias[{token}]", bias, -MAX_LOGIT_BIAS, MAX_LOGIT_BIAS)
    return biases
