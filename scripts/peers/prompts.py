"""The token ids that every engine is given. Nothing is tuned or warmed up on the benchmark's own rows."""

from itertools import chain, takewhile
from pathlib import Path

from outrider.jobs.bench.dataset import ARTICLE, WARM_UP, task_of
from outrider.models.checkpoint import Checkpoint
from outrider.text.conversation import encode_conversation
from outrider.text.prompt_files import read_prompts
from outrider.text.tokenizer import Tokenizer

Tokens = list[int]

NUM_BENCHMARK_ROWS = 48
_SHORT, _LONG = 128, 300  # tokens
_REQUEST = "\n\nThat was the last document. Now write one paragraph on each document, saying what it reports."


class Prompts:
    def __init__(self, path: Path, model: str) -> None:
        self._path, self._tokenizer = path, Tokenizer.load(Checkpoint.open(model).folder)
        # A drafter would know the answer to a repeated prompt by heart.
        rows = {tuple(self._chat(row.messages or row.text or "")): row for row in read_prompts(path)}
        self._all, self._rows = [list(tokens) for tokens in rows], list(rows.values())
        self._spare = range(NUM_BENCHMARK_ROWS, len(rows))
        self._streams: dict[str, Tokens] = {}
        self.benchmark = self._all[:NUM_BENCHMARK_ROWS]
        self.warm_up = self._chat(WARM_UP)

    def tuning(self) -> list[Tokens]:
        """A passage to draw on, then the first short prompts of two tasks: maths and chat, where the file has them."""
        short = [index for index in self._spare if len(self._all[index]) <= _SHORT]
        firsts = {task_of(self._rows[index]): index for index in reversed(short)}
        chosen = dict.fromkeys([*(firsts[task] for task in ("math_reasoning", "chat") if task in firsts), *short])
        others = self._enough([self._all[index] for index in chosen], 2, "short rows after the benchmark's")
        return [self._chat(f"Summarize: {ARTICLE}"), *others]

    def short(self, count: int, *, spare: bool = True) -> list[Tokens]:
        found = [tokens for tokens in self._all[NUM_BENCHMARK_ROWS if spare else 0 :] if len(tokens) <= _SHORT]
        return self._enough(found, count, "short rows after the benchmark's" if spare else "short rows")

    def long(self, count: int, length: int) -> list[Tokens]:
        """Prompts of exactly this length, which ask about documents. No two share a document."""
        found: list[Tokens] = []
        documents: list[str] = []
        for index in self._spare:
            if len(self._all[index]) < _LONG or len(found) == count:
                continue
            documents.append(f"Document {len(documents) + 1}:\n{self._text(index)}")
            if len(tokens := self._chat("\n\n".join(documents) + _REQUEST)) >= length:
                pairs = zip(reversed(tokens), reversed(self._chat("a" + _REQUEST)), strict=False)
                tail = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
                found.append(tokens[: length - tail] + tokens[-tail:])
                documents = []
        return self._enough(found, count, f"prompts of {length} tokens, made of long rows after the benchmark's,")

    def passages(self, count: int, length: int, model: str) -> list[Tokens]:
        """Stretches of the long rows in this model's tokens. With no chat template, they share no opening to cache."""
        if model not in self._streams:
            tokenizer = Tokenizer.load(Checkpoint.open(model).folder)
            texts = [self._text(index) for index in self._spare if len(self._all[index]) >= _LONG]
            self._streams[model] = list(chain.from_iterable(tokenizer.encode_batch(texts)))
        tokens = self._streams[model]
        found = [tokens[end - length : end] for end in range(length, len(tokens) + 1, length)]
        return self._enough(found, count, f"passages of {length} tokens, from long rows after the benchmark's,")

    def _text(self, index: int) -> str:
        row = self._rows[index]
        return (row.text or (row.messages or [])[-1]["content"]).removeprefix("Summarize: ")

    def _chat(self, prompt: str | list[dict]) -> Tokens:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return encode_conversation(self._tokenizer, messages)[0]

    def _enough(self, found: list[Tokens], count: int, what: str) -> list[Tokens]:
        if len(found) < count:
            raise ValueError(f"{count} {what} are needed, but {self._path} gives {len(found)}; use a longer file")
        return found[:count]
