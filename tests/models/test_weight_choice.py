"""Layers are rescaled or widened by their measured rounding error, on tiny models with planted outliers."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.architectures import make_architecture
from support.internals import model_of
from support.scripted import greedy, ids, plain, random_tokens
from support.tiny import make_model

from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import DummyGroup, ShardedOps, ShardSpec
from outrider.models.sources import open_model
from outrider.ops import select_ops, weight_choice
from outrider.ops.stored import warn_once
from outrider.ops.weight_choice import NormOutput, WeightChoice, choose

IMPLS = ["native", pytest.param("transformers", marks=pytest.mark.slow)]
OUTLIERS, WIDTH = [5, 40], 128
LAYER = "model.layers.1"
READERS = {
    "head": ("model.norm", ["lm_head"]),
    "attention": (f"{LAYER}.input_layernorm", [f"{LAYER}.self_attn.{name}_proj" for name in "qkv"]),
    "mlp": (f"{LAYER}.post_attention_layernorm", [f"{LAYER}.mlp.{name}_proj" for name in ("gate", "up")]),
}


def edited(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def plant(tensors, place):
    """Make two inputs huge, with no change to the model's distributions."""
    norm, readers = READERS[place]
    tensors[f"{norm}.weight"][OUTLIERS] *= 2000
    for name in readers:
        tensors[f"{name}.weight"][:, OUTLIERS] /= 2000
    if place == "head":
        tensors["lm_head.weight"][:, OUTLIERS] += 0.1


def logprobs(llm):
    prompt = random_tokens(48)
    [result] = llm.generate(ids(prompt), greedy(1, prompt_logprobs=0))
    return torch.tensor([row[token].logprob for row, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)])


def errors_with_and_without_measuring(folder, monkeypatch, **options):
    exact = logprobs(plain(folder, dtype="float32", **options))
    measured = logprobs(plain(folder, quantization="int8", **options))
    monkeypatch.setattr(weight_choice, "_HARMFUL", math.inf)
    return measured.dist(exact), logprobs(plain(folder, quantization="int8", **options)).dist(exact)


def random_matrix(num_rows=256):
    return torch.randn(num_rows, WIDTH, generator=torch.Generator().manual_seed(1))


def with_outliers(dtype=torch.float32):
    matrix, gain = random_matrix(), torch.ones(WIDTH)
    matrix[:, OUTLIERS] /= 500
    gain[OUTLIERS] = 500
    return matrix.to(dtype), NormOutput(gain)


@pytest.mark.parametrize("place", READERS)
@pytest.mark.parametrize("impl", IMPLS)
def test_a_layer_after_huge_inputs_is_rescaled(tmp_path, monkeypatch, impl, place):
    folder = edited(make_model(tmp_path), lambda tensors: plant(tensors, place))
    measured, unmeasured = errors_with_and_without_measuring(folder, monkeypatch, model_impl=impl)
    assert measured < unmeasured / 2


@pytest.mark.slow
def test_a_tied_head_after_a_layer_norm_with_a_huge_bias_is_rescaled(tmp_path, monkeypatch):
    def change(tensors):
        table = tensors["transformer.wte.weight"]
        table[:, 5] = table.std()
        tensors["transformer.ln_f.bias"][5] = 300 * tensors["transformer.ln_f.weight"].abs().median()

    folder = edited(make_architecture(tmp_path, "gpt2"), change)
    measured, unmeasured = errors_with_and_without_measuring(folder, monkeypatch)
    assert measured < unmeasured / 2


@pytest.mark.parametrize("impl", IMPLS)
def test_a_head_that_rescaling_cannot_mend_takes_16_bits_and_says_so(tmp_path, caplog, impl):
    warn_once.cache_clear()
    folder = edited(make_model(tmp_path), lambda tensors: tensors["lm_head.weight"].add_(10))
    assert model_of(plain(folder, quantization="int8", model_impl=impl)).head.weight_type == "float16"
    assert "320 outputs is kept in float16" in caplog.text


@pytest.mark.parametrize("impl", IMPLS)
def test_ranks_choose_as_one_process_does(tmp_path, monkeypatch, impl):
    def change(tensors):  # Only the last rank's slices would show these.
        tensors["lm_head.weight"][160:] += 10
        tensors["model.norm.weight"][OUTLIERS] *= 50
        for name in "gate", "up":
            tensors[f"{LAYER}.mlp.{name}_proj.weight"][-1] *= 5
        plant(tensors, "attention")

    def packed(loader):
        seen, ops, pack = [], ShardedOps(select_ops("int4"), DummyGroup()), WeightChoice.pack
        with monkeypatch.context() as patch:
            patch.setattr(WeightChoice, "pack", lambda choice, *args: note(seen, choice) or pack(choice, *args))
            patch.setattr(ops, "pack", lambda *args: seen.append(args[1]) or ShardedOps.pack(ops, *args))
            loader.load(ops, "int4")
        return seen

    def note(seen, choice):
        seen.append(None if choice.factors is None else choice.factors.tolist())

    loader = open_model(Checkpoint.open(str(edited(make_model(tmp_path), change))), impl)
    loader.checkpoint.fetch_weights()
    whole = packed(loader)
    assert whole.count("int8") + whole.count("float16") == 2 and any(isinstance(one, list) for one in whole)
    assert [packed(loader.for_shard(ShardSpec(rank, 2))) for rank in range(2)] == [whole, whole]


@pytest.mark.parametrize("weight_type", ["int8", "int4"])
def test_ordinary_and_degenerate_layers_are_left_alone(weight_type):
    norm = NormOutput(torch.linspace(-2, 2, WIDTH), 0.1)
    for matrix in random_matrix(), torch.zeros(64, WIDTH), random_matrix(1), random_matrix() * math.nan:
        assert choose([matrix], weight_type, norm) == WeightChoice(weight_type)
        assert choose([matrix], weight_type, norm, is_head=True) == WeightChoice("int8")


def test_a_layer_that_rescaling_cannot_mend_is_widened_no_further_than_int8():
    matrix = random_matrix()
    parts, norm = [matrix - matrix.mean(1, keepdim=True)], NormOutput(torch.ones(WIDTH), 10.0)  # The bias cancels.
    assert choose(parts, "int4", norm) == WeightChoice("int8", is_widened=True)
    assert choose(parts, "int8", norm) == WeightChoice("int8")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_rescaled_layer_keeps_its_type_its_size_and_each_rows_bits(dtype):
    (matrix, norm), ops = with_outliers(dtype), select_ops("int8")
    choice, bias = choose([matrix], "int8", norm), torch.linspace(-5, 5, len(matrix))
    weights, x = choice.pack(ops, [matrix], [bias]), random_matrix(9).flip(1) * norm.gain
    assert choice.factors is not None and weights.data.nbytes == ops.pack([matrix], "int8").data.nbytes
    y, exact = ops.linear(x, weights), x @ matrix.float().T + bias
    assert y.dist(exact) < 0.05 * exact.norm()
    if ops.name != "reference":
        assert torch.equal(y[3:4], ops.linear(x[3:4], weights))


def test_the_choice_depends_on_neither_threads_nor_the_random_state():
    (matrix, norm), before, factors = with_outliers(), torch.get_num_threads(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            weight_choice._noise.cache_clear()
            state = torch.get_rng_state()
            factors.append(choose([matrix], "int4", norm).factors)
            assert torch.equal(state, torch.get_rng_state())
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*factors)
