"""A small model that drafts text, and so serves a target of any tokenizer.

It grows a tree of its own tokens, and each path of that spells some bytes. A target token's probability is that of the
paths whose bytes the target's tokenizer would start with it. Where the drafter needs several tokens to spell one of the
target's, the first estimate names only its beginning, and the pass that expands that one revises it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor

from outrider.batch import Batch, Segment
from outrider.drafters.draft_model import PrunedLmHead
from outrider.drafters.draft_probs import NEARLY_GREEDY, DraftPath, DraftProbs, with_noise
from outrider.drafters.learned import SHORT_BACKLOG, ExpandRequest, LearnedDrafter
from outrider.drafters.text_cache import MAX_ROWS, Bridge, DraftText, Row
from outrider.interfaces import Model, RequestView
from outrider.kv_cache import KvCache, PagePool
from outrider.ops import Ops

_CHUNK_ROWS = 256  # in one pass of catching up
_TOP_K, _SAMPLED_TOP_K = 8, 20  # of the drafter's tokens at each row
_MOST_BACK = 3  # A longer token may start this many tokens before the end of the text.
_MIN_EXTENDED = 0.02  # the probability from which a path is followed, to see whether the target's token goes on
_MIN_COVERED = 0.8  # A node needs no row if so much of its probability lies inside tokens that are already known.


class UniversalDrafter(LearnedDrafter):
    expands = "subtree"
    infers_nodes = True
    uses_target_pages = False

    def __init__(
        self,
        name: str,
        ops: Ops,
        model: Model,
        pruned_head: PrunedLmHead | None,
        cache: KvCache,
        bridge: Bridge,
        max_positions: int,
    ) -> None:
        super().__init__(name, model.streamed_bytes - (pruned_head.saved_bytes if pruned_head else 0), cache)
        self._ops, self._model, self._pruned_head, self._bridge = ops, model, pruned_head, bridge
        self._max_positions, self._pool = max_positions, PagePool(cache.num_pages, cache.num_pages // 4)
        self._texts: dict[int, DraftText] = {}

    def max_nodes(self, request: RequestView) -> int:
        return MAX_ROWS if self._text(request).reserve() else 0

    def backlog(self, request: RequestView) -> int:
        return self._text(request).backlog

    def catch_up(self, request: RequestView) -> None:
        text = self._text(request)
        while text.backlog > SHORT_BACKLOG:
            with self._dropped_if_interrupted([request]):
                self._forward([text.settled_chunk(_CHUNK_ROWS)])
                text.publish()

    def expand(self, work: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        with self._dropped_if_interrupted([request for request, _ in work]):
            for request, nodes in work:
                for path in nodes:
                    (text := self._text(request)).add(self._pieces(text, path))
            if due := [
                (request, text) for request, _ in work if (text := self._text(request)).num_run < len(text.rows)
            ]:
                self._run(due)
        return [[self._probs(request, path, count) or {} for path in nodes] for request, nodes in work]

    def without_pass(self, request: RequestView, path: DraftPath, count: int) -> DraftProbs | None:
        return self._probs(request, path, count) if request.id in self._texts else None

    def release(self, request: RequestView) -> None:
        if (text := self._texts.pop(request.id, None)) is not None:
            text.release()
        if self._pruned_head is not None:
            self._pruned_head.release(request)

    @contextmanager
    def _dropped_if_interrupted(self, requests: Sequence[RequestView]) -> Iterator[None]:
        """Ctrl-C could leave slots that count as written and are not."""
        try:
            yield
        except BaseException:
            for request in requests:
                self.release(request)
            raise

    def _text(self, request: RequestView) -> DraftText:
        if (text := self._texts.get(request.id)) is None:
            text = DraftText(request, self._bridge, self.cache, self._pool, self._max_positions)
            self._texts[request.id] = text
        text.read(request)
        return text

    def _forward(self, segments: Sequence[Segment]) -> Tensor:
        batch = Batch.build(segments, self.cache.device)
        batch.tokens.clamp_(max=self._model.vocab_size - 1)
        batch.positions.clamp_(max=self._max_positions - 1)
        return self._model.forward(batch, self.cache)

    def _run(self, due: Sequence[tuple[RequestView, DraftText]]) -> None:
        """Run each text's new rows, and note the likeliest tokens after those from its last settled token on."""
        texts = [text for _, text in due]
        hidden = self._forward([text.segment() for text in texts]).split([len(t.rows) - t.num_run for t in texts])
        wanted = [text.rows[max(text.num_run, text.anchor) :] for text in texts]
        sizes = list(map(len, wanted))
        states = torch.cat([own[len(own) - size :] for own, size in zip(hidden, sizes, strict=True)])
        outputs: Sequence[tuple[Tensor, Tensor | None]]
        if self._pruned_head is None:
            outputs = [(logits, None) for logits in self._model.logits(states).split(sizes)]
        else:
            outputs = self._pruned_head.logits(states, sizes, texts)
        for (request, text), rows, (logits, token_ids) in zip(due, wanted, outputs, strict=True):
            sampled = (temperature := request.params.temperature) > NEARLY_GREEDY
            count = min(_SAMPLED_TOP_K if sampled else _TOP_K, logits.shape[1])
            top = self._ops.top_tokens(logits / temperature if sampled else logits.contiguous(), count)
            tokens = top.tokens if token_ids is None else token_ids[top.tokens]
            for row, ids, logprobs in zip(rows, tokens.tolist(), top.logprobs.tolist(), strict=True):
                row.top = {
                    token: math.exp(value) for token, value in zip(ids, logprobs, strict=True) if -30 < value < 1
                }
            text.num_run = len(text.rows)

    def _pieces(self, text: DraftText, path: DraftPath) -> Sequence[int]:
        return self._bridge.draft.split(text.tail + b"".join(map(self._bridge.target.bytes_of, path)))

    def _probs(self, request: RequestView, path: DraftPath, count: int) -> DraftProbs | None:
        """The target's likeliest tokens after a node, or None if that takes a row that has not run."""
        text, bytes_of = self._text(request), self._bridge.draft.bytes_of
        last, pieces = path[-1] if path else request.tokens[-1], self._pieces(text, path)
        if path and last in request.stop_tokens:
            return {}
        probs: DraftProbs = {}
        row, weight, total = text.rows[text.anchor] if text.anchor < text.num_run else None, 1.0, 0.0
        for index, piece in enumerate(pieces):
            if row is None or not row.top:
                return None
            if index >= len(pieces) - _MOST_BACK:  # The text may end inside one of the drafter's tokens.
                known = b"".join(map(bytes_of, pieces[index:]))
                for token, prob in row.top.items():
                    if (data := bytes_of(token)).startswith(known) and data != known and token not in self._bridge.ends:
                        total += self._add(probs, last, data[len(known) :], weight * prob, row.children.get(token))
                weight *= row.top.get(piece) or 0.3 * min(row.top.values())
            row = row.children.get(piece)
        if row is not None and row.top:
            total += weight * max(1 - sum(row.top.values()), 0)
            for token, prob in row.top.items():
                if (end := self._bridge.ends.get(token)) is not None:
                    probs[end], total = probs.get(end, 0.0) + weight * prob, total + weight * prob
                else:
                    total += self._add(probs, last, bytes_of(token), weight * prob, row.children.get(token))
        elif total <= _MIN_COVERED * (total := total + weight):
            return None
        ranked = {token: probs[token] / total for token in sorted(probs, key=probs.__getitem__, reverse=True)}
        if request.params.temperature > NEARLY_GREEDY and ranked:
            return with_noise(ranked, request, len(request.tokens) + len(path), count)
        return dict(islice(ranked.items(), count))

    def _add(self, probs: DraftProbs, last: int, data: bytes, prob: float, row: Row | None) -> float:
        """Share out the probability of these bytes, after which the drafter is at `row`. Returns what is possible."""
        if (token := self._next_token(last, data)) is None:
            return 0.0
        left, possible = prob, 0.0
        for piece, share in row.top.items() if row is not None and prob >= _MIN_EXTENDED else ():
            more = self._bridge.draft.bytes_of(piece)
            may_join = (not more.startswith(b" ") or data.isspace()) and piece not in self._bridge.ends
            if may_join and share >= _MIN_EXTENDED and self._next_token(last, data + more) != token:
                possible += self._add(probs, last, data + more, prob * share, row and row.children.get(piece))
                left -= prob * share
        if left > 0:
            probs[token] = probs.get(token, 0.0) + left
        return possible + max(left, 0)

    def _next_token(self, last: int, data: bytes) -> int | None:
        """The first of the target's tokens for these bytes. None if it would have made them part of its `last`."""
        target = self._bridge.target
        if not data.startswith(b" ") or target.bytes_of(last).isspace():
            if len(tokens := target.split(target.bytes_of(last) + data)) > 1 and tokens[0] == last:
                return tokens[1]
            if tokens and len(target.bytes_of(tokens[0])) > len(target.bytes_of(last)):
                return None
        return next(iter(target.split(data)), None)
