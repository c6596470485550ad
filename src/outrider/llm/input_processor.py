"""Checks prompts and their options against the model, and makes the engine's requests of them."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

import torch

from outrider.batch import ImageEmbeddings
from outrider.config import SamplingParams, checks
from outrider.engine.request import HiddenStates, Request
from outrider.interfaces import Model, VisionModel
from outrider.llm.output_processor import Generation
from outrider.llm.structured_output import ConstraintCompiler, Constraints
from outrider.ops.devices import using
from outrider.penalties import Bans
from outrider.text.image_processor import ImageInputs, ImageProcessor
from outrider.text.messages import Found, check_text
from outrider.text.tokenizer import IncrementalDetokenizer, Tokenizer

Prompt = str | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]

_MOST_CHARACTERS_PER_TOKEN = 256  # beyond this, text is refused without the wait of tokenising it
_UNCONSTRAINED = Constraints(None, Bans())


def split_images(prompt: Prompt) -> tuple[Prompt, Found]:
    """Take the images out of a prompt in vLLM's form, {"prompt": ..., "multi_modal_data": {"image": ...}}."""
    if not isinstance(prompt, Mapping) or "multi_modal_data" not in prompt:
        return prompt, []
    rest = dict(prompt)
    data = rest.pop("multi_modal_data") or {}
    if not isinstance(data, Mapping) or set(data) - {"image"}:
        raise ValueError("multi_modal_data must be {'image': an image or a list of them}; leave other media out")
    images = data.get("image", [])
    if not isinstance(images, list | tuple):
        return rest, [("multi_modal_data.image", images)]
    return rest, [(f"multi_modal_data.image[{index}]", image) for index, image in enumerate(images)]


def encode_prompt(tokenizer: Tokenizer, prompt: object, max_model_len: int) -> tuple[str | None, list[int]]:
    if isinstance(prompt, Mapping) and list(prompt) == ["prompt"]:
        prompt = prompt["prompt"]
    if isinstance(prompt, str):
        check_text_length("the prompt", len(prompt), max_model_len)
        return prompt, tokenizer.encode(prompt) if prompt else []
    if isinstance(prompt, Mapping) and list(prompt) == ["prompt_token_ids"]:
        try:
            ids = list(prompt["prompt_token_ids"])
            if not any(isinstance(token, bool) for token in ids):
                return None, [operator.index(token) for token in ids]
        except TypeError:
            pass
        raise ValueError("prompt_token_ids must be a flat list of integers")
    found = f"a dict with the keys {list(prompt)}" if isinstance(prompt, Mapping) else type(prompt).__name__
    raise ValueError(
        f"a prompt must be a string or {{'prompt_token_ids': [...]}}, not {found}; for messages, use chat()"
    )


def check_text_length(name: str, num_characters: int, max_model_len: int) -> None:
    if num_characters > _MOST_CHARACTERS_PER_TOKEN * max_model_len:
        raise ValueError(
            f"{name} has {num_characters} characters, far more than max_model_len ({max_model_len} tokens) "
            "can hold; shorten it"
        )


def check_layers(name: str, layers: Sequence[int], num_layers: int | None) -> None:
    """`num_layers` is None for a model whose layers cannot be tapped."""
    if num_layers is None:
        raise ValueError(
            f"{name} cannot be honoured: this model has no single stack of layers to take hidden states from; "
            "use another model"
        )
    for layer in layers:
        if not 0 <= layer <= num_layers:
            raise ValueError(
                f"{name} holds layer id {layer}, which is out of range; use 0 (the embedding) to {num_layers} "
                "(the last layer's output)"
            )


def check_request(
    tokens: list[int], params: SamplingParams, stop_tokens: frozenset[int], vocab_size: int, max_model_len: int
) -> None:
    if not tokens:
        raise ValueError("the prompt is empty; give at least one token")
    if len(tokens) >= max_model_len:
        raise ValueError(
            f"the prompt is too long: its {len(tokens)} tokens leave no room for an answer within max_model_len "
            f"({max_model_len}); shorten it, or raise max_model_len if the model allows"
        )
    if len(tokens) + params.min_tokens > max_model_len:
        raise ValueError(
            f"min_tokens ({params.min_tokens}) and the prompt's {len(tokens)} tokens exceed max_model_len "
            f"({max_model_len}); lower min_tokens or shorten the prompt"
        )
    for name, ids in (
        ("prompt_token_ids", tokens),
        ("stop_token_ids", params.stop_token_ids),
        ("logit_bias", params.logit_bias),
        ("allowed_token_ids", params.allowed_token_ids),
    ):
        for token in ids or ():
            if not 0 <= token < vocab_size:
                raise ValueError(f"{name} holds token id {token}, which is out of range; use 0 to {vocab_size - 1}")
    if params.min_tokens and params.allowed_token_ids and stop_tokens.issuperset(params.allowed_token_ids):
        raise ValueError("allowed_token_ids holds only stop tokens, which min_tokens forbids; allow another token")
    check_text_length("prediction", len(params.prediction or ""), max_model_len)


class InputProcessor:
    """Checking a prompt needs no weights."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        processor: ImageProcessor | None,
        *,
        vocab_size: int,
        max_model_len: int,
        end_tokens: Iterable[int | None],
        num_tapped_layers: int | None = None,
    ) -> None:
        self.num_tapped_layers = num_tapped_layers
        self.tokenizer, self._processor = tokenizer, processor
        self._vocab_size, self._max_model_len = vocab_size, max_model_len
        self.end_tokens = frozenset(token for token in end_tokens if token is not None and token < vocab_size)
        self._constraint_compiler = ConstraintCompiler(tokenizer, vocab_size)

    def prepare(self, prompt: Prompt, params: SamplingParams, drafters: Collection[str]) -> Generation:
        prompt, images = split_images(prompt)
        text, tokens = encode_prompt(self.tokenizer, prompt, self._max_model_len)
        if not images:
            return self._checked(text, tokens, None, params, drafters)
        if self._processor is None:
            raise ValueError("multi_modal_data holds an image, but this model takes only text; leave it out")
        if text is None:
            raise ValueError("multi_modal_data needs the prompt as text, with the model's mark for each image")
        return self._checked(text, *self._processor.encode(text, images, add_special_tokens=True), params, drafters)

    def prepare_chat(
        self, messages: Messages, params: SamplingParams, drafters: Collection[str], **template_options: Any
    ) -> Generation:
        return self._checked(None, *self.encode_chat(messages, **template_options), params, drafters)

    def encode_chat(self, messages: Messages, **template_options: Any) -> tuple[list[int], ImageInputs | None]:
        variables = template_options.get("chat_template_kwargs")
        if not isinstance(variables, dict | None):
            raise checks.invalid("chat_template_kwargs", "a dict of the template's variables", variables)
        if isinstance(messages, list | tuple):
            contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
            length = sum(len(content) for content in contents if isinstance(content, str))
            check_text_length("the conversation", length, self._max_model_len)
        if self._processor is not None:
            return self._processor.encode_chat(messages, **template_options)
        return self.tokenizer.encode_chat(messages, **template_options), None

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
        if (pictures := generation.images) is None:
            return None
        assert self._processor is not None and isinstance(model, VisionModel)
        with using(device, "while images were encoded"):
            return model.read_images(
                generation.prompt_token_ids, self._processor.inputs(pictures), salt + pictures.digest
            )

    def _checked(
        self,
        text: str | None,
        tokens: list[int],
        pictures: ImageInputs | None,
        params: SamplingParams,
        drafters: Collection[str],
    ) -> Generation:
        check_request(tokens, params, self._stop_tokens(params), self._vocab_size, self._max_model_len)
        if params.hidden_state_layers is not None:
            check_layers("hidden_state_layers", params.hidden_state_layers, self.num_tapped_layers)
        if params.prediction is not None:
            check_text(params.prediction, "prediction")
            if "lookup" not in drafters:
                raise ValueError("prediction needs the 'lookup' drafter; add it to drafter, or leave prediction out")
        constraints = _UNCONSTRAINED
        if params.structured_outputs is not None or params.bad_words:
            constraints = self._constraint_compiler.make(params, self._stop_tokens(params))
        return Generation(self.tokenizer, text, tokens, params, pictures, constraints)

    def _stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.end_tokens)
