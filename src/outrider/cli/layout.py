"""What the flags for several processes mean for a command as a whole."""

import math
import os
from collections.abc import Mapping
from typing import Any

import typer

from outrider.config import checks
from outrider.config.engine import PARALLEL_SIZES

_MEASURING = ("bench", "check")


def settle_layout(command: str | None, values: Mapping[str, Any]) -> None:
    """Under torchrun this returns only on rank 0, so the others read, print and write nothing."""
    if not values.keys() >= set(PARALLEL_SIZES):
        return
    sizes = {name: 1 if values[name] is None else values[name] for name in PARALLEL_SIZES}
    num_ranks = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    try:
        _join(command, sizes, num_ranks)
    except ValueError:
        if num_ranks > 1 and os.environ.get("LOCAL_RANK", "0") != "0":
            # Quietly and with success, or torchrun could end the rank that reports the mistake before it does.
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
    from outrider.parallel import join_torchrun

    join_torchrun(size)
