"""The commands, how torchrun's ranks join them, and how each kind of failure ends the process."""

import io
import math
import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from outrider import __version__
from outrider.cli import terminal
from outrider.cli.bench import bench
from outrider.cli.chat import chat
from outrider.cli.check import check
from outrider.cli.export import export
from outrider.cli.extract import extract
from outrider.cli.generate import generate
from outrider.cli.info import info
from outrider.cli.serve import serve
from outrider.cli.train import train
from outrider.config import checks
from outrider.config.engine_options import PARALLEL_SIZES

_FAILED, _USAGE_ERROR, _PIPE_CLOSED = 1, 2, 141

_MEASURING = ("bench", "check")


class _Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Group the flags by heading. Typer does so only through Rich, which would double the time of --help."""
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None)
                sections[heading or f"{parameter.param_type_name.capitalize()}s"].append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    def invoke(self, ctx: Any) -> Any:
        try:
            _join_torchrun_ranks(self.name, ctx.params)
            with terminal.showing_warnings():
                return super().invoke(ctx)
        except BrokenPipeError:
            _discard_output()
            raise typer.Exit(_PIPE_CLOSED) from None
        except ValueError as error:
            terminal.note(f"outrider: {error}")
            raise typer.Exit(_USAGE_ERROR) from None
        except MemoryError:
            terminal.note("outrider: out of memory; free some, use --quantization int8, or lower --max-num-seqs")
            raise typer.Exit(_FAILED) from None
        except OSError as error:  # such as a full disk, or a worker process that has died
            terminal.note(f"outrider: {error}")
            _discard_output()
            raise typer.Exit(_FAILED) from None


def _discard_output() -> None:
    """Point broken streams at /dev/null, or Python would print another error when it flushes them at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _show_version(wanted: bool) -> None:
    if wanted:
        terminal.write(f"outrider {__version__}\n")
        raise typer.Exit


def _outrider(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Speculative decoding for Hugging Face language models: the same text, faster."""


def run(arguments: Sequence[str] | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what the locale cannot
    app = typer.Typer(
        callback=_outrider,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for command in (generate, chat, serve, info, bench, check, extract, train, export):
        app.command(cls=_Command)(command)
    app(args=arguments, prog_name="outrider")


def _join_torchrun_ranks(command: str | None, values: Mapping[str, Any]) -> None:
    """Check the parallel sizes. Under torchrun only rank 0 returns; the others become its workers."""
    if not values.keys() >= set(PARALLEL_SIZES):
        return
    sizes = {name: 1 if values[name] is None else values[name] for name in PARALLEL_SIZES}
    num_ranks = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    try:
        _join(command, sizes, num_ranks)
    except ValueError:
        if num_ranks > 1 and os.environ.get("LOCAL_RANK", "0") != "0":
            # Only local rank 0 reports the mistake. If another rank failed first, torchrun could kill it too soon.
            raise typer.Exit from None
        raise


def _join(command: str | None, sizes: dict[str, int], num_ranks: int) -> None:
    if command in _MEASURING and sizes["data_parallel_size"] > 1:
        raise ValueError(f"{command} measures one engine, and --data-parallel-size starts several; leave it out")
    if num_ranks == 1:
        return
    size = math.prod(checks.integer(name, value, 1) for name, value in sizes.items())
    if size == 1:
        raise ValueError(
            f"each of torchrun's {num_ranks} ranks would do the whole job; give --data-parallel-size, "
            f"--tensor-parallel-size or --pipeline-parallel-size, so that they multiply to {num_ranks}"
        )
    from outrider.distributed.launcher import join_torchrun

    join_torchrun(size)
