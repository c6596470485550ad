"""The progress of `outrider train`."""

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from outrider.cli import terminal

_REDRAW_SECONDS = 0.2


class Display:
    """A bar on a terminal, and elsewhere a line for each tenth of a stage."""

    def __init__(self, interrupted: Callable[[], bool], visible: bool) -> None:
        self.interrupted, self._visible = interrupted, visible
        self._bar: Any = None
        self._logged, self._drawn = ("", 0), 0.0

    def show(self, stage: str, fraction: float, detail: str) -> None:
        if not self._visible:
            return
        if not sys.stderr.isatty():
            if self._logged != (mark := (stage, int(fraction * 10))):
                self._logged = mark
                terminal.note(f"{stage}, {fraction:.0%}: {detail}")
        elif perf_counter() - self._drawn > _REDRAW_SECONDS:
            self._bar = self._bar or _open_bar()
            self._bar.update(0, description=stage, completed=fraction, detail=detail, refresh=True)
            self._drawn = perf_counter()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _open_bar() -> Any:
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(20), progress.TaskProgressColumn(), "{task.fields[detail]}")
    bar = progress.Progress(
        "{task.description}", *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    )
    bar.add_task("", total=1, detail="")
    bar.start()
    return bar
