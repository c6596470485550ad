"""What a job asks of engines in other processes."""

from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation

Result_co = TypeVar("Result_co", covariant=True)
Result = TypeVar("Result")


class RowTask(Protocol[Result_co]):
    """The part of a job that needs the weights. It, its rows and their results can all be pickled."""

    def concurrency(self, llm: "LLMEngine") -> int:
        """How many rows this engine should hold at once."""

    def process(self, llm: "LLMEngine", index: int, row: Any) -> Generator["Generation", None, Result_co]:
        """Yields each generation that the row needs, and is resumed when that has finished."""


class Engines(Protocol):
    @property
    def seconds(self) -> float:
        """From when the first row entered an engine until the latest results came."""

    def map(
        self, work: RowTask[Result], rows: Mapping[int, Any]
    ) -> Generator[dict[int, Result | ValueError], None, None]:
        """Each row's result, or what is wrong with the row, exactly once and in any order."""
