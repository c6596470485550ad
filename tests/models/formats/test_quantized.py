"""Quantised safetensors checkpoints, against the decoding of those who define each format."""

import json
import random
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.architectures import make_architecture
from support.commands import refusal
from support.internals import engine_of
from support.kernel_checks import relative_error
from support.scripted import assert_about_as_close_as_int8, plain
from support.tiny import make_model
from transformers import AutoModelForCausalLM

from outrider.models.checkpoint import Checkpoint
from outrider.ops.stored import dense

pytestmark = pytest.mark.usefixtures("no_prior")

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    return make_model(
        tmp_path / "model", "qwen2", hidden_size=128, intermediate_size=256, head_dim=32, num_attention_heads=4
    )


def store(folder, tensors, config):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def check(folder, expected, kind, tolerance=0.0):
    """The weights decode to the `expected` ones, and the model runs on them in this weight type."""
    checkpoint = Checkpoint.open(str(folder))
    checkpoint.fetch_weights()
    for name, values in expected.items():
        assert relative_error(dense(checkpoint.load(name)), values.float()) <= tolerance, name
    llm = plain(folder)
    assert kind is None or engine_of(llm).model._layers[0].down.weight_type == kind
    assert_about_as_close_as_int8(llm, folder)


def packed(fields, bits, order=None):
    """Words along the last axis, whose fields from the lowest up hold the values at `order`."""
    fields = fields.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def integers(folder, method, bits=4, group_size=64, desc_act=False, **config):
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        (outputs, inputs), stem = tensors.pop(name).shape, name.removesuffix("weight")
        groups = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // (
            inputs if group_size < 0 else group_size
        )
        codes, sizes = torch.randint(2**bits, (inputs, outputs)), (int(groups.max()) + 1, outputs)
        zeros, scales = torch.randint(2, sizes) + 2 ** (bits - 1) - 1, ((torch.rand(sizes) + 1) / 2**bits / 6).half()
        expected[name] = ((codes - zeros[groups]) * scales[groups].float()).T
        if method == "awq":
            own = {
                key: packed(value, 4, [0, 2, 4, 6, 1, 3, 5, 7])
                for key, value in (("qweight", codes), ("qzeros", zeros))
            }
        else:
            stored_zeros = zeros - int(
                config.get("checkpoint_format") != "gptq_v2" and config.get("packing_format") != "auto_round"
            )
            tensors.setdefault(f"{stem}bias", torch.zeros(outputs))  # as AutoGPTQ does
            own = {"qweight": packed(codes.T, bits).T, "qzeros": packed(stored_zeros, bits), "g_idx": groups.int()}
        tensors |= {stem + key: value for key, value in (own | {"scales": scales}).items()}
    store(folder, tensors, {"quant_method": method, "bits": bits, "group_size": group_size, **config})
    return expected


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"method": "awq", "version": "GEMM"}, "affine4_wide"),
        ({"method": "gptq", "group_size": 32}, "affine4"),
        ({"method": "gptq", "group_size": -1, "checkpoint_format": "gptq_v2"}, "affine4_wide"),
        ({"method": "gptq", "desc_act": True}, "affine4_wide"),
        ({"method": "gptq", "bits": 8, "group_size": 96}, "affine8"),
        ({"method": "auto-round", "packing_format": "auto_round"}, "affine4_wide"),
        ({"method": "auto-round", "packing_format": "auto_round:auto_gptq"}, "affine4_wide"),
        ({"method": "gptq", "bits": 2}, "affine4_wide"),
        ({"method": "gptq", "group_size": 16}, "int8"),
    ],
    ids=str,
)
def test_awq_and_gptq_keep_their_values(folder, options, kind):
    check(folder, integers(folder, **options), kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "kind"),
    [
        ("W4A16", "affine4_wide"),
        ("W4A16_ASYM", "affine4_wide"),
        ("W3A16", "affine4_wide"),
        ("W8A16", "affine8"),
        ("W8A8", "affine8"),
        ("MXFP4A16", "MXFP4"),
        ("FP8", "int8"),
        ("FP8_DYNAMIC", "int8"),
        ("FP8_BLOCK", "int8"),
        ("MXFP8A16", "int8"),
        ("NVFP4A16", "int8"),
    ],
)
def test_compressed_tensors_give_what_their_package_decompresses(folder, scheme, kind, caplog):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, utils

    model = AutoModelForCausalLM.from_pretrained(folder)
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    layers = {f"{name}.weight": module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for layer in layers.values():
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        low, high, whole = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.data = utils.generate_gparam(low.min(), high.max())
        found = utils.calculate_qparams(low, high, layer.quantization_scheme.weights, whole)
        for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if (parameter := getattr(layer, name, None)) is not None:
                parameter.data = values.view(parameter.shape).to(parameter.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {name: tensor.clone().contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(folder)
    compressor.decompress_model(model)
    # The package decodes the 4-bit floats to bfloat16, and we keep 16 bits of a float32 scale.
    check(folder, {name: layer.weight.data for name, layer in layers.items()}, kind, 4e-3 if "FP" in scheme else 2e-5)
    assert ("become int8" in caplog.text) == (kind == "int8")


@pytest.mark.slow
def test_deepseeks_fp8_blocks_may_overhang_and_its_experts_are_stored_apart(tmp_path):
    folder, expected = make_architecture(tmp_path, "deepseek_v3"), {}
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name and tensors[name].ndim == 2]:
        rows, columns = tensors[name].shape
        scales = (torch.rand(-(-rows // 24), -(-columns // 24)) + 0.5) / 100
        spread = scales.repeat_interleave(24, 0).repeat_interleave(24, 1)[:rows, :columns]
        tensors |= {name: (tensors[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        expected[name] = tensors[name].float() * spread
    store(folder, tensors, {"quant_method": "fp8", "weight_block_size": [24, 24]})
    assert any(".experts.3." in name for name in expected)
    check(folder, expected, None)
    store(folder, tensors, None)
    with pytest.raises(ValueError, match="with no scales that its config"):
        plain(folder)


@pytest.mark.slow
def test_gpt_oss_experts_stay_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    folder, expected = make_architecture(tmp_path, "gpt_oss", intermediate_size=96), {}
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 123, blocks.shape[:3], dtype=torch.uint8)
        expected[name] = convert_moe_packed_tensors(blocks, scales)
    store(folder, tensors, {"quant_method": "mxfp4"})
    check(folder, expected, None)
    experts = engine_of(plain(folder)).model.module.model.layers[0].mlp.experts.forward
    assert {stack.layers[0].weight_type for stack in (experts._up, experts._down)} == {"MXFP4"}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ({"bits": 4}, "no quant_method"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "AWQ version 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "compressed-tensors", "format": "dense", "transform_config": {"u": 1}}, "transform_config"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(folder, config, named):
    store(folder, {}, config)
    assert named in (message := refusal("generate", folder, "hi")) and "; use the original model" in message


@pytest.mark.slow
def test_a_layer_with_fuzzed_tensors_loads_or_is_a_value_error(folder):
    integers(folder, "gptq", desc_act=True)
    whole, rng, loaded = load_file(folder / "model.safetensors"), random.Random(0), 0
    changes = [lambda x: x[1:], lambda x: x[..., 1:], lambda x: x[:0], lambda x: x[None], lambda x: x.flatten()]
    changes += [
        lambda x: x.sum(),
        lambda x: x.float(),
        lambda x: x.long(),
        lambda x: x + 9,
        lambda x: -x,
        lambda x: None,
    ]
    for _ in range(150):
        names = [
            DOWN.replace("weight", part)
            for part in rng.sample(["qweight", "qzeros", "scales", "g_idx"], rng.randint(1, 2))
        ]
        tensors = whole | {name: rng.choice(changes)(whole[name]) for name in names}
        save_file({name: x.contiguous() for name, x in tensors.items() if x is not None}, folder / "model.safetensors")
        with suppress(ValueError):
            plain(folder)
            loaded += 1
    assert 0 < loaded < 60
