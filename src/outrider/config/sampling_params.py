"""The options of one request: how to sample, when to stop, and the form that the answer must take."""

import json
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any, Self, TypeVar, dataclass_transform

from outrider.config import checks, vllm_keywords
from outrider.config.checks import option
from outrider.errors import InputError

MAX_GRAMMAR_CHARACTERS = 2**20
KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")

_JSON_OPTIONS = ("disable_any_whitespace", "whitespace_pattern", "disable_additional_properties")

MAX_CHOICES = 1024
MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 100
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256

_Class = TypeVar("_Class", bound=type)


class RequestOutputKind(IntEnum):
    """What each of `AsyncLLM`'s outputs holds."""

    CUMULATIVE = 0  # All of the answers so far.
    DELTA = 1  # What is new since the previous output.
    FINAL_ONLY = 2  # The whole answers, in one output.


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
        for name, check in _CONSTRAINT_CHECKS.items():
            object.__setattr__(self, name, check(f"structured_outputs.{name}", getattr(self, name)))
        if self.whitespace_pattern == "":
            object.__setattr__(self, "whitespace_pattern", None)
            object.__setattr__(self, "disable_any_whitespace", True)
        given = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise InputError(
                f"structured_outputs sets {' and '.join(given) or 'no constraint'}; "
                f"give exactly one of {', '.join(KINDS)}",
                "structured_outputs",
            )
        for name in _JSON_OPTIONS:
            if getattr(self, name) and self.kind in ("regex", "choice", "grammar"):
                field = f"structured_outputs.{name}"
                raise InputError(f"{field} applies to JSON, not to {self.kind}; leave it out", field)
        if self.disable_any_whitespace and self.whitespace_pattern:
            field = "structured_outputs.whitespace_pattern"
            raise InputError(f"{field} contradicts disable_any_whitespace; give only one", field)

    @property
    def kind(self) -> str:
        """The name of the field that holds the constraint."""
        return next(kind for kind in KINDS if getattr(self, kind) is not None)


def _flag(name: str, value: object) -> bool:
    return value is not None and checks.flag(name, value)


def _text(name: str, value: object) -> str | None:
    if (text := checks.optional_text(name, value)) is None:
        return None
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"{name} has {len(text)} characters; shorten it to {MAX_GRAMMAR_CHARACTERS} at most", name)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} holds a lone surrogate; give valid Unicode", name) from None
    return _plain(text)


def _plain(text: str) -> str:
    """A copy of type `str`. The grammar's trial process could not unpickle a subclass, such as the caller's enum."""
    return "".join(text)


def _document(name: str, value: Any) -> str | None:
    """A JSON object as text. Text keeps the order of the keys, can be hashed, and cannot be changed by the caller."""
    if value is None:
        return None
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    text = _text(name, value) if isinstance(value, str) else None
    try:
        document = value if text is None else json.loads(text)
        text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}); give a JSON object", name) from None
    if not isinstance(document, dict):
        raise checks.invalid(name, "a JSON object, as a dict or its text", value)
    return _text(name, text)


def _choices(name: str, value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    items = checks.items(name, value, "a list of strings")
    strings = tuple(_plain(item) for item in items if isinstance(item, str))
    if not items or len(strings) < len(items):
        raise checks.invalid(name, "a list of one or more strings", value)
    _text(name, "|".join(strings))
    return strings


_CONSTRAINT_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "json": _document,
    "regex": _text,
    "choice": _choices,
    "grammar": _text,
    "json_object": lambda name, value: _flag(name, value) or None,
    "structural_tag": _document,
    "disable_any_whitespace": _flag,
    "whitespace_pattern": _text,
    "disable_additional_properties": _flag,
}


def _structured_outputs(name: str, value: object) -> StructuredOutputsParams | None:
    if value is None or isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise checks.invalid(name, "a StructuredOutputsParams, or a dict such as {'json': {}}", value)
    checks.refuse_unknown(name, map(str, value), [f.name for f in fields(StructuredOutputsParams)])
    return StructuredOutputsParams(**value)


def _stop_strings(name: str, value: object) -> tuple[object, ...]:
    if value is None:
        return ()
    strings = (value,) if isinstance(value, str) else checks.items(name, value, "a string or a list of strings")
    for string in strings:
        if not isinstance(string, str) or not string:
            raise checks.invalid("each string in stop", "a non-empty string", string)
    return strings


def _bad_words(name: str, value: object) -> tuple[object, ...]:
    words = () if value is None else checks.items(name, value, "a list of strings")
    if len(words) > MAX_BAD_WORDS:
        raise InputError(f"bad_words has {len(words)} entries; give at most {MAX_BAD_WORDS}", name)
    for word in words:
        if not isinstance(word, str) or not word.strip() or len(word) > MAX_BAD_WORD_CHARACTERS:
            wanted = f"a list of strings that are not blank, of at most {MAX_BAD_WORD_CHARACTERS} characters each"
            raise checks.invalid(name, wanted, word)
    return words


def _token_ids(name: str, value: object) -> tuple[int, ...]:
    tokens = () if value is None else checks.items(name, value, "a list of token ids")
    ids: Any = tokens
    if set(map(type, ids)) == {int} and min(ids) >= 0:  # A long list is checked without a call for each id.
        return ids
    return tuple(checks.integer(f"each id in {name}", token, 0) for token in tokens)


def _allowed_token_ids(name: str, value: object) -> tuple[int, ...] | None:
    tokens = _token_ids(name, value)
    if value is not None and not tokens:
        raise InputError(
            "allowed_token_ids is empty, so nothing could be generated; list some ids or leave it out", name
        )
    return tokens or None


def _layer_ids(name: str, value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    given = checks.items(name, value, "a list of layer ids")
    layers = tuple(checks.integer("each id in hidden_state_layers", layer, 0) for layer in given)
    if not layers:
        raise InputError("hidden_state_layers is empty; list some layer ids or leave it out", name)
    if len(set(layers)) < len(layers):
        raise InputError("hidden_state_layers names a layer twice; list each id once", name)
    return layers


def _is_id(key: object) -> bool:
    return isinstance(key, str) and key.isdecimal() and len(key) < 20


def _logit_bias(name: str, value: object) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise checks.invalid(name, "a dict from token id to bias", value)
    biases = {}
    for key, bias in value.items():
        # JSON objects have only string keys.
        token = checks.integer("each key of logit_bias", int(key) if _is_id(key) else key, 0)
        if token in biases:
            raise InputError(f"logit_bias gives token {token} twice; keep one entry", name)
        biases[token] = checks.number(f"logit_bias[{token}]", bias, -MAX_LOGIT_BIAS, MAX_LOGIT_BIAS)
    return biases


def _output_kind(value: object) -> RequestOutputKind | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int) or value not in tuple(RequestOutputKind):
        raise checks.invalid("output_kind", "a RequestOutputKind", value)
    return RequestOutputKind(value)


def _assign(params: Any, name: str, value: object) -> None:
    if name in checks.options_of(params.__class__):
        checks.set_option(params, name, value)
    elif name == "output_kind":
        object.__setattr__(params, name, _output_kind(value))
    elif name in vllm_keywords.SAMPLING_KEYWORDS:
        vllm_keywords.check_keyword(name, value, vllm_keywords.SAMPLING_KEYWORDS[name])
    else:
        if type(params) is SamplingParams:  # A subclass may have attributes of its own.
            checks.refuse_unknown("SamplingParams", [name], [field.name for field in fields(params)])
        object.__setattr__(params, name, value)


@dataclass_transform(kw_only_default=True)
def _assignable(owner: _Class) -> _Class:
    """A dataclass that checks what is assigned. It is declared frozen for its hash, and for frozen subclasses."""
    made: Any = dataclass(frozen=True, kw_only=True)(owner)
    made.__setattr__ = _assign
    return made


@vllm_keywords.taking(vllm_keywords.SAMPLING_KEYWORDS)
@_assignable
class SamplingParams(checks.KnownKeywords):
    """How to decode one request, with vLLM's names, defaults and ranges. Lists are stored as tuples.

    A field can be set later, and is checked then. A request works on a copy, which later changes do not reach.

    Each field is declared once, here. Its flag (cli/flags.py) and its request field (server/protocol.py) are derived
    from the declaration. docs/python.md describes them all.
    """

    n: int = option(1, "Number of answers to each prompt.", ge=1, le=MAX_CHOICES)
    temperature: float = option(1.0, "Sample at this temperature; 0 is greedy.", ge=0)
    top_p: float = option(1.0, "Keep the likeliest tokens whose probabilities add up to this.", ge=0, le=1)
    top_k: int = option(0, "Keep this many tokens.", ge=-1)  # 0 and -1 keep all.
    min_p: float = option(0.0, "Drop tokens less likely than this fraction of the top token.", ge=0, le=1)
    seed: int | None = option(None, "Makes sampling repeatable.")
    max_tokens: int | None = option(16, "Longest answer.", ge=1)  # None runs up to the context limit.
    min_tokens: int = option(0, "Shortest answer.", ge=0)
    thinking_token_budget: int | None = option(None, "End the model's reasoning after this many tokens.", ge=0)
    ignore_eos: bool = option(False, "Carry on past the checkpoint's stop tokens.")
    stop: Sequence[str] = option((), "A string that ends the answer.", check=_stop_strings, repeats=True)
    stop_token_ids: Sequence[int] = option((), "A token that ends the answer.", "ID", check=_token_ids, repeats=True)
    include_stop_str_in_output: bool = option(False, "Keep the stop string in the text.")
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text (the default).")
    logprobs: int | None = option(
        None, "Report each token's log-probability, with N alternatives.", ge=0, le=MAX_LOGPROBS
    )
    prompt_logprobs: int | None = option(None, "The same for the prompt's tokens.", ge=0, le=MAX_LOGPROBS)
    logit_bias: dict[int, float] | None = option(
        None, """Amounts added to the logits, as in '{"42": -5}'.""", "JSON", check=_logit_bias, example='{"42": -5}'
    )
    allowed_token_ids: Sequence[int] | None = option(
        None, "Generate only these tokens.", "ID", check=_allowed_token_ids, repeats=True
    )
    bad_words: Sequence[str] = option((), "A word or phrase to ban.", check=_bad_words, repeats=True)
    presence_penalty: float = option(0.0, "Subtracted from the logit of each token already in the answer.", ge=-2, le=2)
    frequency_penalty: float = option(0.0, "The same, once for each occurrence.", ge=-2, le=2)
    repetition_penalty: float = option(1.0, "Above 1, discourages tokens in the prompt or the answer.", gt=0)
    speculate: bool = option(True, "Draft tokens (the default), or decode plainly.")
    prediction: str | None = option(None, "Text that the answer should resemble, used as a source of drafts.")
    cache_salt: str | None = option(None, "Only requests of one salt share prefix pages and lookup memory.")
    trace: bool = option(False, "Report every verification step.")
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = option(
        None,
        """The answer's form, as in '{"regex": "yes|no"}' or '{"json": SCHEMA}'.""",
        "JSON",
        check=_structured_outputs,
        example='{"regex": "yes|no"}',
    )
    # Id k is the input of layer k. The number of layers stands for the last layer's output, before the final norm.
    hidden_state_layers: Sequence[int] | None = option(
        None, "Return these layers' hidden states, in this order.", check=_layer_ids, has_flag=False
    )
    # Only `AsyncLLM` reads it, so it has no flag and no request field. None is CUMULATIVE.
    output_kind: RequestOutputKind | None = None

    def __post_init__(self) -> None:
        checks.check_options(self)
        _assign(self, "output_kind", self.output_kind)
        check_together(self)

    def clone(self) -> Self:
        """An independent copy. It shares the tuples, so its cost does not grow with them."""
        other = copy(self)
        checks.set_option(other, "logit_bias", self.logit_bias)  # The caller may have changed this dict in place.
        return other


def check_together(params: SamplingParams) -> None:
    """Check fields against each other. An assignment leaves this to the request, so that any order of them works."""
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise InputError(
            f"min_tokens ({params.min_tokens}) is above max_tokens ({params.max_tokens}); "
            "lower the first or raise the second",
            "min_tokens",
        )
    if params.prediction is not None and not params.speculate:
        raise InputError(
            "prediction is a source of drafts, but speculate is False; leave one of them out", "prediction"
        )
