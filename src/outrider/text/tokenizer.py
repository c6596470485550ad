"""Text and conversations to token ids, and back."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from outrider.text.messages import Found, check_messages, check_text

if TYPE_CHECKING:
    from outrider.text.tokenizer_files import Settings

_TEXTS_PER_CALL = 1024  # an Encoding takes far more memory than its ids, so few are kept at once
_LONG = 4096  # characters or ids. From here on, use the batch calls, which alone let other threads run
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others in order from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}


class Tokenizer:
    """A model's tokenizer, with the ids that Transformers gives. It never truncates or pads."""

    def __init__(self, backend: Any, settings: "Settings") -> None:
        import tokenizers

        self._backend = backend
        self._on_transformers = not isinstance(backend, tokenizers.Tokenizer)
        self._settings = settings
        self.special_ids = frozenset(settings.special_ids)
        self._token_bytes: dict[int, bytes | None] = {}
        stages = _decoder_stages(getattr(backend, "backend_tokenizer", backend))
        self._byte_level = stages == ["ByteLevel"]
        self.has_byte_fallback: bool = "ByteFallback" in stages
        self.eos_token_id: int | None = settings.eos_token_id
        self.vocab_size: int = settings.vocab_size  # one past the highest id; a model's output may be wider
        self.fingerprint: str = settings.fingerprint
        # Mistral's own back end formats conversations in code.
        self._formats_chat = type(backend).__name__ == "MistralCommonBackend"
        self.has_chat_template: bool = bool(settings.chat_templates) or self._formats_chat

    @classmethod
    def load(cls, folder: Path, *, trust_remote_code: bool = False) -> Self:
        """Load from a model folder or Hub snapshot. Only the first load of its files imports Transformers."""
        from outrider.text.tokenizer_files import load_tokenizer

        return cls(*load_tokenizer(Path(folder), trust_remote_code))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, with the model's BOS or the like unless `add_special_tokens` is false."""
        if len(check_text(text, "the prompt")) >= _LONG and not self._on_transformers:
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

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[int]:
        """The ids of a conversation. `chat_template` is Jinja text, or the name of one of the model's templates."""
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        variables = chat_template_kwargs or {}
        if not self._on_transformers:
            text = self.render_chat(messages, chat_template, variables, None, **options)
            return self.encode(text, add_special_tokens=False)  # the template writes its own BOS
        template = self._checked_template(chat_template, variables, **options)
        checked = check_messages(messages, template=template)
        if template:
            variables = {**variables, "chat_template": template}
        try:
            return self._backend.apply_chat_template(checked, return_dict=False, **options, **variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template failed on these messages: {error}; change them") from error

    def render_chat(
        self, messages: object, chosen: str | None, variables: dict[str, Any], images: Found | None, **options: bool
    ) -> str:
        """The text of a conversation. `images` is as in `check_messages`."""
        from outrider.text.chat_template import render_chat

        template = self._checked_template(chosen, variables, **options)
        checked = check_messages(messages, template=template, images=images)
        return render_chat(template, checked, self._settings.special_tokens | variables, **options)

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
            self._token_bytes[token] = self._spell(token)
        return self._token_bytes[token]

    def pipeline_json(self) -> str | None:
        """The text of a tokenizer.json, unless the tokenizer is written in Python, wholly or in part."""
        pipeline = getattr(self._backend, "backend_tokenizer", self._backend)
        try:
            return pipeline.to_str()
        except Exception:  # tokenizers raises the bare class for a stage that it cannot write
            return None

    def marker_ids(self) -> set[int]:
        """Added tokens such as <think>, special or not."""
        backend = self._backend
        added = (
            getattr(backend, "added_tokens_decoder", None)
            if self._on_transformers
            else backend.get_added_tokens_decoder()
        )
        if not isinstance(added, Mapping):
            return set()
        return {token for token, entry in added.items() if entry.content[:1] + entry.content[-1:] == "<>"}

    def _spell(self, token: int) -> bytes | None:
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

    def _checked_template(
        self, chosen: str | None, variables: dict[str, Any], add_generation_prompt: bool, continue_final_message: bool
    ) -> str:
        if add_generation_prompt and continue_final_message:
            raise ValueError("continue_final_message leaves the last turn open; set add_generation_prompt to false")
        for name in _RESERVED_VARIABLES:
            if name in variables:
                raise ValueError(f"chat_template_kwargs cannot set {name!r}; remove it")
        return self._choose_template(chosen, has_tools=variables.get("tools") is not None)

    def _choose_template(self, chosen: str | None, has_tools: bool) -> str:
        templates = self._settings.chat_templates
        if chosen is not None:
            if chosen not in templates and "{" not in check_text(chosen, "chat_template"):
                raise ValueError(f"chat_template {chosen!r} is not a Jinja template; pass the template's text")
            return templates.get(chosen, chosen)
        if not self.has_chat_template:
            raise ValueError(
                "this model has no chat template; use its instruction-tuned version, pass a chat_template, "
                "or send plain text (outrider generate --raw, generate() in Python, or /v1/completions)"
            )
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
        if name not in templates and not self._formats_chat:
            raise ValueError(
                f"this model has no default chat template; set chat_template to one of {sorted(templates)}"
            )
        return templates.get(name, "")


def _decoder_stages(pipeline: Any) -> list[str]:
    from tokenizers.decoders import Decoder

    decoder = getattr(pipeline, "decoder", None)
    if not isinstance(decoder, Decoder) or type(decoder) is Decoder:  # the bare class wraps a decoder written in Python
        return []
    state = json.loads(decoder.__getstate__())
    return [stage["type"] for stage in state.get("decoders", [state])]
