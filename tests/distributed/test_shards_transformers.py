"""The Transformers path over real processes, with MTP layers; and many architectures with threads for ranks."""

import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
from support.architectures import make_architecture
from support.internals import divide_drafters_by, drafter_of, drafting, llm_engine_of, spec_of
from support.scripted import FEW, greedy, random_tokens, token_ids
from support.sharded import LAYOUTS, SHAPES, assert_same_drafts, assert_same_states, both
from support.tiny_mtp import load_target, random_mtp, save_mtp, with_mtp
from support.tiny_vision import about, make_image, make_vision_model
from transformers import core_model_loading

from outrider import LLM
from outrider.batch import Batch, Tree
from outrider.distributed.process_group import ProcessGroup
from outrider.kv_cache import KvCache
from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import ShardedOps, ShardSpec
from outrider.models.sources import open_model
from outrider.ops import select_ops
from outrider.ops.cpu import CpuOps

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]


def count_packed_weights(llm):
    """How many weights this process packs when it loads the MTP layers.

    `streamed_bytes` cannot tell: a kernel set pads each matrix to whole panels of up to 64 outputs, so half of a tiny
    matrix can take as many bytes as all of it.
    """
    counts = []

    def counting(real):
        def pack(self, parts, *args, **kwargs):
            counts.extend(part.numel() for part in parts)
            return real(self, parts, *args, **kwargs)

        return pack

    with pytest.MonkeyPatch.context() as patch:
        for name in ("pack", "pack_experts"):
            patch.setattr(CpuOps, name, counting(getattr(CpuOps, name)))
        drafting(llm, ["mtp"])
    return sum(counts)


@pytest.mark.parametrize(("layout", "kind"), [("tensor", "three"), ("both", "one")])
def test_mtp_gives_one_processs_tokens_and_drafts(tmp_path, layout, kind):
    folder, _, mtp = with_mtp(tmp_path, kind)
    one, many = both(folder, LAYOUTS[layout], drafter="mtp")
    with many:
        for shape in SHAPES.values():
            assert_same_drafts(one, many, ["mtp"], shape)
        assert_same_states(one, many, ["mtp"], list(range(spec_of(one).num_layers + 1)))
        if layout == "tensor":
            runner = llm_engine_of(many)
            whole, divided = (drafter_of(llm).learned[0].streamed_bytes for llm in (one, many))
            sizes = {name: weight.numel() for name, weight in mtp.layers.named_parameters() if weight.ndim > 1}
            total = sum(size for name, size in sizes.items() if ".gate." not in name)  # routers are not packed
            replicated = sum(size for name, size in sizes.items() if "eh_proj" in name)
            assert count_packed_weights(one) == total
            assert count_packed_weights(many) == replicated + (total - replicated) // 2
            assert divided < whole
            options = type(runner.options)(runner.options.model, **LAYOUTS[layout], draft_tensor_parallel_size=1)
            divide_drafters_by(many, options)
            assert count_packed_weights(many) == total
            assert divided <= drafter_of(drafting(many, ["mtp"])).learned[0].streamed_bytes <= whole
            assert_same_drafts(one, many, ["mtp"], SHAPES["tree"])


def test_a_pipeline_takes_mtp_and_images(tmp_path):
    folder = make_vision_model(tmp_path)
    save_mtp(folder, random_mtp(load_target(folder), 1), layout="qwen", count_key="num_mtp_layers")
    one, many = both(folder, LAYOUTS["pipeline"], drafter="mtp")
    with many:
        for shape in SHAPES.values():
            assert_same_drafts(one, many, ["mtp"], shape)
        chats, params = [about(make_image(seed)) for seed in range(2)], greedy(8, hidden_state_layers=[1, 2], **FEW)
        runs = [drafting(llm, ["mtp"], SHAPES["tree"]).chat(chats, params) for llm in (many, one)]
        assert token_ids(runs[0]) == token_ids(runs[1])
        states = [[result.outputs[0].hidden_states for result in results] for results in runs]
        torch.testing.assert_close(*states, atol=3e-4, rtol=1e-4)


def test_a_model_with_recurrent_state_gives_one_processs_drafts(tmp_path):
    one, many = both(with_mtp(tmp_path, "qwen3_next")[0], LAYOUTS["tensor"], drafter="mtp")
    with many:
        assert_same_drafts(one, many, ["mtp"], SHAPES["chain"])


def opened(folder):
    checkpoint = Checkpoint.open(str(folder))
    checkpoint.fetch_weights()
    return open_model(checkpoint, "transformers")


def logits_over_threads(whole, size, num_stages):
    batch, stream = Batch.build([(Tree.chain(random_tokens(9, vocab_size=200)), 0, [0])]), None

    def run(model, ops, shape, is_last):
        with torch.inference_mode():
            given = {} if stream is None else {"stream": stream.clone()}
            hidden = model.forward(batch, KvCache(ops, shape, 1), **given)
            return model.logits(hidden) if is_last else hidden

    with ThreadPoolExecutor(size) as pool:
        for stage in range(num_stages):
            store, ranks = torch.distributed.HashStore(), []
            for group in list(
                pool.map(partial(ProcessGroup, store, size=size, timeout=timedelta(seconds=20)), range(size))
            ):
                group.gather = group.all_gather  # here every rank asks for the logits
                shard = ShardSpec(group.rank, size, stage, num_stages)
                part = whole.for_shard(shard) if size * num_stages > 1 else whole
                with ShardedOps(select_ops("float32"), group).loading(0) as ops:
                    ranks.append((part.load(ops, "float32"), ops, part.cache_shape("float32"), shard.is_last))
            stream = next(iter(list(pool.map(run, *zip(*ranks, strict=True)))))
    return stream


@pytest.mark.parametrize(
    ("model_type", "size", "num_stages", "config"),
    [
        ("llama", 4, 1, {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True}),
        ("gemma2", 2, 2, {}),  # tied tables, a scaled embedding and capped logits
        ("phi3", 2, 1, {}),  # fused matrices, whose outputs are gathered
        ("mixtral", 2, 1, {}),
        ("gpt2", 1, 2, {}),
        ("qwen3_5_text", 1, 2, {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}),
    ],
)
def test_architectures_give_their_whole_logits(tmp_path, caplog, model_type, size, num_stages, config):
    whole = opened(make_architecture(tmp_path, model_type, **config))
    with caplog.at_level(logging.WARNING):
        found = logits_over_threads(whole, size, num_stages)
    torch.testing.assert_close(found, logits_over_threads(whole, 1, 1), atol=3e-4, rtol=0)
    assert not [record for record in caplog.records if record.name == "outrider"]


def test_a_rank_is_not_handed_other_ranks_layers_and_experts(tmp_path, monkeypatch):
    whole = opened(make_architecture(tmp_path, "mixtral", num_hidden_layers=2))
    read, real = [], core_model_loading._materialize_copy
    monkeypatch.setattr(core_model_loading, "_materialize_copy", lambda *args: read.append(1) or real(*args))
    with ShardedOps(select_ops("float32"), None).loading(0) as ops:
        whole.for_shard(ShardSpec(1, 2, 1, 2)).load(ops, "float32")
    names = [name for name in whole.checkpoint.tensors if "layers.0." not in name]
    assert len(read) == len(names) - sum(".experts." in name for name in names) // 2 < len(names)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("gpt2", LAYOUTS["tensor"], "'gpt2' cannot run with tensor_parallel_size 2: it has no tp_plan"),
        ("gemma2", {"tensor_parallel_size": 3}, "tensor_parallel_size 3 does not divide"),
        ("gemma3n_text", LAYOUTS["pipeline"], "cannot run with pipeline_parallel_size 2"),
    ],
)
def test_what_cannot_be_divided_is_refused_by_name(tmp_path, monkeypatch, model_type, options, message):
    monkeypatch.setattr("outrider.distributed.shard_setup.launch", lambda *args, **kwargs: pytest.fail("it started"))
    with pytest.raises(ValueError, match=message):
        LLM(make_architecture(tmp_path, model_type), **options)
