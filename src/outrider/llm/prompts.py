"""Checks a prompt and its options against the model, before any work starts."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.config import SamplingParams
from outrider.text.messages import Found
from outrider.text.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]

_MOST_CHARACTERS_PER_TOKEN = 256  # beyond this, text is refused without the wait of tokenising it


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
