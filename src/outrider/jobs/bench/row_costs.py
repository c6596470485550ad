"""The time of a whole pass by its number of tree rows, which decides how much speculation can gain."""

import statistics
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import torch

from outrider.batch import Batch, Segment, Tree
from outrider.engine.scheduler import pages_for
from outrider.jobs.bench.machine import Machine
from outrider.jobs.bench.prompts import ARTICLE
from outrider.llm.runner import Runner
from outrider.ops.devices import synchronize, using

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


def measure_row_costs(
    runner: Runner, progress: Callable[[int, int], None], row_counts: Sequence[int] = ROW_COUNTS
) -> dict[str, Any]:
    """Each round times every size once, and a ratio is the median over rounds, so that drift cancels."""
    machine, pool = Machine(runner), runner.engine.scheduler.pool
    tokens = list(islice(cycle(runner.tokenizer.encode(ARTICLE)), NUM_CONTEXT_TOKENS + max(row_counts)))
    context, drafts = tokens[:NUM_CONTEXT_TOKENS], tokens[NUM_CONTEXT_TOKENS:]
    trees = [Tree(drafts[:rows], [(node - 1) // 2 for node in range(rows)], [1.0] * rows) for rows in row_counts]
    pages = [pool.take() for _ in range(pages_for(len(tokens)))]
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
    with using(runner.device):
        for start in range(0, len(tokens), chunk):
            batch = Batch.build([(Tree.chain(tokens[start : start + chunk]), start, pages)], runner.device)
            engine.model.forward(batch, engine.cache)


@torch.inference_mode()
def _time_pass(runner: Runner, tree: Tree, pages: list[int]) -> float:
    """As a step would run it: on a GPU, padded and in a graph."""
    engine, segment = runner.engine, Segment(tree, NUM_CONTEXT_TOKENS, pages)
    verifier = getattr(engine, "verifier", None)
    with using(runner.device):
        if verifier is not None and verifier.captures and len(tree) <= verifier.buckets[-1]:
            from outrider.engine.verifier import Entry

            verifier.load([Entry(segment, len(tree))])
            return _seconds(runner, verifier.run)
        batch = Batch.build([segment], runner.device)
        return _seconds(runner, lambda: engine.model.logits(engine.model.forward(batch, engine.cache)))


def _seconds(runner: Runner, run: Callable[[], object]) -> float:
    synchronize(runner.device)
    started = perf_counter()
    run()
    synchronize(runner.device)
    return perf_counter() - started
