"""From what a caller gives to checked generations, and from those to the engine's requests."""

import random
from collections.abc import Callable, Collection, Iterable, Mapping
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

from outrider.batch import Images
from outrider.config import SamplingParams, checks
from outrider.engine.request import Request
from outrider.engine.states import HiddenStates
from outrider.llm.generation import Answer, Generation
from outrider.llm.prompts import (
    Messages,
    Prompt,
    check_layers,
    check_request,
    check_text_length,
    encode_prompt,
    split_images,
)
from outrider.llm.rules import RuleMaker, Rules
from outrider.protocols import Model, SeeingModel
from outrider.text.messages import check_text
from outrider.text.processor import Pictures, Processor
from outrider.text.tokenizer import Tokenizer


class Intake:
    """Checking a prompt needs no weights."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        processor: Processor | None,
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
        self._rule_maker = RuleMaker(tokenizer, vocab_size)
        # Kept for as long as each generation, so that no grammar is compiled while the engine waits.
        self._rules: WeakKeyDictionary[Generation, Rules] = WeakKeyDictionary()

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

    def encode_chat(self, messages: Messages, **template_options: Any) -> tuple[list[int], Pictures | None]:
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

    def requests(
        self, generation: Generation, model: Model, seeds: random.Random, ended: Callable[[], None], arrival: float
    ) -> list[Request]:
        """Fill in the generation's requests and answers. Images are encoded here, so the model must be idle."""
        assert not generation.requests, "a generation runs once"
        params, prompt = generation.params, generation.prompt_token_ids
        seed = self.seed(generation, seeds)
        prediction = self.tokenizer.encode(params.prediction, add_special_tokens=False) if params.prediction else []
        salt = sha256(ascii(params.cache_salt).encode()).digest()
        images = self._read_images(generation, model, salt)
        stop_tokens = self._stop_tokens(params)
        grammar, bans = self._rules.get(generation) or self._rule_maker.make(params, stop_tokens)
        layers = params.hidden_state_layers
        for choice in range(params.n):
            answer = Answer(self.tokenizer, prompt, params, ended)
            request = Request(
                tokens=prompt.copy(),
                params=params,
                max_length=self._max_length(generation),
                stop_tokens=stop_tokens,
                noise_key=int.from_bytes(sha256(f"{seed:x} {choice}".encode()).digest()[:8], "little"),
                salt=salt,
                prediction=[token for token in prediction if token < self._vocab_size],
                listener=answer,
                arrival=arrival,
                prompt_logprobs=[None] if params.prompt_logprobs is not None and choice == 0 else None,
                images=images,
                bans=bans,
                constraint=None if grammar is None else grammar.matcher(stop_tokens),
                hidden_states=None if layers is None else HiddenStates(layers, generation.known_states),
            )
            generation.requests.append(request)
            generation.answers.append(answer)
        return generation.requests

    def copies(self, generation: Generation, arrival: float) -> None:
        """Fill in requests that no engine runs: they record what another process answers."""
        assert not generation.requests, "a generation runs once"
        params, prompt = generation.params, generation.prompt_token_ids
        generation.answers += [Answer(self.tokenizer, [], params, lambda: None) for _ in range(params.n)]
        generation.requests += [
            Request(
                tokens=prompt.copy(),
                params=params,
                max_length=self._max_length(generation),
                stop_tokens=frozenset(),
                noise_key=0,
                salt=b"",
                prediction=[],
                listener=answer,
                arrival=arrival,
                prompt_logprobs=None,
            )
            for answer in generation.answers
        ]

    @staticmethod
    def seed(generation: Generation, seeds: random.Random) -> int:
        return seeds.getrandbits(128) if generation.params.seed is None else generation.params.seed

    def _max_length(self, generation: Generation) -> int:
        limit = self._max_model_len
        return min(len(generation.prompt_token_ids) + (generation.params.max_tokens or limit), limit)

    def _read_images(self, generation: Generation, model: Model, salt: bytes) -> Images | None:
        if (pictures := generation.pictures) is None:
            return None
        assert self._processor is not None and isinstance(model, SeeingModel)
        return model.read_images(generation.prompt_token_ids, self._processor.inputs(pictures), salt + pictures.digest)

    def _checked(
        self,
        text: str | None,
        tokens: list[int],
        pictures: Pictures | None,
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
        generation = Generation(self.tokenizer, text, tokens, params, pictures)
        self._rules[generation] = self._rule_maker.make(params, self._stop_tokens(params))
        return generation

    def _stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.end_tokens)
