"""What one of llguidance's matchers allows next."""

from collections.abc import Collection
from itertools import takewhile

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

_LONGEST_RUN = 64  # of forced tokens, read at once


class State:
    """The tokens that may come next. A stop token may wherever the grammar may end."""

    def __init__(self, native: LLMatcher, vocabulary: LLTokenizer, vocab_size: int, stop_tokens: Collection[int]):
        self._vocabulary = vocabulary
        self.native, self._vocab_size, self._stop_tokens = native, vocab_size, stop_tokens

    def forced(self) -> list[int]:
        """llguidance spells forced text as the tokenizer would, and its mask then holds only the first such token."""
        if tokens := self.native.compute_ff_tokens()[:_LONGEST_RUN]:
            tokens = tokens[: self.native.validate_tokens(tokens)] or self._start_of_a_marker()
        return list(takewhile(lambda token: token < self._vocab_size, tokens))

    def fits(self, token: int) -> bool:
        if token in self._stop_tokens and self.native.is_accepting():
            return True
        return not self.native.is_stopped() and self.native.validate_tokens([token]) == 1

    def mask(self) -> Tensor:
        if forced := self.forced():
            return torch.zeros(self._vocab_size, dtype=torch.bool).index_fill_(0, torch.tensor(forced[:1]), True)
        bits = np.frombuffer(self.native.compute_bitmask(), dtype=np.uint8)
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if self.native.is_accepting():
            mask[list(self._stop_tokens)] = True
        return torch.from_numpy(mask)

    def _start_of_a_marker(self) -> list[int]:
        """The tokenizer turns text such as <|im_start|> into one token, which the grammar's text does not match."""
        return self._vocabulary.greedy_tokenize(self.native.compute_ff_bytes().decode(errors="ignore"))[:1]
