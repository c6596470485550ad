"""Acceptance by depth, counted from traced chains."""

from collections.abc import Iterator, Sequence
from typing import Any

from outrider.jobs.bench.figures import loops, quotient
from outrider.results import CompletionOutput


def count_acceptance(outputs: Sequence[CompletionOutput], chain: int) -> dict[str, Any]:
    steps = [step for output in outputs for step in _steps(output)]
    depths = []
    for depth in range(1, chain + 1):
        kept = [accepted for proposed, accepted in steps if proposed >= depth]
        reached, accepted = sum(count >= depth - 1 for count in kept), sum(count >= depth for count in kept)
        counts = {"depth": depth, "proposed": len(kept), "reached": reached, "accepted": accepted}
        rates = {"conditional": quotient(accepted, reached), "cumulative": quotient(accepted, len(kept))}
        depths.append(counts | rates)
    return {
        "num_steps": len(steps),
        "num_looping": sum(loops(output.token_ids) for output in outputs),
        "tokens_per_step": quotient(sum(len(output.token_ids) - 1 for output in outputs), len(steps)),
        "depths": depths,
    }


def first_draft_hits(output: CompletionOutput) -> list[bool]:
    return [accepted > 0 for proposed, accepted in _steps(output) if proposed]


def _steps(output: CompletionOutput) -> Iterator[tuple[int, int]]:
    """Drafts proposed and accepted. Those after a draft that ended the answer were neither right nor wrong."""
    left = len(output.token_ids) - 1
    for step in output.steps or ():
        accepted = min(len(step.accepted), left)
        yield accepted if accepted == left else len(step.tokens) - 1, accepted
        left -= accepted + 1
