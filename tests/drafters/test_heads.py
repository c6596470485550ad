"""The heads' arithmetic: against upstream outputs where there are fixtures, and against plain torch elsewhere."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tiny import make_model
from support.tiny_heads import make_head, rewrite
from torch.nn.functional import linear, silu

from outrider.batch import Batch, Segment, Tree
from outrider.config import Speculation
from outrider.interfaces import AuxHiddenStates
from outrider.kv_cache import KvCache
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import Decoder, cache_shape
from outrider.models.sources import open_drafter, open_model
from outrider.models.spec import DecoderSpec
from outrider.ops import select_ops
from outrider.ops.reference import ReferenceOps

PAGES = [3, 0, 2, 1]
TOKENS = [7, 90, 3, 201, 44, 5, 18, 250, 61, 9]
SPECULATORS = ["eagle3-speculators", "eagle3-speculators-converted", "eagle3-speculators-normed"]


class Pair:
    """A target with a head, fed from the target's own pass."""

    def __init__(self, target, head, ops=None, weight_type="float32", **changes):
        self.ops = ops or select_ops(weight_type)
        checkpoint = Checkpoint.open(str(target))
        self.spec = DecoderSpec.from_config(checkpoint.config)
        self.source = dataclasses.replace(open_drafter(str(head), open_model(checkpoint), Speculation()), **changes)
        checkpoint.fetch_weights()
        self.target = Decoder(checkpoint, self.spec, self.ops, weight_type)
        self.head = self.source.load(self.ops, self.target, weight_type)
        self.cache = KvCache(self.ops, self.source.cache_shape(torch.float32), 8)

    def tapped(self, tokens):
        aux = AuxHiddenStates(self.head.taps, torch.empty(len(tokens), len(self.head.taps), self.spec.hidden_size))
        self.target.forward(chain(tokens, 0), KvCache(self.ops, cache_shape(self.spec, "float32"), 4), aux)
        return aux.states

    def step(self, tokens, start, features):
        before = features.clone()
        y = self.head.forward(chain(tokens, start, floor=1), features, self.cache)
        assert torch.equal(features, before)
        return y

    def first_step(self, tokens):
        return self.step(tokens[1:], 1, self.head.features(self.tapped(tokens[:-1])))

    def block_logits(self, tokens):
        self.head.store_context(self.tapped(tokens[:-1]), chain(tokens[:-1], 0), self.cache)
        return self.head.draft(chain(self.head.block(tokens[-1]), len(tokens) - 1), self.cache)[0]

    def logits(self, tokens):
        return self.block_logits(tokens) if self.source.kind == "dflash" else self.head.logits(self.first_step(tokens))

    def best(self, logits):
        return (logits.argmax(1) if self.head.token_ids is None else self.head.token_ids[logits.argmax(1)]).tolist()


def chain(tokens, start, floor=0):
    return Batch.build([Segment(Tree.chain(tokens), start, PAGES, floor=floor)])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def check_fixture(shared, name, folder=None, ops=None):
    fixtures = shared / "fixtures"
    expected = load_file(fixtures / name / "expected.safetensors")
    tokens = expected["prompt_ids"].tolist() + expected["first_token"].tolist()
    pair = Pair(fixtures / "target-llama", folder or fixtures / name, ops)
    if "target_layer_ids" in expected:
        assert list(pair.head.taps) == expected["target_layer_ids"].tolist()
    if "block_logits" in expected:
        for _ in range(2):  # The second pass is a replay.
            logits = pair.block_logits(tokens)
            assert_close(logits, expected["block_logits"])
        assert pair.best(logits) == expected["block_tokens"].tolist()
        return pair
    y = pair.first_step(tokens)
    assert_close(pair.head.logits(y), expected["step0_logits"])
    for depth, token in enumerate(expected["chain_tokens"].tolist()):
        logits = pair.head.logits(y[-1:])
        assert_close(logits[0], expected["chain_logits"][depth])
        assert pair.best(logits) == [token]
        y = pair.step([token], len(tokens) + depth, pair.head.feedback(y[-1:]))
    return pair


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("target"), tie_word_embeddings=True)


@pytest.mark.parametrize("ops", [None, ReferenceOps()], ids=["cpu", "reference"])
@pytest.mark.parametrize("name", ["eagle1", "eagle3", "eagle3-specforge", *SPECULATORS, "dflash", "dflash-speculators"])
def test_upstream_outputs(shared, name, ops):
    check_fixture(shared, name, ops=ops)


@pytest.mark.parametrize("files", ["safetensors", "bin", "shards"])
def test_modelopt_layout_in_any_files(shared, tmp_path, files):
    def rename(tensors):
        renamed = {name.replace("midlayer.", "layers.0."): value for name, value in tensors.items() if name != "t2d"}
        return renamed | {"d2t": tensors["d2t"].int()}

    nested = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4], "use_last_layernorm": True, "parallel_draft_step": 1}
    folder = rewrite(shared / "fixtures/eagle3-specforge", tmp_path / "final", rename, files, eagle_config=nested)
    assert check_fixture(shared, "eagle3", folder).source.layout == "ModelOpt"


def test_equivalent_spellings(shared, tmp_path):
    fixtures = shared / "fixtures"
    folder = rewrite(fixtures / "eagle3-specforge", tmp_path / "a", norm_output=True, max_position_embeddings=4)
    check_fixture(shared, "eagle3", folder)
    rope = {"rope_theta": 500000.0}
    check_fixture(shared, "eagle1", rewrite(fixtures / "eagle1", tmp_path / "b", rope_theta=None, rope_parameters=rope))
    normed = fixtures / "eagle3-speculators-normed"
    config = json.loads((normed / "config.json").read_text())
    nested = {"use_last_layernorm": True, "norm_before_fc": True, "return_hidden_post_norm": True}
    flat = dict.fromkeys(["speculators_model_type", "transformer_layer_config", "norm_before_fc", "norm_output"])
    folder = rewrite(normed, tmp_path / "c", **config["transformer_layer_config"], **flat, eagle_config=nested)
    check_fixture(shared, normed.name, folder)


class Plain:
    """A head's formulas in torch, with no cache."""

    def __init__(self, folder, head_dim):
        self.weights, self.head_dim = load_file(folder / "model.safetensors"), head_dim

    def norm(self, x, name):
        gain = self.weights.get(f"{name}.weight")
        return x if gain is None else x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain

    def linear(self, x, name):
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def layer(self, index, stream, inputs, window, bidirectional=False):
        """`inputs` may have context rows before those of the stream."""
        name, size, positions = f"layers.{index}", self.head_dim, torch.arange(len(inputs))
        q, k, v = (self.linear(inputs, f"{name}.self_attn.{part}_proj").unflatten(1, (-1, size)) for part in "qkv")
        turns = torch.exp(1j * positions[:, None, None] * 1e4 ** -(torch.arange(0, size, 2) / size))
        q, k = (
            torch.view_as_real(torch.complex(*self.norm(x, f"{name}.self_attn.{part}_norm").chunk(2, 2)) * turns)
            for x, part in ((q, "q"), (k, "k"))
        )
        ago = positions[:, None] - positions
        hidden = (ago >= (window or len(inputs))) | ((ago < 0) & (not bidirectional))
        scores = torch.einsum("qhdc,khdc->hqk", q, k.repeat_interleave(2, 1)) / size**0.5
        mixed = torch.einsum(
            "hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v.repeat_interleave(2, 1)
        )
        u = stream + self.linear(mixed[-len(stream) :].flatten(1), f"{name}.self_attn.o_proj")
        x = self.norm(u, f"{name}.post_attention_layernorm")
        inner = silu(self.linear(x, f"{name}.mlp.gate_proj")) * self.linear(x, f"{name}.mlp.up_proj")
        return u + self.linear(inner, f"{name}.mlp.down_proj")


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("eagle", {"num_hidden_layers": 2, "qkv_bias": True, "bias": False}),
        ("eagle3", {"num_hidden_layers": 3, "model_type": "qwen3", "head_dim": 24, "attention_bias": True}),
        ("eagle3", {"fc_norm": True, "norm_before_fc": True, "bias": True, "logit_scale": 0.5}),
        ("eagle3", {"layer_types": ["sliding_attention"], "sliding_window": 3, "draft_vocab_size": 16}),
        ("eagle3", {"hidden_size": 48, "target_hidden_size": 64}),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}),
    ],
)
def test_step_switches(target, tmp_path, kind, config):
    pair = Pair(target, make_head(tmp_path, kind, target, **config))
    plain, table = Plain(tmp_path, config.get("head_dim", 16)), pair.target.embed(torch.arange(320))
    tapped, window = pair.tapped(TOKENS[:-1]), config.get("sliding_window")
    embedded = plain.weights.get("embed_tokens.weight", table)[TOKENS[1:]]
    last = torch.nn.functional.rms_norm(tapped[:, -1], (64,), *pair.target.norm)
    if kind == "eagle":
        y = inputs = plain.linear(torch.cat([embedded, last], 1), "fc")
    else:
        parts = plain.norm(tapped.flatten(1), "input_norm").split(64, 1)
        joined = torch.cat([plain.norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)], 1)
        y = last if "eagle_config" in config else plain.linear(joined, "fc")
        inputs = torch.cat([plain.norm(embedded, "layers.0.input_layernorm"), plain.norm(y, "layers.0.hidden_norm")], 1)
    for index in range(config.get("num_hidden_layers", 1)):
        y = plain.layer(index, y, plain.norm(y, f"layers.{index}.input_layernorm") if index else inputs, window)
    logits = linear(plain.norm(y, "norm"), plain.weights.get("lm_head.weight", table))
    assert_close(pair.logits(TOKENS), logits * config.get("logit_scale", 1))


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}


@pytest.mark.parametrize(
    ("config", "windows", "bidirectional"),
    [
        (SLIDING, (4, 0), (False, True)),
        (SLIDING | {"sliding_window_non_causal": True}, (4, 0), (True, True)),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 6, "causal": True}}, (6, 6), (False, False)),
        (SLIDING | {"is_causal": False, "sample_from_anchor": True, "logit_scale": 2}, (4, 0), (True, True)),
    ],
)
def test_block_switches(target, tmp_path, config, windows, bidirectional):
    mask = torch.linspace(-1, 1, 64)
    torch.save({"embedding": mask, "mask_token_id": 0}, tmp_path / "mask_embedding.pt")
    pair, plain = Pair(target, make_head(tmp_path, "dflash", target, **config)), Plain(tmp_path, 16)
    table = pair.target.embed(torch.arange(320))
    context = plain.norm(plain.linear(pair.tapped(TOKENS[:-1]).flatten(1), "fc"), "hidden_norm")
    y = torch.stack([table[TOKENS[-1]], *[mask] * 4])
    for index in range(2):
        inputs = torch.cat([context, plain.norm(y, f"layers.{index}.input_layernorm")])
        y = plain.layer(index, y, inputs, windows[index], bidirectional[index])
    logits = linear(plain.norm(y, "norm"), table) * config.get("logit_scale", 1)
    assert_close(pair.logits(TOKENS), logits if config.get("sample_from_anchor") else logits[1:])


def test_blocks_of_several_sequences(target, tmp_path):
    pair = Pair(target, make_head(tmp_path, "dflash", target))
    short, long = pair.logits(TOKENS[:4]), pair.logits(TOKENS)
    pair.head.store_context(pair.tapped(TOKENS[:3]), Batch.build([(Tree.chain(TOKENS[:3]), 0, [5])]), pair.cache)
    blocks = [(Tree.chain(pair.head.block(TOKENS[at])), at, pages) for at, pages in ((3, [5]), (9, PAGES))]
    assert_close(pair.head.draft(Batch.build(blocks), pair.cache), torch.stack([short, long]))


def test_specforge_can_skip_the_norm_before_the_head(target, tmp_path):
    def rename(tensors):
        return {name.replace("layers.0.", "midlayer."): value for name, value in tensors.items()}

    head = make_head(tmp_path / "a", "eagle3", target, architectures=["LlamaForCausalLMEagle3"])
    y = Pair(target, head).first_step(TOKENS)
    expected = linear(y, load_file(head / "model.safetensors")["lm_head.weight"])
    assert_close(Pair(target, rewrite(head, tmp_path / "b", rename, norm_output=False)).logits(TOKENS), expected)


def test_older_tensor_names(target, tmp_path):
    names = {f"fc_norm.{index}.weight": f"aux_norm_{part}.weight" for index, part in enumerate(["low", "mid", "high"])}
    names["layers.1.input_layernorm.weight"] = "layers.1.hidden_norm.weight"
    head = make_head(tmp_path / "a", "eagle3", target, fc_norm=True, num_hidden_layers=2)
    old = rewrite(head, tmp_path / "b", lambda tensors: {names.get(name, name): tensors[name] for name in tensors})
    assert torch.equal(Pair(target, old).logits(TOKENS), Pair(target, head).logits(TOKENS))


@pytest.mark.parametrize("weight_type", ["bfloat16", "int8"])
@pytest.mark.parametrize("kind", ["eagle", "eagle3", "dflash"])
def test_half_heads_on_narrow_targets(target, tmp_path, kind, weight_type):
    head = make_head(tmp_path / "a", kind, target, draft_vocab_size=100)
    half = rewrite(
        head, tmp_path / "b", lambda old: {k: v.half() if v.is_floating_point() else v for k, v in old.items()}
    )
    exact, narrow = Pair(target, head), Pair(target, half, weight_type=weight_type)
    assert torch.cosine_similarity(exact.logits(TOKENS), narrow.logits(TOKENS)).min() > 0.98
    assert narrow.head.streamed_bytes < exact.head.streamed_bytes
    assert narrow.source.weight_bytes(weight_type) < exact.source.weight_bytes("float32")


def test_copies_of_the_targets_tables_are_shared(target, tmp_path):
    head, table = (
        make_head(tmp_path, "eagle", target),
        load_file(target / "model.safetensors")["model.embed_tokens.weight"],
    )
    tensors = {name: value.clone() for name, value in load_file(head / "model.safetensors").items()}
    for change, is_shared in ((0, True), (1, False)):
        table[-1, -1] += change
        save_file(tensors | {"embed_tokens.weight": table, "lm_head.weight": table.half()}, head / "model.safetensors")
        pair = Pair(target, head)
        assert (pair.head._binding.lm_head is pair.target.head) == is_shared
        assert (pair.head._binding.embed == pair.target.embed) == is_shared


def test_variants_of_a_source_load(target, tmp_path):
    head = make_head(tmp_path, "dflash", target, draft_vocab_size=16)
    pair = Pair(target, head)
    for changes in ({"taps": (0, 1)}, {"rope": dataclasses.replace(pair.source.rope, theta=50.0)}):
        assert (Pair(target, head, **changes).logits(TOKENS) - pair.logits(TOKENS)).abs().max() > 0.01
    assert Pair(target, head, token_ids=None).head.token_ids is None
