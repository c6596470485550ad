"""The text that a run learns from: answers that are given, stored, or written now."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from math import inf
from time import perf_counter
from typing import Protocol

from outrider.config import SamplingParams
from outrider.jobs.train.corpus import Corpus
from outrider.jobs.train.features import FeatureCache
from outrider.jobs.train.questions import Question, invented_questions, read_rows, warn_of_failures
from outrider.jobs.train.ranks import Ranks
from outrider.jobs.train.recipe import Order
from outrider.jobs.train.store import Sample
from outrider.jobs.train.workspace import Workspace
from outrider.jobs.train.writer import Writer
from outrider.llm.runner import Runner
from outrider.text.prompt_files import PromptRow

_SHARD_SAMPLES, _SHARD_SECONDS = 256, 10
_EPOCHS = 3  # sets the number of answers for a run that counts steps
_LEAST_ANSWERS = 4  # written however short the time


class Watcher(Protocol):
    def show(self, stage: str, fraction: float, detail: str) -> None: ...

    def interrupted(self) -> bool:
        """If so, the job saves its work and raises `KeyboardInterrupt`."""


class Answers:
    """Checks the rows when it is made, which needs no weights."""

    def __init__(self, runner: Runner, order: Order, rows: Sequence[PromptRow], ranks: Ranks, work: Workspace) -> None:
        self._runner, self._order, self._rows, self._ranks, self._work = runner, order, rows, ranks, work
        self._questions, self._given = read_rows(runner, order, rows)
        if not (order.recipe.generate_share or self._given or work.store.folder.is_dir()):
            raise ValueError("generate_share 0 leaves nothing to learn from; give --answers or --keep-answers")
        if not rows:
            order.template.prepare(runner, "Hello", SamplingParams())
            next(invented_questions(runner, order))

    def write(self, features: FeatureCache | None, watcher: Watcher) -> None:
        order, ranks, work = self._order, self._ranks, self._work
        shards = ranks.agree(work.store.shards() if ranks.leads else [])
        # What failed is asked again, since the cause may have been a limit on memory or length that is now gone.
        known = {key for key, sample in work.store.read(shards).items() if sample.failure is None}
        questions, total = self._unanswered(known)
        budget = (order.seconds or inf) * (order.recipe.generate_share if features else 1)
        origin = saved = perf_counter()
        origin -= work.writing_seconds
        waiting: list[Sample] = []
        count = tokens = 0

        def flush() -> None:
            if waiting:
                work.store.add(waiting)
                waiting.clear()
            work.writing_seconds = perf_counter() - origin
            if ranks.leads:
                work.save()

        writer = Writer(self._runner, order, features)
        with ExitStack() as stack:
            stack.callback(flush)  # however the loop ends
            steps = stack.enter_context(closing(writer.run(questions, origin + budget, _LEAST_ANSWERS - len(known))))
            for finished in steps:
                waiting += finished
                count, tokens = count + len(finished), tokens + sum(sample.num_labels for sample in finished)
                fraction = max((perf_counter() - origin) / budget, count / max(total, 1))
                watcher.show("Writing answers", min(fraction, 1), f"{tokens:,} tokens")
                if watcher.interrupted():
                    raise KeyboardInterrupt
                if len(waiting) >= _SHARD_SAMPLES or perf_counter() - saved > _SHARD_SECONDS:
                    flush()
                    saved = perf_counter()
        ranks.agree(None)
        work.shards, work.writing_seconds = ranks.agree(
            (work.store.shards() if ranks.leads else [], work.writing_seconds)
        )
        self.corpus()  # a run that has nothing to learn from is not recorded as having its answers
        if ranks.leads:
            work.save()

    def corpus(self, warns: bool = False) -> Corpus:
        stored = self._work.store.read(self._work.shards or ())
        if self._order.prompts is not None:
            stored = {question.key: stored[question.key] for question in self._questions if question.key in stored}
        if warns:
            warn_of_failures(stored.values(), self._order, self._rows)
        return Corpus([*stored.values(), *self._given], self._order.seed)

    def _unanswered(self, known: set[str]) -> tuple[Iterator[Question], float]:
        """This rank's questions, and how many they are."""
        order, ranks, limit = self._order, self._ranks, self._order.recipe.num_answers
        if not order.recipe.generate_share:
            return iter(()), 0
        if limit is None and order.steps is not None:
            tokens = order.steps * (order.recipe.sized(self._runner.spec.hidden_size, 0).batch_tokens or 1) / _EPOCHS
            limit = max(round(tokens / order.recipe.max_tokens), _LEAST_ANSWERS)
        if order.prompts is None and limit is None:
            own = islice(invented_questions(self._runner, order), ranks.rank, None, ranks.size)
            return (question for question in own if question.key not in known), inf
        source = self._questions if order.prompts else invented_questions(self._runner, order)
        left = [question for question in islice(source, limit) if question.key not in known][ranks.rank :: ranks.size]
        return iter(left), len(left)
