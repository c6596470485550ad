"""Turns prompts into checked `Generation`s, and each of those into the engine's `Request`s."""

import json
import logging
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from hashlib import sha256
from typing import Any

import torch

from outrider.batch import ImageEmbeddings
from outrider.config import SamplingParams
from outrider.engine.reasoning_budget import ReasoningBudget, ReasoningMarks
from outrider.engine.request import HiddenStates, Request
from outrider.errors import InputError, PromptTooLongError
from outrider.interfaces import Model, VisionModel
from outrider.llm.output_processor import Generation
from outrider.llm.rules import AnswerStart, RulesCompiler, check_ids
from outrider.ops.devices import using
from outrider.text.conversation import check_messages, encode_conversation, text_of
from outrider.text.image_processor import ImageInputs, ImageProcessor, ImageSources
from outrider.text.replies import ReplyFormat
from outrider.text.tokenizer import IncrementalDetokenizer, Tokenizer

_log = logging.getLogger("outrider")

Prompt = str | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]

_MOST_CHARACTERS_PER_TOKEN = 256
_ESCAPED_TOKENS = 16384  # The end of a prompt that a tool call is expected to copy from.
_TAIL_TOKENS = 4096  # Of a prompt, which are searched for reasoning that it has opened.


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
        return prompt, tokenizer.encode(prompt, limit=max_model_len)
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
        raise (InputError if field == "prediction" else PromptTooLongError)(
            f"{name} has {num_characters} characters, far more than max_model_len can hold: the maximum context "
            f"length is {max_model_len} tokens; shorten it",
            field,
        )


def check_prompt(tokens: list[int], min_tokens: int, vocab_size: int, max_model_len: int) -> None:
    if not tokens:
        raise InputError("the prompt is empty; give at least one token")
    if len(tokens) >= max_model_len:
        raise PromptTooLongError(
            f"the prompt is too long: this model's maximum context length is {max_model_len} tokens (max_model_len), "
            f"and its {len(tokens)} tokens leave no room for an answer; shorten it, or raise max_model_len if the "
            "model allows"
        )
    if len(tokens) + min_tokens > max_model_len:
        raise InputError(
            f"min_tokens ({min_tokens}) and the prompt's {len(tokens)} tokens exceed max_model_len "
            f"({max_model_len}); lower min_tokens or shorten the prompt",
            "min_tokens",
        )
    check_ids("prompt_token_ids", tokens, vocab_size)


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


class InputProcessor:
    """Tokenizes prompts, and checks them and their options against the model. Only `read_images` needs weights."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        image_processor: ImageProcessor | None,
        *,
        vocab_size: int,
        max_model_len: int,
        end_tokens: Iterable[int | None],
        num_tapped_layers: int | None = None,
        split_special_tokens: bool = False,
        own_format: Callable[[], ReplyFormat] = ReplyFormat,
    ) -> None:
        """`own_format` tells how the model writes reasoning and calls. It is called only if that matters."""
        self.num_tapped_layers = num_tapped_layers
        self.tokenizer, self._image_processor = tokenizer, image_processor
        self._vocab_size, self._max_model_len = vocab_size, max_model_len
        self._split_special_tokens, self._own_format = split_special_tokens, cache(own_format)
        self._warn_once = cache(_log.warning)
        self.end_tokens = frozenset(token for token in end_tokens if token is not None and token < vocab_size)
        self.rules = RulesCompiler(tokenizer, vocab_size, self.end_tokens)

    def prepare(
        self, prompt: Prompt, params: SamplingParams, drafters: Collection[str], start: AnswerStart
    ) -> Generation:
        prompt, images = split_images(prompt)
        text, tokens = encode_prompt(self.tokenizer, prompt, self._max_model_len)
        if not images:
            return self._checked(text, tokens, None, params, drafters, start)
        if self._image_processor is None:
            raise InputError(
                "multi_modal_data holds an image, but this model takes only text; leave it out", "multi_modal_data"
            )
        if text is None:
            raise InputError(
                "multi_modal_data needs the prompt as text, with the model's mark for each image", "multi_modal_data"
            )
        tokens, inputs = self._image_processor.encode(text, images, add_special_tokens=True)
        return self._checked(text, tokens, inputs, params, drafters, start)

    def prepare_chat(
        self, messages: Messages, params: SamplingParams, drafters: Collection[str], **template_options: Any
    ) -> Generation:
        tokens, images = self.encode_chat(messages, **template_options)
        start = AnswerStart(is_reply=True)
        if template_options.get("continue_final_message"):
            prefill = text_of(check_messages(messages[-1:], images=[])[0])
            start = AnswerStart(prefill if params.structured_outputs else "", is_reply=not prefill)
        if (template_options.get("chat_template_kwargs") or {}).get("tools"):
            start = start._replace(may_escape=self._own_format().escapes_arguments)
        return self._checked(None, tokens, images, params, drafters, start)

    def encode_chat(
        self, messages: Messages, *, limit: int | None = None, **template_options: Any
    ) -> tuple[list[int], ImageInputs | None]:
        """The one entry from a conversation to token ids. `template_options` are those of `encode_conversation`.

        Text of more than `limit` tokens, by default `max_model_len`, is refused without tokenizing all of it.
        """
        limit = limit or self._max_model_len
        if isinstance(messages, list | tuple):
            contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
            length = sum(len(content) for content in contents if isinstance(content, str))
            check_text_length(length, limit, "messages")
        template_options |= {"split_special_tokens": self._split_special_tokens, "limit": limit}
        return encode_conversation(self.tokenizer, messages, self._image_processor, **template_options)

    def read_images(
        self, generation: Generation, model: Model, device: torch.device, pause: Callable[[], None]
    ) -> ImageEmbeddings:
        """This runs on the engine's thread, and calls `pause` often."""
        images = generation.images
        assert images is not None and self._image_processor is not None and isinstance(model, VisionModel)
        with using(device, "while images were encoded"):
            inputs, digest = self._image_processor.inputs(images), generation.rules.salt + images.digest
            return model.read_images(generation.prompt_token_ids, inputs, digest, pause)

    def make_requests(self, generation: Generation, images: ImageEmbeddings | None) -> list[Request]:
        """One request for each choice."""
        rules, prompt = generation.rules, generation.prompt_token_ids
        params, layers = rules.params, rules.params.hidden_state_layers
        marks, budget = self._reasoning_marks(generation), params.thinking_token_budget or 0
        new_detokenizer = partial(
            IncrementalDetokenizer,
            self.tokenizer,
            prompt,
            stop=params.stop,
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            starts_text=generation.start.is_reply and rules.grammar is None,  # A grammar's text is exact.
        )
        return [
            Request(
                generation_id=generation.id,
                index=choice,
                client=generation.client,
                streams=generation.streams,
                tokens=prompt.copy(),
                params=params,
                max_length=generation.max_length,
                stop_tokens=rules.stop_tokens,
                named_stop_tokens=rules.named_stop_tokens,
                adjust_logits=rules.adjust_logits,
                noise_key=int.from_bytes(sha256(f"{generation.seed:x} {choice}".encode()).digest()[:8], "little"),
                salt=rules.salt,
                prediction=rules.prediction or generation.escaped_prompt,
                new_detokenizer=new_detokenizer,
                arrival=generation.arrival,
                prompt_logprobs=[None] if params.prompt_logprobs is not None and choice == 0 else None,
                images=images,
                reasoning=None if marks is None else ReasoningBudget(marks, budget, self.tokenizer.spell),
                constraint=None if rules.grammar is None else rules.grammar.matcher(rules.stop_tokens),
                hidden_states=None if layers is None else HiddenStates(layers, generation.num_known_states),
            )
            for choice in range(params.n)
        ]

    def _reasoning_marks(self, generation: Generation) -> ReasoningMarks | None:
        if generation.params.thinking_token_budget is None or (thinking := generation.start.thinking) is None:
            return None
        prompt = self.tokenizer.decode(generation.prompt_token_ids[-_TAIL_TOKENS:], skip_special_tokens=False)
        if (thinking := thinking.after(prompt)) is None:
            return None
        closing = self.tokenizer.encode(thinking.closing, add_special_tokens=False)
        return ReasoningMarks(thinking.start, thinking.end, thinking.is_open, closing)

    def _checked(
        self,
        text: str | None,
        tokens: list[int],
        images: ImageInputs | None,
        params: SamplingParams,
        drafters: Collection[str],
        start: AnswerStart,
    ) -> Generation:
        check_prompt(tokens, params.min_tokens, self._vocab_size, self._max_model_len)
        if params.hidden_state_layers is not None:
            check_layers("hidden_state_layers", params.hidden_state_layers, self.num_tapped_layers)
        if params.prediction is not None:
            check_text_length(len(params.prediction), self._max_model_len, "prediction")
            if "lookup" not in drafters:
                raise InputError(
                    "prediction needs the 'lookup' drafter; add it to drafter, or leave prediction out", "prediction"
                )
        if params.thinking_token_budget is not None and start.thinking is None:
            start = start._replace(thinking=self._own_format().thinking)
            if start.thinking is None:
                self._warn_once("this model marks no reasoning, so thinking_token_budget has nothing to limit")
        rules = self.rules.of(params, start.prefill)
        generation = Generation(self.tokenizer, text, tokens, params, images, rules, start)
        if start.may_escape and params.speculate and not rules.prediction and "lookup" in drafters:
            generation.escaped_prompt = self._escaped(tokens[-_ESCAPED_TOKENS:])
        return generation

    def _escaped(self, tokens: list[int]) -> list[int]:
        """Text as a JSON string spells it. Without this, lookup would lose its match at every line end and quote."""
        text = json.dumps(self.tokenizer.decode(tokens), ensure_ascii=False)
        return [token for token in self.tokenizer.encode(text, add_special_tokens=False) if token < self._vocab_size]
