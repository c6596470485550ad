"""The benchmark: its arithmetic on made-up timings, and its fairness on a tiny model. No test depends on a time."""

import json
import sys

import pytest
from support.commands import outrider, refusal
from support.tiny import make_model

from outrider import Metrics
from outrider.jobs.bench import machine
from outrider.jobs.bench.figures import Pair, TimedAnswer, Timing, loops, plain_bytes_per_second, summarise
from outrider.llm.llm_engine import LLMEngine

pytestmark = pytest.mark.slow


def pair(num_tokens, plain_seconds, speculative_seconds, *, steps=1, drafts=0, looping=False):
    tokens = list(range(num_tokens))
    plain = TimedAnswer(tokens, Metrics(num_tokens - 1, 0, 0, 0.5, plain_seconds))
    speculative = TimedAnswer(tokens, Metrics(steps, drafts, num_tokens - 1 - steps, 0.7, speculative_seconds))
    return Pair(1, "task", 10, plain, speculative, looping)


def test_speeds_pool_tokens_and_seconds():
    pairs = [pair(101, 10, 4, steps=40, drafts=200), pair(21, 2, 2, steps=20, drafts=40)]
    figures = summarise([*pairs, pair(101, 10, 0.1, looping=True)], None, first_tokens=True)
    assert (figures["num_prompts"], figures["num_looping"], figures["speedup"]) == (3, 1, 2)
    assert list(figures["plain"].values()) == [10, 1, 1, 0.5]
    assert figures["speculative"] == {
        "tokens_per_second": 20,
        "tokens_per_step": 2,
        "rows_per_step": 5,
        "first_token_seconds": 0.7,
    }
    assert figures["speedup_interval"] == [1, 2.5]


def test_the_interval_keeps_pairs_together():
    pairs = [pair(50, 3 * seconds, seconds) for seconds in (1, 2, 7, 30)]
    assert summarise(pairs, None, first_tokens=True)["speedup_interval"] == pytest.approx([3, 3])


def test_groups_are_timed_by_the_wall():
    figures = summarise([pair(9, 1, 1)], [Timing(100, 4, 100, 2)], first_tokens=False)
    assert (figures["speedup"], figures["speedup_interval"]) == (2, None)
    assert (figures["plain"]["tokens_per_second"], figures["plain"]["first_token_seconds"]) == (25, None)


@pytest.mark.parametrize("only", [pair(1, 0, 0, steps=0), pair(99, 1, 1, looping=True)])
def test_nothing_to_measure_gives_no_figure(only):
    figures = summarise([only], None, first_tokens=True)
    assert figures["speedup"] is figures["speculative"]["tokens_per_step"] is None
    assert plain_bytes_per_second([only], 1, 1, [0]) is None


def test_bytes_read_are_the_weights_and_the_visible_kv():
    # Two steps, which see 11 and 12 tokens in one layer and 4 in the other.
    assert plain_bytes_per_second([pair(3, 2, 1)], 1000, 10, [0, 4]) == (2000 + 10 * (11 + 12 + 4 + 4)) / 2


def test_loops():
    passage = list(range(50))
    assert loops([7] * 40) and loops([*passage, *[1, 2, 3] * 13]) and loops(passage * 2)
    assert not loops([]) and not loops([*passage, *[7] * 20]) and not loops(passage + passage[:40])


def test_row_costs_are_ratios_within_a_round():
    passes = machine.summarise_rounds([{1: 1, 8: 1.5}, {8: 6, 1: 4}, {1: 2, 8: 20}])
    assert passes == [{"rows": 1, "seconds": 2, "ratio": 1}, {"rows": 8, "seconds": 6, "ratio": 1.5}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    monkeypatch.setattr(machine, "_buffer_bytes", lambda: 1 << 20)


@pytest.fixture
def command(model, tmp_path):
    rows = [("writing", "One"), ("qa", "Two"), ("coding", "Three"), ("qa", "Two"), ("qa", "Four"), ("qa", "Five")]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"category": task, "turns": [text * 9]}) for task, text in rows))
    return ("bench", model, "--prompts", path, "--max-tokens", 16, "--ignore-eos")


@pytest.fixture
def runs(monkeypatch):
    """The generations of each call to the engine, the warm-up's two included."""
    calls, run = [], LLMEngine.run

    def recording(runner, generations):
        calls.append(generations)
        return run(runner, generations)

    monkeypatch.setattr(LLMEngine, "run", recording)
    return calls


def test_sides_take_turns_and_share_nothing(command, runs):
    status, out, err = outrider(*command, "--limit", 5, "--temperature", 0.8, "--json")
    report = json.loads(out)
    assert status == 0 and report["identical"] and report["format_version"] == 1 and "1 duplicate" in err
    assert {task: figures["num_prompts"] for task, figures in report["tasks"].items()} == {"chat": 2, "qa": 2}
    timed = [generation for [generation] in runs[2:]]
    assert [generation.params.speculate for generation in timed[::2]] == [False, True, True, False]
    assert len({(generation.params.speculate, generation.params.cache_salt) for generation in timed}) == 2
    for first, second in zip(timed[::2], timed[1::2], strict=True):
        assert first.params.seed == second.params.seed and first.params.cache_salt != second.params.cache_salt
        assert first.result().num_cached_tokens == second.result().num_cached_tokens


def test_shared_prefill_reports_no_first_token_times(command, runs):
    report = json.loads(outrider(*command, "--limit", 1, "--share-prefill", "--json").out)
    assert runs[-1][0].result().num_cached_tokens > 0
    assert report["overall"]["plain"]["first_token_seconds"] is None
    assert "first token" not in outrider(*command, "--limit", 1, "--share-prefill").out


def test_groups_are_equal(command, runs):
    status, out, err = outrider(*command, "--concurrency", 2)
    assert status == 0 and [len(group) for group in runs] == [2] * 6
    assert "last 1 prompt" in err and "wall time" in out


def test_different_tokens_fail_the_run(command, monkeypatch):
    monkeypatch.setattr(Pair, "identical", property(lambda pair: pair.line != 2))
    status, out, err = outrider(*command, "--limit", 2)
    assert status == 1 and "NO" in out and "lines 2" in err


def test_built_in_prompts_and_plot(model, tmp_path):
    status, out, _ = outrider("bench", model, "--max-tokens", 4, "--plot", tmp_path / "speed.svg")
    assert status == 0 and "translation" in out and "Memory bandwidth" in out
    assert [path.name for path in tmp_path.iterdir()] == ["speed.svg"]


def test_row_costs(model, tmp_path):
    report = json.loads(outrider("bench", model, "--row-costs", "--json", "--plot", tmp_path / "rows.png").out)
    assert [one["rows"] for one in report["passes"]] == [1, 2, 4, 6, 8, 12, 16, 24, 32]
    assert report["passes"][0]["ratio"] == 1 and (tmp_path / "rows.png").exists()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--limit 0", "--limit"),
        ("--n 2", "--n"),
        ("--max-tokens 1", "--max-tokens"),
        ("--concurrency 9", "there are 8"),
        ("--concurrency 4 --max-num-seqs 2", "--max-num-seqs"),
        ("--concurrency 2 --share-prefill", "--share-prefill"),
        ("--share-prefill --no-enable-prefix-caching", "prefix cache"),
        ("--row-costs --limit 3", "--limit"),
        ("--row-costs --temperature 0", "--temperature"),
        ("--row-costs --max-model-len 512", "532"),
        ("--plot chart.txt", ".png"),
    ],
)
def test_refusals(model, flags, named):
    assert named in refusal("bench", model, *flags.split())


def test_plot_needs_its_extra(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal("bench", model, "--plot", tmp_path / "speed.png")
