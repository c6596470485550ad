"""The two stages of starting an engine. Commands check their prompts between them."""

import gc
import sys
from typing import TYPE_CHECKING

from outrider.cli.interrupts import exit_on_interrupt
from outrider.config import EngineOptions

if TYPE_CHECKING:
    from outrider.llm.runner import Runner


def open_runner(options: EngineOptions) -> "Runner":
    """Import the engine, and read everything but the weights."""
    if "torch" not in sys.modules:
        # The imports make many objects that all stay. Collecting among them slows start-up, and later stalls a step.
        gc.disable()
        try:
            with exit_on_interrupt():
                import outrider.llm.layouts  # noqa: F401
        finally:
            gc.freeze()
            gc.enable()
    from outrider.llm import layouts

    return layouts.open_runner(options)


def load_weights(runner: "Runner") -> None:
    from outrider.llm.progress import progress_bar

    with progress_bar("Loading") as progress:
        runner.load(progress)
