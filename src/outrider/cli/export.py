"""`outrider export`"""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import terminal
from outrider.interrupts import exit_on_interrupt


def export(
    drafter: Annotated[str, typer.Argument(metavar="DRAFTER", help="An EAGLE-3 head's folder or Hub id.")],
    *,
    layout: Annotated[str, typer.Option("--format", metavar="NAME", help="speculators (for vLLM), sglang or eagle.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="The target, if not the one that the head records.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with the target.")
    ] = False,
) -> None:
    """Write a head in another engine's layout."""
    with exit_on_interrupt():
        from outrider.jobs.export_job import export_head

    export_head(drafter, layout, output, model, trust_remote_code=trust_remote_code)
    terminal.note(f"Wrote {output} in the {layout} layout.")
