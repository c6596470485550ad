"""Programs written for vLLM, with only the package's name changed."""

import asyncio
import json
import shutil
from dataclasses import asdict

import pytest
from support.scripted import answer, greedy, random_tokens, total
from support.tiny import make_model

from outrider import LLM, EngineArgs, InputError, TextPrompt
from outrider.benchmarks.datasets import add_dataset_parser, get_samples
from outrider.engine.arg_utils import AsyncEngineArgs
from outrider.inputs import TokensPrompt
from outrider.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from outrider.utils.argparse_utils import FlexibleArgumentParser
from outrider.v1.engine.async_llm import AsyncLLM
from outrider.v1.metrics.reader import Counter, Gauge, Histogram, Vector

pytestmark = pytest.mark.usefixtures("no_prior")

CHAT = [{"role": "user", "content": "How deep is the lake?"}]
TOOLS = [{"type": "function", "function": {"name": "sound_depth", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=4096)
    settings = {"eos_token_id": 2, "temperature": 0.6, "top_k": 7, "max_new_tokens": 9, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model=model, drafter="ngram", enable_chunked_prefill=True) as llm:
        yield llm


def by_name(metrics):
    return {metric.labels.get("finished_reason", metric.name.removeprefix("vllm:")): metric for metric in metrics}


def test_a_script_takes_the_engines_flags_beside_its_own(model):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--own_flag")
    parser.set_defaults(model=str(model))
    words = "--max_model_len=1k --no-enable-prefix-caching --drafter ngram suffix --block-size 16 --own_flag a_b"
    args = parser.parse_args(words.split())
    engine_args = EngineArgs.from_cli_args(args)
    assert vars(args).pop("own_flag") == "a_b" and "--max-num-seqs" in parser.format_help()
    for llm in (LLM(**vars(args)), LLM(**asdict(engine_args)), LLM.from_engine_args(engine_args)):
        assert (llm.max_model_len, llm.info["prefix_cache"], len(llm.info["drafters"])) == (1000, False, 2)
    engine_args.enable_lora = True
    with pytest.raises(InputError, match="enable_lora"):
        LLM.from_engine_args(engine_args)
    with pytest.raises(InputError, match="did you mean 'max_model_len'"):
        EngineArgs(model="m", max_model_length=5)


def test_the_default_parameters_are_the_models_and_can_be_changed(llm):
    params = llm.get_default_sampling_params()
    assert params == SamplingParams(temperature=0.6, top_k=7, max_tokens=9)
    params.structured_outputs = StructuredOutputsParams(choice=["north", "south"])
    assert answer(llm, TextPrompt(prompt="Which way?"), params).text in ("north", "south")
    assert llm.get_default_sampling_params().structured_outputs is None
    params.min_tokens = 10
    with pytest.raises(InputError, match=r"min_tokens \(10\) is above max_tokens"):
        llm.generate("Which way?", params)


def test_a_bad_generation_config_is_named(model, tmp_path):
    (shutil.copytree(model, tmp_path / "model") / "generation_config.json").write_text('{"top_p": 3}')
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p"):
        LLM(tmp_path / "model", drafter="none").get_default_sampling_params()


def test_top_p_0_keeps_the_likeliest_token(llm):
    assert answer(llm, "lake", greedy(12, temperature=2, top_p=0)).text == answer(llm, "lake", greedy(12)).text


def test_a_change_reaches_the_next_request_and_not_a_running_one(llm):
    params = greedy(30, logit_bias={100: 100})
    expected, pieces = answer(llm, "lake", params).text, llm.stream("lake", params)
    first = next(pieces)
    params.temperature, params.logit_bias[100], params.max_tokens = 2, -100, 4
    assert first + "".join(pieces) == expected
    tokens = answer(llm, "lake", params).token_ids
    assert len(tokens) == 4 and 100 not in tokens


def test_parameters_are_copied_once_for_a_call(llm, monkeypatch):
    copied, clone, one, other = [], SamplingParams.clone, greedy(1), greedy(2)
    monkeypatch.setattr(SamplingParams, "clone", lambda self: copied.append(self) or clone(self))
    llm.generate(["a"] * 3, one)
    results = llm.generate(["a"] * 3, [one, other, one])
    assert copied == [one, one, other] and [len(result.outputs[0].token_ids) for result in results] == [1, 2, 1]


def test_tools_and_a_tools_result_reach_the_prompt(llm):
    later = [
        *CHAT,
        {"role": "assistant", "content": "A call."},
        {"role": "tool", "content": "12 m", "tool_call_id": "a"},
    ]
    results = llm.chat([CHAT, later], greedy(1), tools=TOOLS)
    first, second = (llm.get_tokenizer().decode(result.prompt_token_ids) for result in results)
    assert "sound_depth" in first and "sound_depth" in second and "12 m" in second
    assert llm.chat(CHAT, greedy(1), tools=[])[0].prompt_token_ids == llm.chat(CHAT, greedy(1))[0].prompt_token_ids
    for bad in ({"tools": TOOLS[0]}, {"tools": [len]}, {"tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS}}):
        with pytest.raises(InputError, match="tools"):
            llm.chat(CHAT, **bad)


def test_metrics_add_up_the_steps_of_all_calls(model):
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    llm = LLM(model, speculative_config=config, disable_log_stats=False, max_num_seqs=None)
    assert by_name(llm.get_metrics())["spec_decode_num_accepted_tokens_per_pos"].values == [0, 0, 0]
    prompt, params = TokensPrompt(prompt_token_ids=random_tokens(40)), greedy(40, trace=True, allowed_token_ids=[7, 8])
    results = llm.generate(prompt, params) + llm.generate([prompt, "lake"], params)
    lengths = [len(step.accepted) for result in results for step in result.outputs[0].steps if len(step.tokens) > 1]
    metrics = by_name(llm.get_metrics())
    for name, value in {
        "spec_decode_num_drafts": len(lengths),
        "spec_decode_num_draft_tokens": total(results, "num_draft_tokens"),
        "spec_decode_num_accepted_tokens": sum(lengths),
        "prompt_tokens": sum(len(result.prompt_token_ids) for result in results),
        "prefix_cache_hits": 32,
        "generation_tokens": 120,
        "length": 3,
    }.items():
        assert isinstance(metrics[name], Counter) and metrics[name].value == value
    depths, sizes = metrics["spec_decode_num_accepted_tokens_per_pos"], metrics["request_generation_tokens"]
    assert isinstance(depths, Vector) and depths.values == [sum(n > depth for n in lengths) for depth in range(3)]
    assert depths.values[0] > depths.values[2] > 0
    assert isinstance(sizes, Histogram) and (sizes.count, sizes.sum) == (3, 120)
    assert [sizes.buckets[bound] for bound in ("20.0", "50.0", "+Inf")] == [0, 3, 3]
    assert isinstance(metrics["num_requests_running"], Gauge) and metrics["num_requests_running"].value == 0
    next(pieces := llm.stream("lake", greedy(None)))
    pieces.close()
    assert by_name(llm.get_metrics())["abort"].value == 1


def test_each_kind_of_async_output_adds_up_to_the_same_answers(model, llm):
    params = greedy(24, n=2, temperature=0.9, logprobs=1, trace=True)
    [whole] = llm.generate("lake", params)
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, drafter="none", disable_log_stats=True))

    async def main():
        streams = []
        for params.output_kind in RequestOutputKind:  # Each request keeps the kind that it was given.
            streams.append(engine.generate(prompt="lake", sampling_params=params, request_id=params.output_kind.name))
        return [[output async for output in stream] for stream in streams]

    cumulative, deltas, [final] = asyncio.run(main())
    assert by_name(engine.get_metrics())["generation_tokens"].value == 3 * 2 * 24
    engine.shutdown()
    assert [output.finished for output in deltas] == [False] * (len(deltas) - 1) + [True]
    for expected in whole.outputs:
        parts = [part for output in deltas for part in output.outputs if part.index == expected.index]
        assert "".join(part.text for part in parts) == expected.text
        assert [token for part in parts for token in part.token_ids] == expected.token_ids
        assert [entry for part in parts for entry in part.logprobs] == expected.logprobs
        assert sum(len(part.steps) for part in parts) == 23
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert cumulative[-1].outputs[expected.index].text == final.outputs[expected.index].text == expected.text
    with pytest.raises(ValueError, match="closed"):
        engine.get_metrics()


def test_benchmark_prompts_are_random_or_come_from_a_file(llm, tmp_path):
    add_dataset_parser(parser := FlexibleArgumentParser())
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "One?"}\n{"turns": ["Two?"]}\n')

    def prompts(*words):
        return [one.prompt for one in get_samples(parser.parse_args(["--num-prompts=3", *words]), llm.get_tokenizer())]

    from_file = "--dataset-name=custom", f"--dataset-path={path}", "--disable-shuffle"
    assert prompts(*from_file, "--skip-chat-template") == ["One?", "Two?", "One?"]
    conversations = prompts(*from_file, "--enable-multimodal-chat", "--no-oversample")
    assert conversations == [[{"role": "user", "content": text}] for text in ("One?", "Two?")]
    templated = llm.get_tokenizer().decode(llm.chat(conversations[0], greedy(1))[0].prompt_token_ids)
    assert prompts(*from_file)[0] == templated
    drawn = prompts("--random-input-len=20")
    assert len(set(drawn)) == 3 and drawn == prompts("--random-input-len=20") != prompts(
        "--random-input-len=20", "--seed=1"
    )
    with pytest.raises(InputError, match="hf is not supported"):
        prompts("--dataset-name=hf", "--dataset-path=owner/name")
