"""Judges what a request will cost in memory and in the size of its reply, before the engine sees it.

Each field has a limit of its own. The limits here are on their products, such as prompts x n x logprobs.
"""

from typing import Any

from outrider.server.api_errors import ApiError
from outrider.server.protocol import ChatRequest, GenerationRequest

MAX_MESSAGES = 2**13  # Some chat templates take time with the square of this number.
MAX_LISTED_CHARACTERS = 2**23  # In a list of prompts.
MAX_PROMPT_TOKENS = 2**24  # Each answer has a copy of its prompt.
MAX_PREDICTED_TOKENS = 2**22  # Each answer indexes the prediction, and is compared with it.
MAX_REPLY_BYTES = 64 << 20
MIN_TEXT_TOKENS = 2**18  # Text that need not fit the context may have this many tokens, or else twice the context.

_LOGPROB_BYTES = 64
_ID_BYTES = 8


class RequestCost:
    """Adds up one request's cost as its prompts are tokenized, and refuses it as soon as it passes a limit.

    `fields` are the arguments of its `SamplingParams`.
    """

    def __init__(self, body: GenerationRequest, fields: dict[str, Any], num_prompts: int, num_predicted: int) -> None:
        self._body, self._fields, self._num_answers = body, fields, body.n * num_prompts
        self._num_tokens = self._num_reply_bytes = 0
        self._shortest = MAX_PROMPT_TOKENS
        if self._num_answers * num_predicted > MAX_PREDICTED_TOKENS:
            raise ApiError(
                f"prediction has {num_predicted:,} tokens for each of {self._num_answers:,} answers, and the limit is "
                f"{MAX_PREDICTED_TOKENS:,} in all; shorten it, or split the request",
                "prediction",
            )

    @property
    def num_bytes(self) -> int:
        """The memory that the request is sure to hold, whatever the model writes."""
        return _ID_BYTES * self._num_tokens + self._num_reply_bytes

    def add_prompt(self, num_tokens: int, echo: str) -> None:
        body, num_top = self._body, self._fields.get("prompt_logprobs")
        self._num_tokens += body.n * num_tokens
        self._shortest = min(self._shortest, num_tokens)
        if self._num_tokens > MAX_PROMPT_TOKENS:
            raise ApiError(f"n times the prompts' tokens is over {MAX_PROMPT_TOKENS:,}; split the request", "n")
        # A chat reports its prompt once, and a completion with every choice.
        num_copies = 1 if isinstance(body, ChatRequest) else body.n
        widths = [] if num_top is None else [num_top + 1]
        if body.echo and body.prompt_logprobs is not None and not isinstance(body, ChatRequest):
            widths *= 2  # Both `logprobs` and `prompt_logprobs` hold them.
        token_bytes = _LOGPROB_BYTES * sum(widths) + _ID_BYTES * body.return_token_ids
        self._num_reply_bytes += num_copies * num_tokens * token_bytes + body.n * len(echo)
        if self._num_reply_bytes > MAX_REPLY_BYTES:
            raise _too_large("echo" if body.echo else "prompt_logprobs" if widths else "return_token_ids")

    def max_tokens(self, max_model_len: int, *, is_given: bool) -> int | None:
        """The longest answer. A length that the request left open is cut to what its log-probabilities allow."""
        wanted, num_top = self._fields.get("max_tokens"), self._fields.get("logprobs")
        if num_top is None:
            return wanted
        room = (MAX_REPLY_BYTES - self._num_reply_bytes) // (self._num_answers * (num_top + 1) * _LOGPROB_BYTES)
        if min(wanted or max_model_len, max_model_len - self._shortest) <= room:
            return wanted
        if is_given or room < max(self._fields.get("min_tokens", 0), 1):
            raise _too_large("logprobs")
        return room


def _too_large(name: str) -> ApiError:
    return ApiError(
        f"with {name}, the reply could pass {MAX_REPLY_BYTES >> 20} MiB, at {_LOGPROB_BYTES} bytes for each "
        "log-probability; ask for fewer prompts, choices, tokens or alternatives",
        name,
    )
