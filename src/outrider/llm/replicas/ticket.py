"""A generation that a replica answers. Its requests here are copies, which the replica's news keeps up to date."""

from collections.abc import Callable
from itertools import count
from time import perf_counter
from typing import NamedTuple

import torch

from outrider.engine.request import Request
from outrider.engine.states import HiddenStates
from outrider.llm.generation import Generation
from outrider.llm.replicas.messages import Add, Fault, Gain, pack_params, pack_pictures
from outrider.llm.replicas.routing import page_keys

_keys = count()


class Delivery(NamedTuple):
    """One step's news, from one replica, for one owner."""

    news: list[tuple["Ticket", Gain | Fault]]
    step_seconds: float


class Ticket:
    """Only its owner's thread changes the generation, so nobody reads half a step."""

    def __init__(
        self, generation: Generation, seed: int, arrival: float, deliver: Callable[[Delivery], None], is_followed: bool
    ) -> None:
        self.key, self.generation, self.deliver = next(_keys), generation, deliver
        self._seed, self._arrival, self._is_followed = seed, arrival, is_followed
        self._num_known = 0 if generation.known_states is None else len(generation.known_states)

    def order(self) -> Add:
        generation = self.generation
        return Add(
            self.key,
            generation.prompt_token_ids,
            pack_params(generation.params, self._seed),
            generation.requests[0].max_length,
            generation.pictures and pack_pictures(generation.pictures),
            self._num_known,
            self._is_followed,
            perf_counter() - self._arrival,
        )

    def pages_of(self, answer: list[int]) -> list[int]:
        """The keys of the pages that the prompt, and then this answer, fill."""
        generation = self.generation
        scope = generation.params.cache_salt, generation.pictures and generation.pictures.digest
        return page_keys(generation.prompt_token_ids + answer, scope)

    @property
    def num_skippable(self) -> int:
        """The most tokens that a prefix hit may cover: see `Request.num_skippable`."""
        params = self.generation.params
        if params.prompt_logprobs is not None:
            return 0
        return len(self.generation.prompt_token_ids) - 1 if params.hidden_state_layers is None else self._num_known

    def apply(self, gain: Gain) -> Request:
        """Returns the request that gained."""
        update, generation = gain.update, self.generation
        request, answer = generation.requests[update.index], generation.answers[update.index]
        if answer.finished:  # aborted while this was on its way
            return request
        request.tokens += update.token_ids
        request.logprobs += update.logprobs
        request.steps += update.steps
        request.metrics, request.num_cached_tokens = gain.metrics, gain.num_cached_tokens
        request.prompt_logprobs = gain.prompt_logprobs or request.prompt_logprobs
        request.finish_reason, request.stop_reason, request.error = update.finish_reason, update.stop_reason, gain.error
        answer.pieces += update.pieces
        if gain.states is not None:
            states, known = gain.states.tensor(), generation.known_states
            whole = states if known is None else torch.cat([known, states])
            request.hidden_states = HiddenStates(request.params.hidden_state_layers or (), whole)
        if update.finish_reason:
            answer.end()
        return request

    def mark_aborted(self) -> None:
        for request, answer in zip(self.generation.requests, self.generation.answers, strict=True):
            if not answer.finished:
                request.finish_reason = "abort"
                answer.end()
