"""The commands, and how each kind of failure ends the process."""

import io
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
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
from outrider.cli.layout import settle_layout
from outrider.cli.serve import serve
from outrider.cli.train import train

_FAILED, _MISTAKE, _PIPE_CLOSED = 1, 2, 141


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
            settle_layout(self.name, ctx.params)
            with terminal.showing_warnings():
                return super().invoke(ctx)
        except BrokenPipeError:
            _discard_output()
            raise typer.Exit(_PIPE_CLOSED) from None
        except ValueError as error:
            terminal.note(f"outrider: {error}")
            raise typer.Exit(_MISTAKE) from None
        except MemoryError:
            terminal.note("outrider: out of memory; free some, use --quantization int8, or lower --max-num-seqs")
            raise typer.Exit(_FAILED) from None
        except OSError as error:  # such as a full disk, or a worker process that has died
            terminal.note(f"outrider: {error}")
            _discard_output()
            raise typer.Exit(_FAILED) from None


def _discard_output() -> None:
    """Keep Python from failing again, aloud, when it flushes a broken stream at exit."""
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
    for command in (generate, chat, serve, bench, check, extract, train, export):
        app.command(cls=_Command)(command)
    app(args=arguments, prog_name="outrider")
