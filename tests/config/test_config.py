import copy
import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from outrider.config import MAX_LOGPROBS, EngineOptions, RequestOutputKind, SamplingParams, Speculation
from outrider.errors import InputError

CHAIN = ((0,), (0, 0), (0, 0, 0))
DELTA = RequestOutputKind.DELTA


def speculation(**options):
    return EngineOptions("model", **options).speculation


@pytest.mark.slow
def test_options_load_no_heavy_library():
    code = "import sys, outrider.config; print({'torch', 'numpy', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_sampling_values_are_normalised_and_survive_copying():
    params = SamplingParams(stop="end", stop_token_ids=np.array([4, 5]), logit_bias={"7": 1}, allowed_token_ids=[3])
    assert (params.stop, params.stop_token_ids, params.allowed_token_ids) == (("end",), (4, 5), (3,))
    assert type(params.stop_token_ids[0]) is int
    assert params.logit_bias == {7: 1.0}
    assert dataclasses.replace(params) == pickle.loads(pickle.dumps(params)) == params
    assert SamplingParams(stop=None, stop_token_ids=None) == SamplingParams()


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("n", [1, 1024], [0, 1025, 1.0, True, None]),
        ("temperature", [0, 5.0], [-0.1, float("nan"), float("inf"), 10**400, "1", False]),
        ("top_p", [0, 1e-9, 1], [-0.1, 1.01]),
        ("top_k", [-1, 0, 10**6], [-2, 2.5]),
        ("min_p", [0, 1], [-0.1, 1.1]),
        ("seed", [-1, 2**80], [1.5, "1"]),
        ("max_tokens", [1, None], [0]),
        ("min_tokens", [16], [-1, 17]),
        ("ignore_eos", [True], [1, "no"]),
        ("stop", [("a", "b")], ["", ["a", ""], [1], 3, b"a"]),
        ("stop_token_ids", [(0,)], [3, [-1], "12", [True]]),
        ("logprobs", [0, MAX_LOGPROBS], [-1, MAX_LOGPROBS + 1, True]),
        ("prompt_logprobs", [0], [MAX_LOGPROBS + 1]),
        ("logit_bias", [{0: -100}], [{1: 101}, {"a": 1}, {-1: 1}, {True: 1}, {1: 1, "1": 2}, [1]]),
        ("allowed_token_ids", [(1,)], [[], [-1]]),
        ("presence_penalty", [-2, 2], [2.1]),
        ("frequency_penalty", [-2, 2], [-2.1]),
        ("repetition_penalty", [0.1, 3], [0]),
        ("prediction", ["text"], [[1, 2]]),
        ("cache_salt", ["a"], [1]),
        ("structured_outputs", [None], [{}]),
        ("hidden_state_layers", [None], [[], [-1], [1, 1], [1.5], [True], "2", 2]),
    ],
)
def test_sampling_ranges(name, good, bad):
    for value in good:
        assert getattr(SamplingParams(**{name: value}), name) == value
    for value in bad:
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            SamplingParams(**{name: value})


def test_an_assignment_is_checked_and_a_bad_one_changes_nothing():
    params = SamplingParams()
    params.stop, params.min_tokens, params.max_tokens, params.structured_outputs = "end", 20, 30, {"regex": "a+"}
    params.output_kind, params.detokenize = 1, True
    expected = SamplingParams(
        stop=["end"], min_tokens=20, max_tokens=30, structured_outputs={"regex": "a+"}, output_kind=DELTA
    )
    for name, value in [("top_p", 2), ("stop", [""]), ("output_kind", 3), ("max_token", 5), ("best_of", 4)]:
        with pytest.raises(InputError, match=name):
            setattr(params, name, value)
    assert params == expected == pickle.loads(pickle.dumps(params)) == dataclasses.replace(params)
    assert params.output_kind is DELTA and hash(params) == hash(expected)


def test_a_clone_shares_long_lists_and_nothing_that_can_change():
    params = SamplingParams(stop_token_ids=range(100_000), logit_bias={1: 2})
    clone = params.clone()
    params.logit_bias[1], params.n = 500, 3
    assert clone.stop_token_ids is params.stop_token_ids and (clone.logit_bias, clone.n) == ({1: 2.0}, 1)
    with pytest.raises(InputError, match="logit_bias"):
        params.clone()


def test_a_frozen_subclass_works():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Tagged(SamplingParams):
        tag: str = ""

    assert Tagged(tag="a", stop="end").clone() == Tagged(tag="a", stop=["end"])


@pytest.mark.parametrize(
    "name", ["max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", "kv_cache_dir_bytes"]
)
def test_sizes_take_suffixes(name):
    sizes = {"8k": 8000, "8K": 8192, "32.3k": 32300, "2m": 2 * 10**6, "2M": 2**21, "1.5g": 15 * 10**8, " 77 ": 77}
    for text, size in sizes.items():
        assert getattr(EngineOptions("model", kv_cache_dir="cache", **{name: text}), name) == size
    for bad in ("1.5K", "1.5", "0", "0.0001k", "-8k", "k", "8kb", "", "9" * 5000, 0, 8.0, True):
        with pytest.raises(InputError, match=f"{name} must be an integer of at least 1"):
            EngineOptions("model", kv_cache_dir="cache", **{name: bad})


def test_vllm_keywords_that_ask_for_what_is_done_anyway_pass_in_silence(caplog):
    same = {"enable_chunked_prefill": True, "disable_log_stats": False, "block_size": "16", "download_dir": None}
    assert EngineOptions("model", **same, max_num_seqs=None, max_model_len=-1) == EngineOptions("model")
    assert SamplingParams(detokenize=True, logits_processors=None) == SamplingParams()
    assert not caplog.text
    assert EngineOptions("model", swap_space=4) == EngineOptions("model")
    assert "swap_space=4 has no effect" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_chunked_prefill", False),
        ("disable_log_stats", "perhaps"),
        ("cpu_offload_gb", 4),
        ("load_format", "dummy"),
        ("hf_overrides", {"rope_theta": 1}),
        ("pooler_config", {}),
    ],
)
def test_other_vllm_keywords_are_refused_by_name(name, value):
    with pytest.raises(InputError, match=name) as raised:
        EngineOptions("model", **{name: value})
    assert raised.value.field == name


def test_a_prediction_needs_speculation():
    with pytest.raises(ValueError, match=r"prediction.*speculate"):
        SamplingParams(prediction="text", speculate=False)


@pytest.mark.parametrize("kind", [ValueError, TypeError])
def test_a_misspelt_keyword_gets_a_suggestion(kind):
    with pytest.raises(kind, match="did you mean 'temperature'"):
        SamplingParams(temprature=0)
    with pytest.raises(kind, match="did you mean 'quantization'"):
        EngineOptions("model", quantisation="int8")


def test_engine_values_are_normalised():
    options = EngineOptions(Path("a/b"), device=torch.device("cpu"), num_speculative_tokens=3)
    assert (options.model, options.device) == (str(Path("a/b")), "cpu")
    assert dataclasses.replace(options, drafter="ngram").speculation == Speculation(("ngram",), CHAIN)
    for given, name in [(None, "auto"), ("half", "float16"), ("float", "float32"), (torch.bfloat16, "bfloat16")]:
        assert EngineOptions("model", dtype=given).dtype == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": ""}, "model must be"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"quantization": "awq"}, "quantization must be 'int8'"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization.*at most 1"),
        ({"device": "tpu"}, "device must be"),
        ({"model_impl": "vllm"}, "model_impl.*transformers"),
        ({"pipeline_parallel_size": 0}, "pipeline_parallel_size"),
        ({"draft_tensor_parallel_size": 2}, "1 or the tensor_parallel_size"),
        ({"speculative_config": {"method": "mtp", "draft_tensor_parallel_size": 2}}, "1 or the tensor_parallel_size"),
        (
            {"speculative_config": {"method": "mtp", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size": 1},
            "differs from that in speculative_config",
        ),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"kv_cache_memory_bytes": "lots"}, "kv_cache_memory_bytes"),
        ({"drafter": []}, "drafter must be"),
        ({"drafter": None}, "drafter must be"),
        ({"drafter": ["auto", "lookup"]}, "'lookup' twice"),
        ({"drafter": ["none", "ngram"]}, "cannot be combined"),
        ({"drafter": "none", "num_speculative_tokens": 2}, "num_speculative_tokens needs a drafter"),
        ({"num_speculative_tokens": -1}, "num_speculative_tokens"),
        ({"num_speculative_tokens": 256}, "num_speculative_tokens"),
        ({"num_speculative_tokens": 4, "max_num_batched_tokens": 4}, "5 rows"),
        ({"speculative_token_tree": [(0,), (1, 0)]}, r"without its parent; add \(1,\)"),
        ({"speculative_token_tree": [(0,), [0]]}, "twice"),
        ({"speculative_token_tree": [(-1,)]}, "each rank"),
        ({"speculative_token_tree": [()]}, "empty path"),
        ({"speculative_token_tree": []}, "0 nodes"),
        ({"speculative_token_tree": [(rank,) for rank in range(256)]}, "256 nodes"),
        ({"speculative_token_tree": "[(0), (1)]"}, "each node"),
        ({"speculative_token_tree": "[(0,)"}, "rank paths"),
        ({"speculative_token_tree": "list([(0,)])"}, "rank paths"),
        ({"speculative_token_tree": CHAIN, "num_speculative_tokens": 2}, "has 3 nodes"),
        ({"speculative_config": {"method": "suffix"}, "drafter": "ngram"}, "speculative_config and drafter"),
        ({"speculative_config": {"method": "suffix"}, "num_speculative_tokens": 1}, "only one"),
    ],
)
def test_bad_engine_options(options, message):
    with pytest.raises(ValueError, match=message):
        EngineOptions(**{"model": "model"} | options)


def test_drafters_and_shapes():
    assert speculation() == Speculation(("lookup",), None, 5, 5, 24, 2**20)
    assert speculation(drafter="none").drafters == ()
    assert speculation(drafter=["auto", Path("head")]).drafters == ("lookup", "head")
    assert speculation(num_speculative_tokens=3, max_num_batched_tokens=4).shape == CHAIN
    for tree in (" [(0, 0), (1,), (0,)]", [[1], [0, 0], [0]]):
        assert speculation(speculative_token_tree=tree, num_speculative_tokens=3).shape == ((0,), (1,), (0, 0))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            '{"method": "ngram_gpu", "num-speculative-tokens": 3, "prompt_lookup_max": 2}',
            Speculation(("ngram",), CHAIN, 2, 2),
        ),
        ({"model": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 7}, Speculation(("ngram",), CHAIN, 7, 7)),
        ({"method": "lookup", "model": None}, Speculation()),
        (
            {"method": "suffix", "suffix_decoding_max_tree_depth": 3, "suffix_decoding_max_cached_requests": 0},
            Speculation(("suffix",), CHAIN, suffix_max_depth=3, suffix_corpus_tokens=0),
        ),
        (
            {"method": "eagle3", "model": "a/b", "speculative_token_tree": str(CHAIN)},
            Speculation(("a/b",), CHAIN, method="eagle3"),
        ),
        ({"model": "a/b", "revision": "v2"}, Speculation(("a/b",), revision="v2")),
        ({"subfolder": "heads/one/"}, Speculation(("./heads/one",), subfolder="heads/one")),
        ({"method": "dflash"}, Speculation(("./dflash",), method="dflash", subfolder="dflash")),
        ({"method": "deepseek_mtp"}, Speculation(("mtp",))),
    ],
)
def test_vllm_configs_are_translated(config, expected, caplog):
    assert speculation(speculative_config=config) == expected
    assert not caplog.records


def test_the_drafters_tensor_size_is_read_from_a_vllm_config(caplog):
    config = {"method": "mtp", "draft_tensor_parallel_size": 1}
    assert EngineOptions("m", tensor_parallel_size=2, speculative_config=config).draft_size == 1 and not caplog.records


def test_idle_vllm_keys_share_one_warning(caplog):
    config = {"method": "suffix", "enforce_eager": True, "suffix_decoding_min_token_prob": 0.2}
    assert len(speculation(speculative_config=config).shape) == 8
    [record] = caplog.records
    assert record.name == "outrider"
    assert "enforce_eager, suffix_decoding_min_token_prob" in record.getMessage()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{method: ngram}", "not valid JSON"),
        ("[]", "JSON object"),
        ({}, "names no drafter"),
        ({"method": "eagel"}, "method must be one of"),
        ({"method": "medusa"}, "'medusa' is not supported"),
        ({"method": "dfly", "model": "a/b"}, "'dfly' is not supported"),
        ({"method": "eagle", "model": "ngram"}, "needs a model"),
        ({"method": "ngram"}, "needs num_speculative_tokens"),
        ({"method": "suffix", "model": "a/b"}, "uses no model"),
        ({"method": "suffix", "tensor_parallel_size": 1}, "did you mean 'draft_tensor_parallel_size'"),
        ({"method": "suffix", "rejection_sample_method": "fly"}, "would change"),
        ({"method": "suffix", "synthetic_acceptance_length": 2}, "would change"),
        ({"method": "suffix", "suffix_decoding_corpus_tokens": -1}, "suffix_decoding_corpus_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "is above prompt_lookup_max"),
        ({"model": "a/b", "subfolder": "head"}, "excludes model"),
        ({"subfolder": "../head"}, "inside the target"),
        ({"method": "suffix", "subfolder": "head"}, "with subfolder, method must be"),
        ({"method": "suffix", "revision": "v2"}, "revision needs a model"),
    ],
)
def test_bad_vllm_configs(config, message):
    with pytest.raises(ValueError, match=f"speculative_config.*{message}"):
        speculation(speculative_config=config)


@pytest.mark.parametrize(
    ("kind", "options", "field"),
    [
        (SamplingParams, {"top_p": -1}, "top_p"),
        (SamplingParams, {"stop": [""]}, "stop"),
        (SamplingParams, {"stop_token_ids": [-1]}, "stop_token_ids"),
        (SamplingParams, {"logit_bias": {5: 500}}, "logit_bias[5]"),
        (SamplingParams, {"min_tokens": 17}, "min_tokens"),
        (SamplingParams, {"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        (SamplingParams, {"structured_outputs": {"jsno": {}}}, "structured_outputs"),
        (SamplingParams, {"temperatur": 1}, "temperatur"),
        (EngineOptions, {"model": "m", "dtype": "int3"}, "dtype"),
        (EngineOptions, {"model": "m", "speculative_token_tree": [(-1,)]}, "speculative_token_tree"),
        (EngineOptions, {"model": "m", "speculative_config": {"method": "ngram"}}, "speculative_config"),
        (EngineOptions, {"model": "m", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size"),
    ],
)
def test_errors_carry_their_field_and_survive_copying(kind, options, field):
    with pytest.raises(InputError) as raised:
        kind(**options)
    error = raised.value
    assert isinstance(error, TypeError) == ("has no option" in str(error))
    for same in (error, copy.copy(error), pickle.loads(pickle.dumps(error))):
        assert (type(same), str(same), same.field) == (type(error), str(error), field)
