"""`outrider train`, and the display of its progress."""

import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from outrider.cli import terminal
from outrider.cli.flags import (
    SAMPLING_FLAGS,
    ChatTemplateKwargs,
    Encoding,
    Flags,
    Model,
    NoThink,
    Raw,
    System,
    check_encoding_applies,
    with_shared_flags,
)
from outrider.cli.startup import load_weights, open_llm_engine
from outrider.config import EngineOptions
from outrider.config.engine_options import PARALLEL_SIZES
from outrider.interrupts import deferred_interrupt, exit_on_interrupt
from outrider.jobs.prompts import Template
from outrider.jobs.train.recipe import Recipe, TrainOptions
from outrider.text.prompt_files import read_prompts

_REDRAW_SECONDS = 0.2

_DRAFTING = ("drafter", "num_speculative_tokens", "speculative_token_tree", "speculative_config")
_PARALLEL = (*PARALLEL_SIZES, "draft_tensor_parallel_size")
_HELPS = {
    "device": "Where the target runs and the head trains: auto, cpu, cuda or cuda:N.",
    "gpu_memory_utilization": "Share of the GPU's memory for the target (0.5). The head trains in the rest.",
}


class ProgressDisplay:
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


def _option(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


@with_shared_flags(without=(*SAMPLING_FLAGS, *_DRAFTING, *_PARALLEL), helps=_HELPS)
def train(
    model: Model,
    *,
    output: Annotated[Path, _option("DIR", "Where the drafter goes. The same command resumes a run there.")],
    prompts: Annotated[Path | None, _option("FILE", "Prompts or conversations. Else the model invents them.")] = None,
    keep_answers: Annotated[bool, _option(None, "Learn from the file's own answers.", "--keep-answers")] = False,
    minutes: Annotated[float | None, _option("N", "Time for writing answers and training (10).")] = None,
    steps: Annotated[int | None, _option("N", "Train this many steps instead, repeatably.")] = None,
    start_from: Annotated[str | None, _option("DRAFTER", "Fine-tune this EAGLE-3 head.", "--from")] = None,
    method: Annotated[str, _option("NAME", "eagle3 (the default), or lookup for a phrase prior.")] = "eagle3",
    answers: Annotated[Path | None, _option("DIR", "Use, and add to, the answers of the run in this folder.")] = None,
    disk_budget: Annotated[
        float, _option("GB", "Most disk for the target's features (20).")
    ] = TrainOptions.disk_budget,
    recipe: Annotated[str, _option("JSON", """Sizes and training settings, as in '{"depth": 2}'.""")] = "{}",
    seed: Annotated[int, _option("N", "Seeds the first weights and the order of training (0).")] = 0,
    restart: Annotated[bool, _option(None, "Discard the run in DIR, but for its answers.", "--restart")] = False,
    no_speed: Annotated[bool, _option(None, "Skip the final timing.", "--no-speed")] = False,
    raw: Raw = False,
    system: System = None,
    no_think: NoThink = False,
    chat_template_kwargs: ChatTemplateKwargs = None,
    encoding: Encoding = None,
    flags: Flags,
) -> None:
    """Train a drafter for a model.

    The model writes answers, and an EAGLE-3 head learns to foretell them. DIR is then a valid --drafter.
    """
    check_encoding_applies(encoding, prompts)
    options = TrainOptions(
        output=output,
        method=method,
        prompts=prompts,
        keep_answers=keep_answers,
        template=Template.from_flags(raw, system, no_think, chat_template_kwargs),
        minutes=minutes,
        steps=steps,
        start_from=start_from,
        answers=answers,
        disk_budget=disk_budget,
        recipe=Recipe.from_json(recipe),
        seed=seed,
        restart=restart,
        speed=not no_speed,
    )
    _run(flags.engine_options(model, drafter="none"), options, encoding)


def _run(engine_options: EngineOptions, options: TrainOptions, encoding: str | None) -> None:
    prompts = options.prompts
    rows = [] if prompts is None else read_prompts(prompts, keep_answers=options.keep_answers, encoding=encoding)
    with exit_on_interrupt():
        from outrider.jobs.train.job import TrainJob
        from outrider.jobs.train.ranks import join_ranks, with_own_device
        from outrider.jobs.train.report import NUM_ENGINES, advice, try_drafter, write_card
        from outrider.llm import progress_bar
    gc.freeze()  # Garbage collection over the imports' objects would stall a timed step.

    llm = open_llm_engine(with_own_device(engine_options))
    options.template.check(llm)
    llm.share_gpu(NUM_ENGINES if options.speed else 1)
    with ExitStack() as stack:
        with join_ranks(llm.device) as ranks:
            job = TrainJob(llm, options, rows, ranks)
            ranks.barrier()  # every rank reads the folder before the leader changes it
            if ranks.is_leader:
                stack.enter_context(job.workspace.held())
            load_weights(llm)
            try:
                with (
                    deferred_interrupt() as pressed,
                    closing(ProgressDisplay(pressed.is_set, ranks.is_leader)) as display,
                ):
                    report, held_out = job.run(display)
            except KeyboardInterrupt:
                if ranks.is_leader:
                    terminal.note(f"Stopped. Repeat the command{' without --restart' * options.restart} to resume.")
                raise
        if not ranks.is_leader:
            return
        try:
            if options.speed:
                with progress_bar("Timing") as progress:
                    report["trial"] = try_drafter(llm, options.output, held_out, progress)
        finally:  # The drafter is finished, so its card is written even if the timing fails.
            terminal.write(write_card(options.output, llm, report))
    terminal.note(advice(report, options.output))
