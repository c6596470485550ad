"""Parallel layouts on simulated GPUs, which proves placement and the handling of NCCL's errors, and no more."""

import os
from contextlib import closing

import pytest
import torch
from support.internals import leader_of, llm_engine_of
from support.scripted import BUSH, FEW, greedy, token_ids, total
from support.sharded import LAYOUTS, PROMPTS
from support.simulated_nccl import simulated_ranks
from support.tiny import make_model
from support.tiny_heads import make_head

from outrider import LLM
from outrider.distributed import launcher
from outrider.distributed.launcher import first_gpu

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]


@pytest.mark.parametrize(("layout", "group"), [("tensor", "tp_group"), ("pipeline", "pp_group")])
def test_ranks_keep_to_their_gpus_and_no_token_comes_of_an_aborted_collective(tmp_path, monkeypatch, layout, group):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    folder = make_model(tmp_path / "model", num_hidden_layers=5)
    options = {"drafter": make_head(tmp_path / "head", "eagle3", folder), "speculative_token_tree": BUSH}
    options |= {"dtype": "float32", "kv_cache_memory_bytes": 1 << 20, "max_model_len": 64, "max_num_batched_tokens": 32}
    params = greedy(6, hidden_state_layers=[1, 4], **FEW)
    expected = LLM(folder, device="cpu", **options).generate(PROMPTS[1:], params)
    with simulated_ranks(), LLM(folder, device="cuda", **options, **LAYOUTS[layout]) as llm:
        results, runner = llm.generate(PROMPTS[1:], params), llm_engine_of(llm)
        assert token_ids(results) == token_ids(expected)
        assert total(results, "num_accepted_tokens") == total(expected, "num_accepted_tokens") > 0
        states = [[result.outputs[0].hidden_states for result in run] for run in (results, expected)]
        torch.testing.assert_close(*states, atol=3e-4, rtol=1e-4)

        getattr(leader_of(llm).rank, group)._backend.error = "TIMEOUT"
        generation = runner.prepare(PROMPTS[1], greedy(1))
        with closing(runner.run([generation])) as steps, pytest.raises(ChildProcessError, match="did not answer"):
            next(steps)
        assert generation.answers[0].token_ids == []
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"


def test_under_torchrun_a_gpu_other_than_the_ranks_own_is_refused(monkeypatch):
    monkeypatch.setattr(launcher, "joined", object)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert first_gpu("cuda", torch.device("cuda:0"), 4) == first_gpu("cuda:2", torch.device("cuda:2"), 4) == 2
    with pytest.raises(ValueError, match="takes the GPU of its LOCAL_RANK"):
        first_gpu("cuda:1", torch.device("cuda:1"), 4)
