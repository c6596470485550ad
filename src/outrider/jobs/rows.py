"""Running a job's rows on an engine. A `RowTask` says what one row needs, and `run_rows` drives many at once."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation

Key = TypeVar("Key")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

# One row under way. It yields each generation that it needs, is resumed when that has finished, and returns its result.
RowSteps = Generator["Generation", None, Result]


class RowTask(Protocol[Result_co]):
    """The part of a job that needs the weights. It, its rows and their results are pickled for remote engines."""

    def concurrency(self, llm: "LLMEngine") -> int:
        """How many rows this engine should hold at once."""

    def process(self, llm: "LLMEngine", index: int, row: Any) -> RowSteps[Result_co]:
        """Start one row."""


class RemoteEngines(Protocol):
    """Engines on a cluster, each of which calls `run_rows` on its share of the rows."""

    @property
    def seconds(self) -> float:
        """The time from when the first row entered an engine until the latest results came."""

    def map(
        self, task: RowTask[Result], rows: Mapping[int, Any]
    ) -> Generator[dict[int, Result | ValueError], None, None]:
        """Yield each row's result, or what is wrong with the row, exactly once and in any order."""


def run_rows(
    llm: "LLMEngine", rows: Iterator[tuple[Key, RowSteps[Result]] | None], concurrency: int
) -> Generator[dict[Key, Result | ValueError], None, None]:
    """Keep up to `concurrency` rows in the engine, and yield after each step the results or errors of those that ended.

    `rows` may give None if no row is ready yet. The run ends when no row is ready or under way. Closing the generator
    aborts the rows that are under way.
    """
    from outrider.llm.llm_engine import SyncClient  # It imports torch.

    active: dict[Generation, tuple[Key, RowSteps[Result]]] = {}
    results: dict[Key, Result | ValueError] = {}

    def advance(key: Key, steps: RowSteps[Result]) -> "Generation | None":
        try:
            client.submit(generation := next(steps))
            active[generation] = key, steps
            return generation
        except StopIteration as end:
            results[key] = end.value
        except ValueError as error:
            results[key] = ValueError(str(error))  # A new one, as the traceback would keep the row's tensors alive.
        return None

    def step() -> set["Generation"]:
        """Run one step, and return the generations that rows went on to."""
        return {later for finished in client.poll().finished if (later := advance(*active.pop(finished)))}

    with closing(SyncClient(llm)) as client:
        while True:
            while len(active) < concurrency and (row := next(rows, None)):
                advance(*row)
            if not active and not results:
                return
            # Callers stop at a yield. Rows that are past their first generation end before it, so that work is kept.
            follow_ups = step() if active else set()
            while follow_ups:
                follow_ups = (follow_ups | step()) & active.keys()
            yield results
            results = {}
