"""The choice of device and back end, a GPU's memory budget, and the messages when either fails."""

import pytest
import torch
from support.scripted import answer, greedy, ids, plain, random_tokens
from support.simulated_gpu import simulated_gpu
from support.tiny import LLAMA_8B, make_model, with_config

from outrider.batch import PAGE_SIZE
from outrider.config import EngineOptions
from outrider.llm.llm_engine import LLMEngine
from outrider.models.decoder import Decoder
from outrider.ops import devices
from outrider.ops.devices import choose_device

GB = 10**9

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1 << 20)


@pytest.fixture(autouse=True)
def no_graphs_to_capture(monkeypatch):
    monkeypatch.setattr("outrider.cuda.graph_runner.GraphRunner.warm_up", lambda runner, planner: None)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("OUTRIDER_OPS", "OUTRIDER_ISA", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def unloaded(folder, **options):
    return LLMEngine(EngineOptions(folder, drafter="none", enforce_eager=True, **options))


def test_cuda_where_there_is_none_tells_a_cpu_build_from_a_missing_gpu(no_gpu, monkeypatch):
    assert choose_device("auto") == torch.device("cpu")
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(ValueError, match="was built without it; install a CUDA build"):
        plain("not/fetched", device="cuda")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(ValueError, match="torch finds none; check the driver"):
        choose_device("cuda:0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ValueError, match="check CUDA_VISIBLE_DEVICES, which is ''"):
        choose_device("cuda")


def test_auto_takes_a_gpu_unless_the_cpu_is_named():
    with simulated_gpu(), pytest.MonkeyPatch.context() as patch:
        assert choose_device("auto") == choose_device("cuda") == torch.device("cuda:0")
        assert choose_device("cpu") == torch.device("cpu")
        with pytest.raises(ValueError, match="'cuda:1' does not exist: torch sees 1 GPU; use 'cuda:0'"):
            choose_device("cuda:1")
        for name, value in (("OUTRIDER_ISA", "portable"), ("OUTRIDER_OPS", "cpu")):
            patch.delenv("OUTRIDER_OPS", raising=False)
            patch.setenv(name, value)
            assert choose_device("auto") == torch.device("cpu")
            with pytest.raises(ValueError, match=f"{name}='{value}' picks the CPU's kernels, but device is 'cuda'"):
                choose_device("cuda")
            patch.delenv(name)


@pytest.mark.parametrize(
    ("capability", "triton", "message"),
    [((7, 5), object(), "is sm_75, and the kernels need sm_80"), ((9, 0), None, "need Triton")],
)
def test_an_unusable_gpu_is_refused_by_name_and_skipped_by_auto(caplog, capability, triton, message):
    with simulated_gpu(capability=capability), pytest.MonkeyPatch.context() as patch:
        patch.delenv("OUTRIDER_OPS")
        patch.setattr(devices, "find_spec", lambda name: triton)
        with pytest.raises(ValueError, match=message):
            choose_device("cuda")
        assert choose_device("auto") == torch.device("cpu") and message in caplog.text


def test_options_that_cannot_hold_are_not_ignored(no_gpu, model, monkeypatch, caplog):
    with pytest.raises(ValueError, match="gpu_memory_utilization is for a GPU, but device is 'cpu'"):
        unloaded(model, device="cpu", gpu_memory_utilization=0.5)
    unloaded(model, batch_invariant=True, max_model_len=64)
    assert not caplog.text
    unloaded(model, gpu_memory_utilization=0.5, batch_invariant=True, model_impl="transformers")
    assert "gpu_memory_utilization does nothing" in caplog.text
    monkeypatch.setenv("OUTRIDER_OPS", "reference")
    with pytest.raises(ValueError, match="batch_invariant needs our kernels"):
        unloaded(model, batch_invariant=True)
    monkeypatch.setenv("OUTRIDER_OPS", "triton")
    with pytest.raises(ValueError, match=r"needs a GPU.*TRITON_INTERPRET=1"):
        unloaded(model)


def test_a_model_too_large_for_the_gpu_is_refused_before_its_weights(tmp_path):
    folder = with_config(tmp_path, **LLAMA_8B)
    with simulated_gpu(24 * GB) as gpu:
        with pytest.raises(
            ValueError, match=r"GPU 0's memory.* 12\.0 GB is available \(0\.5 of 24\.0 GB\).*raise gpu_"
        ):
            unloaded(folder, device="cuda", gpu_memory_utilization=0.5)
        llm_engine, gpu.free_bytes = unloaded(folder, device="cuda"), 10 * GB
        with pytest.raises(ValueError, match=r"\(14\.0 GB of its 24\.0 GB is in use\).*stop what else is using it"):
            llm_engine.load()


def test_the_pool_is_what_the_weights_and_a_pass_really_leave(model, monkeypatch, caplog):
    monkeypatch.setattr("outrider.llm.memory._GRAPH_BYTES", 0)

    def pool_bytes(taken, peak, num_engines=1, **options):
        with simulated_gpu(GB) as gpu:
            llm_engine = unloaded(model, max_num_batched_tokens=8, gpu_memory_utilization=0.4, **options)
            llm_engine.share_gpu(num_engines)
            try_pass = llm_engine.builder._gpu._try_pass

            def hungry(*args):
                gpu.free_bytes, gpu.peak_bytes = GB - taken, peak
                try_pass(*args)

            monkeypatch.setattr(llm_engine.builder._gpu, "_try_pass", hungry)
            late = llm_engine.prepare(ids([3] * 40_000), greedy(1))
            llm_engine.load()
            num_pages = llm_engine.engine.scheduler.pool.num_pages
            assert (
                llm_engine.max_model_len == num_pages * PAGE_SIZE
                and f"room for {llm_engine.max_model_len}" in caplog.text
            )
            if llm_engine.max_model_len < 40_000:
                with pytest.raises(ValueError, match="40000 tokens, but the KV cache that fits this GPU holds"):
                    list(llm_engine.run([late]))
            return num_pages * llm_engine.cache_shape.page_bytes

    roomy = pool_bytes(GB // 100, GB // 100)
    assert roomy - pool_bytes(9 * GB // 100, GB // 100) == pytest.approx(8 * GB // 100, rel=0.01)
    assert roomy - pool_bytes(GB // 100, 5 * GB // 100) == pytest.approx(4 * GB // 100, rel=0.01)
    assert pool_bytes(GB // 100, GB // 100, num_engines=2) == pytest.approx(roomy / 2, rel=0.02)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("Tried to allocate"), RuntimeError("CUDA error: out of memory")]
)
def test_running_out_of_gpu_memory_is_one_message_and_the_engine_goes_on(model, error):
    def fail(*args):
        raise error

    options = {"kv_cache_memory_bytes": 1 << 20, "max_num_batched_tokens": 8, "enforce_eager": True}
    with simulated_gpu():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Decoder, "__init__", fail)
            with pytest.raises(ValueError, match=r"GPU 0 ran out of memory while the weights loaded; .*'int8'"):
                plain(model, device="cuda", **options)
        llm, prompt = plain(model, **options), ids(random_tokens(5))
        expected = answer(llm, prompt, greedy(3)).token_ids
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Decoder, "forward", fail)
            with pytest.raises(ValueError, match="GPU 0 ran out of memory in a step; lower gpu_memory_utilization"):
                answer(llm, prompt, greedy(3))
        assert answer(llm, prompt, greedy(3)).token_ids == expected
