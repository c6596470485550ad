"""The time of a whole pass by its number of tree rows, which decides how much speculation can gain."""

import statistics
from collections.abc import Callable
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import torch

from outrider.batch import Batch, Tree
from outrider.engine.scheduler import pages_for
from outrider.jobs.bench.machine import Machine
from outrider.jobs.bench.prompts import ARTICLE
from outrider.llm.runner import Runner

ROW_COUNTS = (1, 2, 4, 6, 8, 12, 16, 24, 32)
NUM_CONTEXT_TOKENS = 500

_LENGTH = NUM_CONTEXT_TOKENS + max(ROW_COUNTS)
_NUM_ROUNDS = 15


def check_row_costs(runner: Runner) -> None:
    if runner.max_model_len < _LENGTH:
        raise ValueError(
            f"--row-costs needs a context of {_LENGTH} tokens, but max_model_len is {runner.max_model_len}; "
            "raise it, or use a model with more positions"
        )


def measure_row_costs(runner: Runner, progress: Callable[[int, int], None]) -> dict[str, Any]:
    """Each round times every size once, and a ratio is the median over rounds, so that drift cancels."""
    machine, pool = Machine(runner), runner.engine.scheduler.pool
    tokens = list(islice(cycle(runner.tokenizer.encode(ARTICLE)), _LENGTH))
    context, drafts = tokens[:NUM_CONTEXT_TOKENS], tokens[NUM_CONTEXT_TOKENS:]
    trees = [Tree(drafts[:rows], [(node - 1) // 2 for node in range(rows)], [1.0] * rows) for rows in ROW_COUNTS]
    pages = [pool.take() for _ in range(pages_for(_LENGTH))]
    rounds: list[dict[int, float]] = []
    try:
        progress(0, _NUM_ROUNDS)
        _prefill(runner, context, pages)
        for turn in range(_NUM_ROUNDS + 1):
            machine.sample()
            _time_pass(runner, trees[0], pages)  # sampling empties the caches, which would slow the first size alone
            rounds.append({len(tree): _time_pass(runner, tree, pages) for tree in trees[:: -1 if turn % 2 else 1]})
            progress(turn, _NUM_ROUNDS)
    finally:
        pool.release(pages)
    return machine.report("row_costs") | {"num_context_tokens": len(context), "passes": summarise_rounds(rounds[1:])}


def summarise_rounds(rounds: list[dict[int, float]]) -> list[dict[str, float]]:
    """From each round's seconds by number of rows."""
    return [
        {
            "rows": rows,
            "seconds": statistics.median(seconds[rows] for seconds in rounds),
            "ratio": statistics.median(seconds[rows] / seconds[1] for seconds in rounds),
        }
        for rows in sorted(rounds[0])
    ]


@torch.inference_mode()
def _prefill(runner: Runner, tokens: list[int], pages: list[int]) -> None:
    engine, chunk = runner.engine, runner.options.max_num_batched_tokens
    for start in range(0, len(tokens), chunk):
        engine.model.forward(Batch.build([(Tree.chain(tokens[start : start + chunk]), start, pages)]), engine.cache)


@torch.inference_mode()
def _time_pass(runner: Runner, tree: Tree, pages: list[int]) -> float:
    engine, batch = runner.engine, Batch.build([(tree, NUM_CONTEXT_TOKENS, pages)])
    started = perf_counter()
    engine.model.logits(engine.model.forward(batch, engine.cache))
    return perf_counter() - started
