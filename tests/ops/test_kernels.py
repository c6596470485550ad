"""This machine's kernel sets against their torch twins. test_emulated_kernels.py runs the classes on the others."""

import pytest
import torch
from scipy.stats import chisquare
from support.block_checks import TestBlockTypes  # noqa: F401
from support.kernel_checks import (  # noqa: F401
    KERNEL_SETS,
    Filters,
    TestAttention,
    TestCache,
    TestLinear,
    TestLongContexts,
    TestSampling,
    TestTopTokens,
    repeatable,
)
from support.layer_checks import TestExperts, TestRecurrent, TestRowwise  # noqa: F401

from outrider.ops import kernel_sets
from outrider.ops.cpu import CpuOps


@pytest.fixture(scope="module", params=KERNEL_SETS)
def ops(request):
    return CpuOps(request.param, kernel_sets()[request.param])


@pytest.mark.slow
@pytest.mark.parametrize("varying", ["key", "position"])
@pytest.mark.parametrize(
    ("filters", "num_kept"),
    [(Filters(0.8), 37), (Filters(2, top_k=9), 9), (Filters(top_p=0.7), 12), (Filters(min_p=0.25), 14)],
    ids=str,
)
def test_samples_fit_the_exact_distribution(ops, filters, num_kept, varying):
    ranks, count = torch.randperm(37), 10_000
    logits = ranks * -0.1 - (ranks >= 30) * 0.5
    probs = (logits.double() / filters.temperature).softmax(0)[ranks < num_kept]
    seeds = [(draw, 5) if varying == "key" else (5, draw) for draw in range(count)]
    seen = torch.tensor([ops.sample(logits, filters, *seed) for seed in seeds]).bincount(minlength=37)
    assert not seen[ranks >= num_kept].any()
    assert chisquare(seen[ranks < num_kept], probs / probs.sum() * count).pvalue > 1e-3
