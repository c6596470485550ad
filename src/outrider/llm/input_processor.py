"""Turns prompts into checked `Generation`s, and each of those into the engine's `Request`s."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

import torch

from outrider.batch import ImageEmbeddings
from outrider.config import SamplingParams
from outrider.engine.request import HiddenStates, Request
from outrider.errors import InputError
from outrider.interfaces import Model, VisionModel
from outrider.llm.output_processor import Generation
from outrider.llm.structured_output import ConstraintCompiler, Constraints
from outrider.ops.devices import using
from outrider.penalties import Bans
from outrider.text.conversation import encode_conversation
from outrider.text.image_processor import ImageInputs, ImageProcessor, ImageSources
from outrider.text.tokenizer import IncrementalDetokenizer, Tokenizer, check_text

Prompt = str | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]

_MOST_CHARACTERS_PER_TOKEN = 256
_UNCONSTRAINED = Constraints(None, Bans())


def split_images(prompt: Prompt) -> tuple[Prompt, ImageSources]:
    """Take the images out of a prompt in vLLM's form, {"prompt": ..., "multi_modal_data": {"image": ...}}."""
    if not isinstance(prompt, Mapping) or "multi_modal_data" not in prompt:
        return prompt, []
    rest = dict(prompt)
    data = rest.pop("multi_modal_data") or {}
    if not isinstance(data, Mapping) or set(data) - {"image"}:
        raise InputError(
            "multi_modal_data must be {'image': an image or a list of them}; leave other media out", "multi_modal_data"
        )
    images = data.get("image", [])
    if not isinstance(images, list | tuple):
        return rest, [("multi_modal_data.image", images)]
    return rest, [(f"multi_modal_data.image[{index}]", image) for index, image in enumerate(images)]


def encode_prompt(tokenizer: Tokenizer, prompt: object, max_model_len: int) -> tuple[str | None, list[int]]:
    """The prompt's text, unless it was given as ids, and its token ids."""
    if isinstance(prompt, Mapping) and list(prompt) == ["prompt"]:
        prompt = prompt["prompt"]
    if isinstance(prompt, str):
        check_text_length(len(prompt), max_model_len)
        return prompt, tokenizer.encode(prompt) if prompt else []
    if isinstance(prompt, Mapping) and list(prompt) == ["prompt_token_ids"]:
        try:
            ids = list(prompt["prompt_token_ids"])
            if not any(isinstance(token, bool) for token in ids):
                return None, [operator.index(token) for token in ids]
        except TypeError:
            pass
        raise InputError("prompt_token_ids must be a flat list of integers", "prompt_token_ids")
    found = f"a dict with the keys {list(prompt)}" if isinstance(prompt, Mapping) else type(prompt).__name__
    raise InputError(
        f"a prompt must be a string or {{'prompt_token_ids': [...]}}, not {found}; for messages, use chat()"
    )


def check_text_length(num_characters: int, max_model_len: int, field: str | None = None) -> None:
    """Refuse text that is far too long for the model, without the wait of tokenizing it."""
    if num_characters > _MOST_CHARACTERS_PER_TOKEN * max_model_len:
        name = "the conversation" if field == "messages" else field or "the prompt"
        raise InputError(
            f"{name} has {num_characters} characters, far more than max_model_len ({max_model_len} tokens) "
            "can hold; shorten it",
            field,
        )


def check_layers(name: str, layers: Sequence[int], num_layers: int | None) -> None:
    """Check the ids of layers to take hidden states from. `num_layers` is None for a model that can give none."""
    if num_layers is None:
        raise InputError(
            f"{name} cannot be honoured: this model has no single stack of layers to take hidden states from; "
            "use another model",
            name,
        )
    for layer in layers:
        if not 0 <= layer <= num_layers:
            raise InputError(
                f"{name} holds layer id {layer}, which is out of range; use 0 (the embedding) to {num_layers} "
                "(the last layer's output)",
                name,
            )


def check_request(
    tokens: list[int], params: SamplingParams, stop_tokens: frozenset[int], vocab_size: int, max_model_len: int
) -> None:
    """Check what `SamplingParams` cannot check alone: lengths and token ids, against the model's limits."""
    if not tokens:
        raise InputError("the prompt is empty; give at least one token")
    if len(tokens) >= max_model_len:
        raise InputError(
            f"the prompt is too long: its {len(tokens)} tokens leave no room for an answer within max_model_len "
            f"({max_model_len}); shorten it, or raise max_model_len if the model allows"
        )
    if len(tokens) + params.min_tokens > max_model_len:
        raise InputError(
            f"min_tokens ({params.min_tokens}) and the prompt's {len(tokens)} tokens exceed max_model_len "
            f"({max_model_len}); lower min_tokens or shorten the prompt",
            "min_tokens",
        )
    for name, ids in (
        ("prompt_token_ids", tokens),
        ("stop_token_ids", params.stop_token_ids),
        ("logit_bias", params.logit_bias),
        ("allowed_token_ids", params.allowed_token_ids),
    ):
        for token in ids or ():
            if not 0 <= token < vocab_size:
                raise InputError(
                    f"{name} holds token id {token}, which is out of range; use 0 to {vocab_size - 1}", name
                )
    if params.min_tokens and params.allowed_token_ids and stop_tokens.issuperset(params.allowed_token_ids):
        raise InputError(
            "allowed_token_ids holds only stop tokens, which min_tokens forbids; allow another token",
            "allowed_token_ids",
        )
    check_text_length(len(params.prediction or ""), max_model_len, "prediction")


class InputProcessor:
    """Tokenizes prompts, and checks them and their options against the model. Only `make_requests` needs weights."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        image_processor: ImageProcessor | None,
        *,
        vocab_size: int,
        max_model_len: int,
        end_tokens: Iterable[int | None],
        num_tapped_layers: int | None = None,
    ) -> None:
        self.num_tapped_layers = num_tapped_layers
        self.tokenizer, self._image_processor = tokenizer, image_processor
        self._vocab_size, self._max_model_len = vocab_size, max_model_len
        self.end_tokens = frozenset(token for token in end_tokens if token is not None and token < vocab_size)
        self._constraint_compiler = ConstraintCompiler(tokenizer, vocab_size)

    def prepare(self, prompt: Prompt, params: SamplingParams, drafters: Collection[str]) -> Generation:
        prompt, images = split_images(prompt)
        text, tokens = encode_prompt(self.tokenizer, prompt, self._max_model_len)
        if not images:
            return self._checked(text, tokens, None, params, drafters)
        if self._image_processor is None:
            raise InputError(
                "multi_modal_data holds an image, but this model takes only text; leave it out", "multi_modal_data"
            )
        if text is None:
            raise InputError(
                "multi_modal_data needs the prompt as text, with the model's mark for each image", "multi_modal_data"
            )
        return self._checked(
            text, *self._image_processor.encode(text, images, add_special_tokens=True), params, drafters
        )

    def prepare_chat(
        self, messages: Messages, params: SamplingParams, drafters: Collection[str], **template_options: Any
    ) -> Generation:
        return self._checked(None, *self.encode_chat(messages, **template_options), params, drafters)

    def encode_chat(self, messages: Messages, **template_options: Any) -> tuple[list[int], ImageInputs | None]:
        """The one entry from a conversation to token ids. `template_options` are those of `encode_conversation`."""
        if isinstance(messages, list | tuple):
            contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
            length = sum(len(content) for content in contents if isinstance(content, str))
            check_text_length(length, self._max_model_len, "messages")
        return encode_conversation(self.tokenizer, messages, self._image_processor, **template_options)

    def make_requests(self, generation: Generation, model: Model, device: torch.device) -> list[Request]:
        """One request for each choice. Images are encoded here, so this runs on the engine's thread between steps."""
        params, prompt = generation.params, generation.prompt_token_ids
        prediction = self.tokenizer.encode(params.prediction, add_special_tokens=False) if params.prediction else []
        salt = sha256(ascii(params.cache_salt).encode()).digest()
        images = self._read_images(generation, model, device, salt)
        stop_tokens, layers = self._stop_tokens(params), params.hidden_state_layers
        grammar, bans = generation.constraints
        new_detokenizer = partial(
            IncrementalDetokenizer,
            self.tokenizer,
            prompt,
            stop=params.stop,
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
        )
        return [
            Request(
                generation_id=generation.id,
                index=choice,
                streams=generation.streams,
                tokens=prompt.copy(),
                params=params,
                max_length=generation.max_length,
                stop_tokens=stop_tokens,
                noise_key=int.from_bytes(sha256(f"{generation.seed:x} {choice}".encode()).digest()[:8], "little"),
                salt=salt,
                prediction=[token for token in prediction if token < self._vocab_size],
                new_detokenizer=new_detokenizer,
                arrival=generation.arrival,
                prompt_logprobs=[None] if params.prompt_logprobs is not None and choice == 0 else None,
                images=images,
                bans=bans,
                constraint=None if grammar is None else grammar.matcher(stop_tokens),
                hidden_states=None if layers is None else HiddenStates(layers, generation.num_known_states),
            )
            for choice in range(params.n)
        ]

    def _read_images(
        self, generation: Generation, model: Model, device: torch.device, salt: bytes
    ) -> ImageEmbeddings | None:
        if (images := generation.images) is None:
            return None
        assert self._image_processor is not None and isinstance(model, VisionModel)
        with using(device, "while images were encoded"):
            return model.read_images(
                generation.prompt_token_ids, self._image_processor.inputs(images), salt + images.digest
            )

    def _checked(
        self,
        text: str | None,
        tokens: list[int],
        images: ImageInputs | None,
        params: SamplingParams,
        drafters: Collection[str],
    ) -> Generation:
        check_request(tokens, params, self._stop_tokens(params), self._vocab_size, self._max_model_len)
        if params.hidden_state_layers is not None:
            check_layers("hidden_state_layers", params.hidden_state_layers, self.num_tapped_layers)
        if params.prediction is not None:
            check_text(params.prediction, "prediction")
            if "lookup" not in drafters:
                raise InputError(
                    "prediction needs the 'lookup' drafter; add it to drafter, or leave prediction out", "prediction"
                )
        constraints = _UNCONSTRAINED
        if params.structured_outputs is not None or params.bad_words:
            constraints = self._constraint_compiler.make(params, self._stop_tokens(params))
        return Generation(self.tokenizer, text, tokens, params, images, constraints)

    def _stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.end_tokens)
