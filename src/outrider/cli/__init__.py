"""The `outrider` command: argument parsing and display only.

Nothing here imports torch until a command has checked its options, so that help and mistakes come back at once.
"""

import sys
from collections.abc import Sequence

from outrider.interrupts import INTERRUPTED


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and raise `SystemExit` with its status."""
    try:
        from outrider.cli.commands import run

        run(arguments)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
