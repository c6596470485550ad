"""Structured output and bad words: valid answers, equal to plain decoding, with drafts that obey the grammar."""

import itertools
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from enum import StrEnum

import pytest
from support.internals import engine_of, grammar_compiler_of, llm_engine_of, scheduler_of, spec_of, tokenizer_of
from support.scripted import (
    Branching,
    Chain,
    Custom,
    Random,
    alone,
    answer,
    ids,
    is_idle,
    plain,
    small_pool,
    speculating,
    token_ids,
    total,
)
from support.tiny import SPECIAL_TOKENS, make_model
from support.tiny_heads import make_head
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from outrider import LLM, InputError, SamplingParams, StructuredOutputsParams
from outrider.batch import Tree
from outrider.cli.flags import Flags
from outrider.engine.planner import FixedPlanner
from outrider.llm.structured_output import ConstraintCompiler
from outrider.text.grammar.compiler import vocabulary_of
from outrider.text.grammar.matcher import LlguidanceMatcher, TimeBudget
from outrider.text.grammar.sources import build
from outrider.text.grammar.trial import _walk
from outrider.text.replies.events import Thinking
from outrider.text.replies.tools import grammar

SCHEMA = {
    "type": "object",
    "properties": {
        "the colour": {"enum": ["red", "green and blue"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 999},
        "note": {"type": "string", "maxLength": 6},
    },
    "required": ["the colour", "count", "note"],
    "additionalProperties": False,
}
SENTENCE = "it was not for you that this is on the table"
SAMPLING = [
    {},
    {"temperature": 1.5},
    {"temperature": 1.5, "top_k": 3},
    {"temperature": 1, "top_p": 0.7, "min_p": 0.05, "repetition_penalty": 1.3},
]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    return plain(folder)


def shaped(form, **fields):
    return SamplingParams(**{"temperature": 0, "seed": 0, "max_tokens": 120, "structured_outputs": form} | fields)


def encode(llm, text):
    return tokenizer_of(llm).encode(text, add_special_tokens=False)


def fits_schema(text):
    value = json.loads(text)
    assert list(value) == SCHEMA["required"] and value["the colour"] in ("red", "green and blue")
    return 0 <= value["count"] <= 999 and len(value["note"]) <= 6


@pytest.fixture(scope="module")
def batch(llm):
    """Prompts, their options, their plain results and the draws."""
    params = [shaped({"json": SCHEMA}, seed=seed, trace=True, **fields) for seed, fields in enumerate(SAMPLING)]
    prompts = [f"prompt {index}" for index in range(len(params))]
    results, draws = alone(llm, prompts, params)
    assert all(fits_schema(result.outputs[0].text) for result in results)
    return prompts, params, results, draws


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[a-c]{3}/é\d"}, r"[a-c]{3}/é\d"),
        ({"choice": ['say "no"', "😀\n", "a\\b"]}, r'say "no"|😀\n|a\\b'),
        ({"choice": ["a <|im_start|> b"]}, r"a <\|im_start\|> b"),
        ({"regex": r"<\|im_end\|>[a-c]?<\|im_end\|>"}, r"<\|im_end\|>[a-c]?<\|im_end\|>"),
        ({"choice": ["", "a"]}, "a?"),
        ({"choice": list(StrEnum("Unimportable", ["yes", "no"]))}, "yes|no"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "n=" digit digit\ndigit ::= [0-9]'}, r"n=\d\d"),
        ({"json": '{"const": [1, {"a": 2}]}'}, r'\[1, ?\{"a": ?2\}\]'),
        ({"json": {"const": [1, {"a": 2}]}, "disable_any_whitespace": True}, r'\[1,\{"a":2\}\]'),
        ({"json": {"const": [1]}, "whitespace_pattern": r"\t{1,2}"}, r"\[\t*1\t*\]"),
        (
            {"json": {"type": "object", "properties": {"a": {"const": 1}}}, "disable_additional_properties": True},
            r'\{("a": ?1)?\}',
        ),
    ],
)
def test_answers_take_the_form(llm, form, pattern):
    [result] = llm.generate("go", shaped(form, temperature=2, n=6))
    for output in result.outputs:
        assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop"


def test_json_object(llm):
    bias = dict.fromkeys(encode(llm, '"') + encode(llm, "}"), 30)
    assert isinstance(json.loads(answer(llm, "go", shaped({"json_object": True}, logit_bias=bias)).text), dict)


@pytest.mark.parametrize("trigger", ["@", "<|im_start|>"])
def test_a_trigger_starts_its_tag(llm, trigger):
    tag = {"structures": [{"begin": trigger + "f=", "schema": {"const": 7}, "end": ";"}], "triggers": [trigger]}
    params = shaped({"structural_tag": tag}, logit_bias={encode(llm, trigger)[0]: 100}, skip_special_tokens=False)
    assert answer(llm, "go", params).text.startswith(f"{trigger}f=7;" * 2)


@pytest.mark.parametrize("drafter", ["lookup", "ngram", "suffix", ["lookup", "ngram"], "self", "other", "merged"])
@pytest.mark.parametrize("shape", [{}, {"speculative_token_tree": [(0,), (1,), (0, 0), (0, 0, 0), (1, 0)]}])
def test_every_drafter_gives_the_plain_text(folder, batch, drafter, shape, tmp_path):
    prompts, params, expected, _ = batch
    other = str(make_model(tmp_path, seed=1))
    drafter = {"self": str(folder), "other": other, "merged": ["lookup", other]}.get(str(drafter), drafter)
    results = LLM(folder, drafter=drafter, **shape).generate(prompts, params)
    assert token_ids(results) == token_ids(expected)
    assert not shape or total(results, "num_accepted_tokens") > total(results, "num_steps")


@pytest.mark.parametrize("wrong_at", [None, 1, 2, 3, 4, 5, "branching", "random"])
def test_illegal_drafts_change_nothing_and_are_never_run(folder, batch, wrong_at, capfd):
    prompts, params, expected, _ = batch
    llm = speculating(folder, None, 8)
    requests = [llm_engine_of(llm).prepare(*pair) for pair in zip(prompts, params, strict=True)]
    draws = batch[3]
    drafters = {"branching": Branching(draws), "random": Random(draws)}
    engine_of(llm).drafter = drafters.get(wrong_at) or Chain(draws, wrong_at)
    list(llm_engine_of(llm).run(requests))
    results = [generation.result() for generation in requests]
    assert token_ids(results) == token_ids(expected) and capfd.readouterr().err == ""
    assert wrong_at == 1 or total(results, "num_accepted_tokens")
    for generation, result in zip(requests, results, strict=True):
        matcher, [output] = generation.rules.grammar.matcher(frozenset()), result.outputs
        known = 1
        for step in output.steps:
            paths = [output.token_ids[:known]]
            for token, parent in zip(step.tokens[1:], step.parents[1:], strict=True):
                paths.append([*paths[parent], token])
                assert matcher._start.native.validate_tokens(paths[-1]) == len(paths[-1])
            known += 1 + len(step.accepted)


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
@pytest.mark.parametrize("num_drafts", [None, 3])
def test_heads_give_the_plain_text(tmp_path, kind, num_drafts):
    target = make_model(tmp_path / "target", num_hidden_layers=3)
    llm = LLM(target, drafter=str(make_head(tmp_path / "head", kind, target)), num_speculative_tokens=num_drafts)
    params = shaped({"json": SCHEMA}, temperature=1, bad_words=["zz"])
    output = answer(llm, "go", params)
    assert output.token_ids == answer(llm, "go", replace(params, speculate=False)).token_ids
    assert fits_schema(output.text) and (num_drafts is None or output.metrics.num_accepted_tokens > 5)


def test_drafts_past_the_end_are_dropped(folder, llm):
    tokens = encode(llm, "{7}")
    fast = speculating(folder, Custom(lambda request: Tree.chain([*tokens, 2, *tokens])), 8)
    output = answer(fast, "go", shaped({"choice": ["{7}"]}, trace=True))
    assert output.token_ids == tokens and [step.tokens for step in output.steps] == [tokens[:2]]


@pytest.mark.parametrize("drafter", ["lookup", "ngram", ["lookup", "suffix"]])
def test_forced_text_takes_one_step(folder, drafter):
    llm = LLM(folder, drafter=drafter, num_speculative_tokens=40)
    output = answer(llm, "go", shaped({"choice": [SENTENCE]}))
    assert output.text == SENTENCE and output.metrics.num_steps == 1
    assert answer(llm, "go", shaped({"choice": [SENTENCE]}, speculate=False)).metrics.num_draft_tokens == 0


def test_forced_text_is_drafted_after_each_branch(folder):
    paths = [(rank, *[0] * depth) for depth in range(30) for rank in (0, 1)]
    llm = LLM(folder, speculative_token_tree=paths)
    output = answer(llm, "go", shaped({"regex": f"#[12] {SENTENCE}"}))
    assert output.text[3:] == SENTENCE and output.metrics.num_steps == 1


def test_lookup_goes_on_after_forced_text(folder):
    llm = LLM(folder, num_speculative_tokens=8)
    output = answer(llm, "#1234=QWERTY #1234=QWERTY ", shaped({"regex": "#1234=[A-Z]{9}"}, trace=True))
    assert output.steps[0].tokens == encode(llm, "#1234=QWE")


def test_chains_only(folder, batch):
    prompts, params, expected, _ = batch
    llm = LLM(folder)
    planner = engine_of(llm).planner = FixedPlanner([(0,)] * 6)
    planner._budget = replace(planner._budget, shape=None, chains=True)
    results = llm.generate(prompts, params)
    assert token_ids(results) == token_ids(expected) and total(results, "num_accepted_tokens")
    steps = [step for result in results for step in result.outputs[0].steps]
    assert all(step.parents == list(range(-1, len(step.tokens) - 1)) for step in steps)


def test_free_requests_keep_speculating(folder, llm):
    prompts = [f"prompt {index}" for index in range(8)]
    params = [shaped({"json": SCHEMA})] + [shaped(None, seed=i, max_tokens=21, ignore_eos=True) for i in range(1, 8)]
    expected, draws = alone(llm, prompts, params)
    results = speculating(folder, Chain(draws), 4).generate(prompts, params)
    assert token_ids(results) == token_ids(expected)
    assert [result.outputs[0].metrics.num_steps for result in results[1:]] == [4] * 7


def test_preemption_and_interrupts(folder, llm, batch):
    prompts, params, expected, _ = batch
    small = LLM(folder, num_speculative_tokens=3, **small_pool(llm, 6))
    assert token_ids(small.generate(prompts, params)) == token_ids(expected) and scheduler_of(small).num_preemptions
    generation = llm_engine_of(small).prepare(prompts[1], params[1])
    for _ in llm_engine_of(small).run([generation]):
        for request in scheduler_of(small).running:
            if request.num_generated < 20 and request.num_pending == 1:
                request.constraint.advance(0)
                request.replay()
    assert token_ids([generation.result()]) == token_ids(expected[1:2])


def test_the_grammar_binds_from_the_token_after_the_reasoning(folder, llm):
    marker, prose = 1, encode(llm, " and it was")
    lark = grammar(['answer: "[" /[0-9]/ "]"'], Thinking("<think>", "<|im_start|>", True), {"<|im_start|>": marker})
    free = answer(llm, "go", shaped({"grammar": lark}, max_tokens=8, min_tokens=8))
    assert marker not in free.token_ids and free.finish_reason == "length"
    # The marker wins as soon as it may, and the opening keeps it from being the first token, which is never a draft.
    lark = lark.replace("start: ", 'start: "ab" ')
    params = shaped({"grammar": lark}, logit_bias={marker: 100})
    fast = speculating(folder, Custom(lambda request: Tree.chain([request.tokens[-1], marker, *prose])), 6)
    output = answer(fast, "go", params)
    assert output.token_ids == answer(llm, "go", params).token_ids and output.metrics.num_accepted_tokens
    assert re.fullmatch(r"ab\n*\[\d\]", output.text)


def test_a_grammar_that_cannot_roll_back(folder, llm):
    params = shaped({"grammar": f'start: word "{SENTENCE}"\nword[max_tokens=4]: /[a-z]+/'})
    output = answer(LLM(folder, speculative_token_tree=[(0,), (1,), (0, 0), (1, 0)]), "go", params)
    assert output.token_ids == answer(llm, "go", params).token_ids and output.text.endswith(SENTENCE)


@pytest.mark.parametrize("stop", [0, 2])
def test_any_stop_token_ends_a_complete_answer_only(llm, stop):
    params = shaped({"regex": "[0-9]{3,}"}, stop_token_ids=[0], logit_bias={stop: 100})
    assert answer(llm, "go", params).token_ids[3:] == [stop]
    assert answer(llm, "go", replace(params, min_tokens=5)).token_ids[5:] == [stop]


def test_ignore_eos_runs_to_the_end_of_the_grammar(llm):
    output = answer(llm, "go", shaped({"regex": "[0-9]{1,7}"}, ignore_eos=True, logit_bias={2: 100}))
    assert len(output.text) == 7 and output.finish_reason == "stop"


def test_filters_see_only_allowed_tokens(llm):
    form = {"regex": "[0-9]{8}"}
    assert answer(llm, "go", shaped(form, temperature=3, top_k=1)).text == answer(llm, "go", shaped(form)).text


def test_allowed_tokens_may_spell_forced_text_their_own_way(llm):
    letters = [encode(llm, letter)[0] for letter in " the"]
    assert answer(llm, "go", shaped({"choice": [" the"]}, allowed_token_ids=letters)).token_ids == letters


def test_a_dead_end_or_a_failure_ends_only_its_request(llm, monkeypatch):
    real = LlguidanceMatcher.advance
    [spoiler] = encode(llm, "!")
    monkeypatch.setattr(LlguidanceMatcher, "advance", lambda self, token: real(self, 0 if token == spoiler else token))
    params = [shaped({"regex": "[0-9]{2}"}, min_tokens=4), shaped({"regex": "![0-9]"}), shaped({"json": SCHEMA})]
    short, failed, good = generations = [llm_engine_of(llm).prepare("go", each) for each in params]
    list(llm_engine_of(llm).run(generations))
    for generation, cause in (
        (short, "with min_tokens leaves no choice for token 3"),
        (failed, "could not be followed at token 2"),
    ):
        with pytest.raises(InputError, match=f"^structured_outputs {cause}") as raised:
            generation.result()
        assert raised.value.field == "structured_outputs"
    assert fits_schema(good.result().outputs[0].text) and is_idle(llm)


def test_a_wider_model_and_a_tokenizer_that_llguidance_cannot_read(tmp_path):
    wide = make_model(tmp_path / "wide", vocab_size=400)
    (wide / "tokenizer.json").write_bytes((make_model(tmp_path / "narrow") / "tokenizer.json").read_bytes())
    assert fits_schema(answer(LLM(wide), "go", shaped({"json": SCHEMA}, logit_bias={399: 100, 320: 100})).text)
    words = LLM(make_model(tmp_path / "words", vocab_size=40), num_speculative_tokens=4)
    output = answer(words, ids([5]), shaped({"regex": " w7 w8 w9( w3| w4)"}))
    assert output.token_ids[:3] == [7, 8, 9] and output.token_ids[3:] in ([3], [4])


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {"structured_outputs": form}
            for form in (
                "json",
                {},
                {"jsno": {}},
                {"regex": "a", "choice": ["a"]},
                {"json_object": False},
                {"json": "{"},
                {"json": [1]},
                {"json": {"type": "colour"}},
                {"json": {"type": "array", "contains": {"const": 1}}},
                {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
                {"json": {"x-guidance": 1}},
                {"json_object": True, "whitespace_pattern": "("},
                {"regex": "(?=a)"},
                {"regex": "a" * 2_000_000},
                {"regex": "\ud800"},
                {"regex": "a{20000}"},
                {"regex": "a", "disable_any_whitespace": True},
                {"choice": []},
                {"choice": "yes"},
                {"grammar": "start: missing"},
                {"grammar": "root ::= ("},
                {"grammar": "start: <[9999]>"},
                {"grammar": "start: " + "(" * 50_000},
                {"structural_tag": {"structures": [{"begin": "a", "schema": {}, "end": ""}], "triggers": ["b"]}},
                {"structural_tag": {}},
            )
        ),
        {"structured_outputs": {"regex": "[0-9]+"}, "allowed_token_ids": [1]},
        {"min_tokens": 4, "structured_outputs": {"choice": ["a", "b"]}},
        {"bad_words": "word"},
        {"bad_words": [" "]},
        {"bad_words": ["a"] * 2000},
    ],
)
def test_bad_options_are_refused_before_they_run(llm, fields, capfd):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))}") as caught:
        llm_engine_of(llm).prepare("go", SamplingParams(**fields))
    assert len(str(caught.value)) < 600 and capfd.readouterr() == ("", "")


def test_a_reference_is_never_fetched(llm, tmp_path):
    (target := tmp_path / "schema.json").write_text('{"type": "integer"}')
    with pytest.raises(ValueError, match=r"keep each \$ref within the schema"):
        llm_engine_of(llm).prepare("go", shaped({"json": {"$ref": target.as_uri()}}))


def test_threads_share_compiled_grammars(folder):
    llm = LLM(folder)
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda i: answer(llm, "go", shaped({"choice": [f"n{i // 2}"]})).text, range(160)))
    assert texts == [f"n{i // 2}" for i in range(160)]
    cache = grammar_compiler_of(llm).compile.cache_info()
    assert cache.hits and cache.currsize == cache.maxsize


def test_options_survive_json_and_the_flag():
    params = Flags({"structured_outputs": json.dumps({"json": SCHEMA}), "bad_words": ["a"]}).sampling_params(
        default_max_tokens=9
    )
    assert params.structured_outputs == StructuredOutputsParams(json=SCHEMA)
    assert SamplingParams(**json.loads(json.dumps(asdict(params)))) == params


def test_a_class_gives_its_schema():
    model = type("Model", (), {"model_json_schema": staticmethod(lambda: SCHEMA)})
    assert json.loads(StructuredOutputsParams(json=model).json) == SCHEMA


def test_long_chains_of_references_and_many_choices(llm):
    chain = {f"a{index}": {"$ref": f"#/$defs/a{index + 1}"} for index in range(4000)} | {"a4000": {"const": 5}}
    assert answer(llm, "go", shaped({"json": {"$ref": "#/$defs/a0", "$defs": chain}})).text == "5"
    words = [f"word {index}" for index in range(5000)]
    assert answer(llm, "go", shaped({"choice": words})).text in words


@pytest.mark.parametrize("pipeline", [True, False])
def test_a_tokenizer_with_byte_fallback(tmp_path, monkeypatch, pipeline):
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    stages = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(stages))
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(make_model(tmp_path) / "tokenizer.json"))
    llm = LLM(tmp_path, num_speculative_tokens=4)
    if not pipeline:
        monkeypatch.setattr(tokenizer_of(llm), "pipeline_json", lambda: None)
    assert answer(llm, "a", shaped({"choice": ["ab a é"]})).text == "ab a é"
    assert fits_schema(answer(llm, "a", shaped({"json": SCHEMA})).text)
    assert ("outrider" in grammar_compiler_of(llm)._vocabulary.decode_str([300])) == pipeline


def test_a_banned_phrase_takes_effect_on_the_same_token_as_in_plain_decoding(folder, llm):
    params = shaped(None, max_tokens=30, allowed_token_ids=encode(llm, "0123"))
    [free], draws = alone(llm, ["go"], [params])
    text = free.outputs[0].text
    for start in range(6):
        phrase = text[start : start + 2]
        banning = replace(params, bad_words=[phrase])
        output = answer(speculating(folder, Chain(draws), 6), "go", banning)
        assert phrase not in output.text and output.text.startswith(text[: text.index(phrase) + 1])
        assert output.token_ids == answer(llm, "go", banning).token_ids


@pytest.mark.parametrize(
    "form",
    [
        {"regex": "a?" * 100_000},
        {"json": {"type": "string", "allOf": [{"pattern": f"a.{{{gap}}}b"} for gap in range(10, 40)]}},
    ],
    ids=["compiling", "patterns"],
)
def test_a_constraint_that_takes_too_long_is_refused(llm, monkeypatch, form):
    monkeypatch.setattr("outrider.text.grammar.trial.TRIAL_SECONDS", 0.5)
    with pytest.raises(ValueError, match=r"more than 0\.5 seconds.*simplify it"):
        answer(llm, "go", shaped(form))
    monkeypatch.undo()
    assert answer(llm, "go", shaped({"choice": [text := str(len(str(form)))]})).text == text


def test_a_constraint_is_tried_past_its_first_token(llm):
    vocabulary = vocabulary_of(tokenizer_of(llm), spec_of(llm).vocab_size)
    matcher = build("start: /[a-z]{5}/", vocabulary)
    _walk(matcher, lambda count: 0)
    assert matcher.is_stopped() and not matcher.is_error()


def test_a_dead_helper_is_replaced(llm):
    assert answer(llm, "go", shaped({"regex": "before"})).text == "before"
    for helper in grammar_compiler_of(llm)._trials._idle:
        helper.process.kill()
        helper.process.wait()
    assert answer(llm, "go", shaped({"regex": "after"})).text == "after"


def test_no_helper_outlives_close(llm):
    compiler = ConstraintCompiler(tokenizer_of(llm), spec_of(llm).vocab_size)
    compiler.make(shaped({"regex": "a"}), frozenset())
    pool = compiler._compiler._trials
    [helper] = pool._idle
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(compiler.make, shaped({"regex": "a?" * 100_000}), frozenset())
        while pool._idle:
            time.sleep(0.01)
        compiler.close()
        assert helper.process.poll() is not None
        with pytest.raises(RuntimeError, match="closed"):
            slow.result()
    assert not pool._idle


@pytest.fixture
def slow_clock(monkeypatch):
    """Call it with the seconds that each piece of work on a grammar is to take."""

    def install(seconds):
        monkeypatch.setattr("outrider.text.grammar.matcher.thread_time", itertools.count(0, seconds).__next__)

    return install


def test_a_slow_grammar_ends_only_its_request(llm, slow_clock):
    slow_clock(0.1)
    params = [shaped({"regex": "[a-z]{200}"}), shaped(None, max_tokens=30, ignore_eos=True)]
    slow, free = generations = [llm_engine_of(llm).prepare("go", each) for each in params]
    list(llm_engine_of(llm).run(generations))
    with pytest.raises(InputError, match=r"followed at token \d of .*more than 50 ms a token"):
        slow.result()
    assert len(free.result().outputs[0].token_ids) == 30 and is_idle(llm)


def test_slow_drafts_are_dropped_and_change_nothing(folder, llm, slow_clock):
    params = shaped({"regex": "[a-z]{60}"})
    [expected], draws = alone(llm, ["go"], [params])
    fast = speculating(folder, Chain(draws), 8)
    slow_clock(0)
    usual = answer(fast, "go", params)
    slow_clock(0.015)
    slowed = answer(fast, "go", params)
    assert slowed.token_ids == usual.token_ids == expected.outputs[0].token_ids
    assert slowed.metrics.num_draft_tokens < usual.metrics.num_draft_tokens / 2


def test_one_pause_does_not_count_against_a_grammar(monkeypatch):
    monkeypatch.setattr("outrider.text.grammar.matcher.thread_time", iter([0, 1, 1, 61, 61, 63]).__next__)
    budget = TimeBudget(seconds_per_token=1)
    for _ in range(3):
        with budget:
            pass
    budget.add_token()
    assert (budget.seconds, budget.excess) == (63, 2)


@pytest.mark.parametrize("items", [{"enum": ["a", "aa", "b", "c"]}, {"type": "string", "maxLength": 2}])
def test_a_model_that_would_repeat_items_cannot(folder, llm, items):
    schema = {"type": "array", "items": items, "minItems": 4, "maxItems": 4, "uniqueItems": True}
    bias = {encode(llm, letter)[0]: weight for letter, weight in (("a", 40), ('"', 30))}
    params = [shaped({"json": schema}, logit_bias=bias, **fields) for fields in SAMPLING]
    expected, draws = alone(llm, ["go"] * 4, params)
    assert all(len(set(json.loads(result.outputs[0].text))) == 4 for result in expected)
    assert token_ids(speculating(folder, Chain(draws), 6).generate(["go"] * 4, params)) == token_ids(expected)


def continued(llm, prefill, form):
    messages = [{"role": "user", "content": "go"}, {"role": "assistant", "content": prefill}]
    [result] = llm.chat(messages, shaped(form), continue_final_message=True, add_generation_prompt=False)
    return prefill + result.outputs[0].text


@pytest.mark.parametrize(
    "prefill", ["{", '{"the col', '{"the colour": "green and', '{\n  "the colour" : "red",\n  "count": 12']
)
def test_a_grammar_goes_on_from_a_prefill(llm, prefill):
    assert fits_schema(continued(llm, prefill, {"json": SCHEMA}))


def test_a_prefill_may_be_whole_or_hold_items_but_must_fit(llm):
    assert continued(llm, "yes", {"choice": ["yes", "no"]}) == "yes"
    pair = {"json": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 2}}
    assert [json.loads(continued(llm, f"[{first},", pair)) for first in (1, 2)] == [[1, 2], [2, 1]]
    for prefill, form in (("Sure: {", {"json": SCHEMA}), ("[1,1]", pair), ("[1 2", {"json": {}})):
        with pytest.raises(InputError, match=r"continue_final_message .* does not fit structured_outputs"):
            continued(llm, prefill, form)


def test_an_ordinary_added_token_can_be_a_label(tmp_path):
    pipeline = Tokenizer.from_file(str(make_model(tmp_path / "narrow") / "tokenizer.json"))
    pipeline.add_tokens(labels := ["<spam>", "<ham>"])
    pipeline.save(str(make_model(tmp_path / "wide", vocab_size=pipeline.get_vocab_size()) / "tokenizer.json"))
    llm = LLM(tmp_path / "wide", num_speculative_tokens=4)
    for form, text in (
        ({"choice": labels}, "{}"),
        ({"choice": [f"it is {label}." for label in labels]}, "it is {}."),
        ({"regex": "<[a-z]+>"}, "{}"),
        ({"json": {"enum": labels}}, '"{}"'),
        ({"grammar": 'start: "<spam>" | "<ham>"'}, "{}"),
        ({"grammar": 'start: "=" (<spam> | <ham>)'}, "={}"),
    ):
        for label in labels:
            output = answer(
                llm, "go", shaped(form, logit_bias={pipeline.token_to_id(label): 100, encode(llm, " ")[0]: 50})
            )
            assert output.text == text.format(label) and pipeline.token_to_id(label) in output.token_ids


def test_the_helper_starts_without_torch():
    code = "import sys; sys.modules['torch'] = None; import outrider.text.grammar.trial"
    subprocess.run([sys.executable, "-c", code], check=True)
