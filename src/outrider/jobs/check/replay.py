"""A head's first draft at every token of given answers. The target reads them once, however many heads are tried."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.cache import Cache
from outrider.llm.runner import Runner
from outrider.models.draft_source import HeadSource
from outrider.models.heads import BlockHead, StepHead
from outrider.ops.devices import using
from outrider.protocols import Taps

_ROWS = 128  # in one pass


class Text(NamedTuple):
    tokens: list[int]
    num_prompt_tokens: int


class Replay:
    def __init__(self, runner: Runner, texts: Sequence[Text], taps: Iterable[int]) -> None:
        self._runner, self._taps = runner, tuple(sorted(set(taps)))
        self._texts = [text for text in texts if len(text.tokens) > text.num_prompt_tokens + 1]
        self._longest = max((len(text.tokens) for text in self._texts), default=1)
        pages = _pages(self._longest)
        with torch.inference_mode(), using(runner.device):
            cache = Cache(runner.engine.ops, runner.cache_shape, len(pages))
            self._states = [torch.cat(list(self._read(text.tokens[:-2], cache, pages))) for text in self._texts]

    def hits(self, source: HeadSource) -> list[list[bool]]:
        """For each answer, whether the head's likeliest token is the one that came, from the second token on."""
        with using(self._runner.device):
            return self._hits(source)

    def _hits(self, source: HeadSource) -> list[list[bool]]:
        runner, engine = self._runner, self._runner.engine
        head = source.load(engine.ops, engine.model, runner.weight_type)
        pages = _pages(self._longest + (head.block_size if isinstance(head, BlockHead) else 0))
        cache = Cache(engine.ops, source.cache_shape(runner.cache_shape.dtype), len(pages))
        columns, hits = [self._taps.index(tap) for tap in source.taps], []
        with torch.inference_mode():
            for text, states in zip(self._texts, self._states, strict=True):
                if isinstance(head, BlockHead):
                    guesses = _block_guesses(head, text, states[:, columns], cache, pages)
                else:
                    guesses = _step_guesses(head, text, states[:, columns], cache, pages)
                guesses = guesses.cpu() if source.token_ids is None else source.token_ids[guesses.cpu()]
                hits.append((guesses == torch.tensor(text.tokens[text.num_prompt_tokens + 1 :])).tolist())
        return hits

    def _read(self, tokens: list[int], cache: Cache, pages: list[int]) -> Iterator[Tensor]:
        taps = Taps(self._taps, torch.empty(_ROWS, len(self._taps), self._runner.spec.hidden_size, device=cache.device))
        _, buffer = taps
        for start in range(0, len(tokens), _ROWS):
            rows = tokens[start : start + _ROWS]
            batch = Batch.build([(Tree.chain(rows), start, pages)], cache.device)
            self._runner.engine.model.forward(batch, cache, taps)
            yield buffer[: len(rows)].clone()


def _step_guesses(head: StepHead, text: Text, states: Tensor, cache: Cache, pages: list[int]) -> Tensor:
    guesses, slot = [], 1
    for chunk in states.split(_ROWS):
        batch = Batch.build(
            [Segment(Tree.chain(text.tokens[slot : slot + len(chunk)]), slot, pages, 0, 1)], cache.device
        )
        output = head.forward(batch, head.features(chunk), cache)[max(text.num_prompt_tokens - slot, 0) :]
        if len(output):
            guesses.append(head.logits(output).argmax(1))
        slot += len(chunk)
    return torch.cat(guesses)


def _block_guesses(head: BlockHead, text: Text, states: Tensor, cache: Cache, pages: list[int]) -> Tensor:
    for start in range(0, len(states), _ROWS):
        chunk = states[start : start + _ROWS]
        rows = Tree.chain(text.tokens[start : start + len(chunk)])
        head.store_context(chunk, Batch.build([Segment(rows, start, pages, 0, 0)], cache.device), cache)
    guesses = []
    # From the end, because a block overwrites the context after its anchor.
    for anchor in reversed(range(text.num_prompt_tokens, len(text.tokens) - 1)):
        block = Segment(Tree.chain(head.block(text.tokens[anchor])), anchor, pages, 0, 0)
        guesses.append(head.draft(Batch.build([block], cache.device), cache)[0][0].argmax())
    return torch.stack(guesses[::-1])


def _pages(num_slots: int) -> list[int]:
    return list(range(num_slots // PAGE_SIZE + 1))
