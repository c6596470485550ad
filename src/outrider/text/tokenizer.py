"""Text to token ids, and token ids back to text: all at once, or as an answer's tokens arrive."""

import codecs
import json
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from outrider.errors import InputError, PromptTooLongError
from outrider.text.stop_strings import StopStrings

if TYPE_CHECKING:
    from outrider.text.tokenizer_files import TokenizerSettings

_TEXTS_PER_CALL = 1024  # an Encoding takes far more memory than its ids, so few are kept at once
_LONG = 4096  # From this many characters or ids on, use the batch calls: only they release the GIL.
_BYTES_PER_TOKEN = 5  # Up to this many for each token of a limit, a text is tokenized whole at once.
_PART = 2**15  # A longer text is first counted in parts of this many characters.
_CUT_TOKENS = 64  # A cut changes only the tokens next to it. This many of each part are therefore not counted.
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others in order from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}
_LETTER_OF_BYTE = {byte: letter for letter, byte in _BYTE_OF_LETTER.items()}

_MAX_UNSURE = 3  # An unfinished character has up to three bytes, and some decoders give a U+FFFD for each.
# The earlier tokens that a token is decoded after. They must cover `_MAX_UNSURE` unfinished characters even if the
# first of them starts in the middle of another character.
_CONTEXT = 12
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_stop_strings = lru_cache(8)(StopStrings)  # The answers of one request share their automaton.


class TooLong(PromptTooLongError):
    """A text has more tokens than the context holds. `num_tokens` is a lower bound of their number."""

    def __init__(self, num_tokens: int, limit: int, field: str | None = None) -> None:
        name = "the conversation" if field == "messages" else field or "the prompt"
        super().__init__(
            f"{name} is too long: it has at least {num_tokens} tokens, and this model's maximum context length is "
            f"{limit} tokens; shorten it, or raise max_model_len if the model allows",
            field,
        )
        self.num_tokens, self.limit = num_tokens, limit

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.num_tokens, self.limit, self.field)


def check_text(text: object, field: str | None = None) -> str:
    """Return `text` if it is a string that UTF-8 can hold. Without a `field`, errors speak of the prompt."""
    name = field or "the prompt"
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {type(text).__name__}", field)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} holds a lone surrogate (U+{ord(text[error.start]):04X}) at character {error.start}, "
            "which is not valid Unicode; remove it, or supply the text as UTF-8",
            field,
        ) from None
    return text


class Tokenizer:
    """A model's tokenizer, with the ids that Transformers gives. It never truncates or pads."""

    def __init__(self, backend: Any, settings: "TokenizerSettings") -> None:
        import tokenizers

        self._backend = backend
        self._on_transformers = not isinstance(backend, tokenizers.Tokenizer)
        # Transformers' own object, where it is needed because a `tokenizers` pipeline alone would give other ids.
        self.transformers_tokenizer: Any = backend if self._on_transformers else None
        self.chat_templates, self.special_tokens = settings.chat_templates, settings.special_tokens
        self.special_ids = frozenset(settings.special_ids)
        self._token_bytes: dict[int, bytes | None] = {}
        stages = _decoder_stages(getattr(backend, "backend_tokenizer", backend))
        self._byte_level = stages == ["ByteLevel"]
        self.has_byte_fallback: bool = "ByteFallback" in stages
        self.eos_token_id: int | None = settings.eos_token_id
        self.vocab_size: int = settings.vocab_size  # one past the highest id; a model's output may be wider
        self.fingerprint: str = settings.fingerprint
        # Mistral's own back end formats conversations in code, with no template.
        self.formats_chat = type(backend).__name__ == "MistralCommonBackend"
        self.has_chat_template: bool = bool(settings.chat_templates) or self.formats_chat

    @classmethod
    def load(cls, folder: Path, *, trust_remote_code: bool = False) -> Self:
        """Load from a model folder or Hub snapshot. Only the first load of its files imports Transformers."""
        from outrider.text.tokenizer_files import load_tokenizer

        return cls(*load_tokenizer(Path(folder), trust_remote_code))

    def encode(self, text: str, *, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """The ids of `text`, with the model's BOS or the like unless `add_special_tokens` is false.

        More than `limit` ids raise `TooLong`. A text far over the limit is tokenized only about as far as the limit.
        """
        check_text(text)
        if limit is not None:
            self.check_length(text, limit)
        ids = self._encode(text, add_special_tokens)
        if limit is not None and len(ids) > limit:
            raise TooLong(len(ids), limit)
        return ids

    def check_length(self, text: str, limit: int) -> None:
        """Raise `TooLong` if a start of `text` is already over `limit` tokens. A text slightly over it may pass."""
        if len(text) <= _PART or len(check_text(text).encode()) <= _BYTES_PER_TOKEN * limit:
            return
        num_tokens = 0
        for start in range(0, len(text), _PART):
            count = len(self._encode(text[start : start + _PART], False))
            # The sixteenth allows for repeated text, in which a cut can shift every token of the part.
            num_tokens += max(0, count - count // 16 - _CUT_TOKENS)
            if num_tokens > limit:
                raise TooLong(num_tokens, limit)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) >= _LONG and not self._on_transformers:
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        encoded = self._backend.encode(text, add_special_tokens=add_special_tokens)
        return encoded if self._on_transformers else encoded.ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with no special tokens added. Other threads run meanwhile."""
        ids: list[list[int]] = []
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            chunk = [check_text(text, "a text") for text in texts[start : start + _TEXTS_PER_CALL]]
            if self._on_transformers:
                ids += self._backend(chunk, add_special_tokens=False, verbose=False)["input_ids"]
            else:
                ids += [encoded.ids for encoded in self._backend.encode_batch_fast(chunk, add_special_tokens=False)]
        return ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Ids outside the vocabulary give nothing, and spaces before punctuation are kept."""
        known = [token for token in ids if 0 <= token < self.vocab_size]
        if len(known) >= _LONG and not self._on_transformers:
            return self._backend.decode_batch([known], skip_special_tokens=skip_special_tokens)[0]
        options = {"clean_up_tokenization_spaces": False} if self._on_transformers else {}
        return self._backend.decode(known, skip_special_tokens=skip_special_tokens, **options)

    def token_bytes(self, token: int, *, skip_special_tokens: bool = True) -> bytes | None:
        """The bytes that `token` adds to any text, or None where they may depend on the tokens before it."""
        if skip_special_tokens and token in self.special_ids:
            return b""
        if token not in self._token_bytes:
            self._token_bytes[token] = self._bytes_of(token)
        return self._token_bytes[token]

    def token_of(self, data: bytes) -> int | None:
        """The one token that spells these bytes, if there is one."""
        look_up = self._vocabulary.get if self._on_transformers else self._backend.token_to_id
        if self._byte_level:
            return look_up("".join(map(_LETTER_OF_BYTE.__getitem__, data)))
        token = look_up(data.decode(errors="replace").replace(" ", "▁"))
        if token is not None and self.spell(token).encode() == data:
            return token
        return look_up(f"<0x{data[0]:02X}>") if len(data) == 1 else None

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def spell(self, token: int) -> str:
        """A token's text in the middle of a text."""
        # Some decoders strip the space from a text's first token, so the token is decoded after a copy of itself.
        once, twice = (self.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        return twice[len(once) :] if twice.startswith(once) and "\ufffd" not in once else once

    def pipeline_json(self) -> str | None:
        """The text of a tokenizer.json, unless the tokenizer is written in Python, wholly or in part."""
        pipeline = getattr(self._backend, "backend_tokenizer", self._backend)
        try:
            return pipeline.to_str()
        except Exception:  # tokenizers raises the bare class for a stage that it cannot write
            return None

    def marker_ids(self) -> set[int]:
        """The ids of added tokens that look like tags, such as <think>, whether or not they are special."""
        backend = self._backend
        added = (
            getattr(backend, "added_tokens_decoder", None)
            if self._on_transformers
            else backend.get_added_tokens_decoder()
        )
        if not isinstance(added, Mapping):
            return set()
        return {token for token, entry in added.items() if entry.content[:1] + entry.content[-1:] == "<>"}

    def _bytes_of(self, token: int) -> bytes | None:
        look_up = self._backend.convert_ids_to_tokens if self._on_transformers else self._backend.id_to_token
        piece = look_up(token) if 0 <= token < self.vocab_size else None
        if piece is None:
            return b""
        if self._byte_level:
            text = self.decode([token], skip_special_tokens=False)
            if "\ufffd" in text and all(letter in _BYTE_OF_LETTER for letter in piece):
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
            return text.encode()
        if self.has_byte_fallback and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return None


def _decoder_stages(pipeline: Any) -> list[str]:
    from tokenizers.decoders import Decoder

    decoder = getattr(pipeline, "decoder", None)
    if not isinstance(decoder, Decoder) or type(decoder) is Decoder:  # the bare class wraps a decoder written in Python
        return []
    state = json.loads(decoder.__getstate__())
    return [stage["type"] for stage in state.get("decoders", [state])]


class IncrementalDetokenizer:
    """The text of one answer, cut at the first stop string.

    A byte that is not part of a character becomes U+FFFD. `Tokenizer.decode` gives the same text, with one exception:
    under byte fallback it also replaces the valid characters in a run of byte tokens that holds an invalid one.

    A special token that a stop string spells out counts towards a match, even if it is skipped in the text. With
    `starts_text`, as for a chat reply, the answer is decoded without its prompt, so SentencePiece's first space goes.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        starts_text: bool = False,
    ) -> None:
        strings = (stop,) if isinstance(stop, str) else tuple(stop)
        if "" in strings:
            raise InputError("stop holds an empty string, which would match at once; remove it", "stop")
        self._stops = _stop_strings(strings)
        self._state = self._stops.start
        self._tokenizer, self._skip, self._include_stop = tokenizer, skip_special_tokens, include_stop
        self._decoder = _TokenDecoder(tokenizer, () if starts_text else prompt_token_ids, skip_special_tokens)
        self._safe: list[str] = []
        self._num_taken = 0  # entries of `_safe`
        # The characters at the end of the text that may yet become a stop string, with "" for each skipped one.
        self._held = deque[str]()
        self._matched: str | None = None
        self._ended = False

    @property
    def text(self) -> str:
        """All text so far. Each read joins it anew; use `take` once per token."""
        return "".join(self._safe) + "".join(self._held)

    def push(self, token: int, *, check_stop: bool = True) -> str | None:
        """Add a token, and return the stop string if one has matched. Tokens after the end are ignored."""
        if self._ended:
            return self._matched
        new = self._decoder.push(token)
        if not self._stops.start.strings:
            self._safe.append(new)
            return None
        skipped = self._skipped_text(token)
        matches = []
        for letter in new or skipped:
            self._held.append(letter if new else "")
            self._state = self._stops.after(self._state, letter)
            if check_stop and (match := self._state.match):
                matches.append((len(self._held) - len(match), match))
        if matches:
            start, self._matched = min(matches)
            self._end(self._release(start) + (self._matched if self._include_stop else ""))
        else:
            self._safe.append(self._release(len(self._held) - self._state.num_held))
        return self._matched

    def finish(self) -> None:
        """End the answer, and release what was held back. An unfinished character becomes U+FFFD."""
        if not self._ended:
            self._end("".join(self._held) + self._decoder.flush())

    def take(self) -> str:
        """The text that is safe to show and was not taken before."""
        start, self._num_taken = self._num_taken, len(self._safe)
        return "".join(self._safe[start:])

    def _end(self, rest: str) -> None:
        self._safe.append(rest)
        self._held.clear()
        self._ended = True

    def _release(self, count: int) -> str:
        return "".join([self._held.popleft() for _ in range(count)])

    def _skipped_text(self, token: int) -> str:
        """The text of a special token that is skipped, if a stop string contains it."""
        if not (self._skip and token in self._tokenizer.special_ids):
            return ""
        text = self._tokenizer.decode([token], skip_special_tokens=False)
        return text if self._stops.contain(text) else ""


class _TokenDecoder:
    """Decodes one token at a time, and returns only the characters that are complete.

    A token with known bytes goes through a UTF-8 decoder. Any other is decoded after a few of the tokens before it,
    which decide such things as its leading space.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._utf8 = _Utf8Decoder(errors="replace")
        self._window: list[int] = []
        self._num_given: int | None = 0  # characters of the window's text; None until a token needs the count
        self._unsure = ""  # trailing U+FFFDs that the next token may turn into a character
        visible = (token for token in reversed(prompt_token_ids) if self._bytes(token) != b"")
        for token in reversed(list(islice(visible, _CONTEXT))):
            self.push(token)

    def push(self, token: int) -> str:
        raw = self._bytes(token)
        if raw == b"":
            return ""
        # A text's first token may lose its space, even when that is spelled as a byte.
        if raw is None or (raw == b" " and not self._window):
            return self._flush_bytes() + self._decode_in_context(token)
        self._window, self._num_given = [token], None
        return self._utf8.decode(raw)

    def flush(self) -> str:
        return self._flush_bytes() + self._unsure

    def _flush_bytes(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _bytes(self, token: int) -> bytes | None:
        return self._tokenizer.token_bytes(token, skip_special_tokens=self._skip)

    def _window_text(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=self._skip)

    def _decode_in_context(self, token: int) -> str:
        if self._num_given is None or len(self._window) >= 2 * _CONTEXT:
            self._window = self._window[-_CONTEXT:]
            self._num_given = len(self._window_text()) - len(self._unsure)
        self._window.append(token)
        new = self._window_text()[self._num_given :]
        sure = len(new)
        if not self._tokenizer.has_byte_fallback:  # With byte fallback, partial characters never come this way.
            sure = max(len(new.rstrip("\ufffd")), len(new) - _MAX_UNSURE)
        self._num_given += sure
        self._unsure = new[sure:]
        return new[:sure]
