"""scripts/compare_peers.py, with scripted engines whose speeds are made up, and with our own on a tiny model."""

import hashlib
import json
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.environment import ROOT
from support.tiny import make_model

from outrider import LLM, SamplingParams

SCRIPTS = ROOT / "scripts"
CONDITIONS = {"cpu": "a processor", "threads": 2, "max_tokens": 128, "large": "a/L", "medium": "a/M", "small": "a/S"}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")]


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    names = ("chart", "scenarios", "kit", "llama_server", "processes", "prompts", "quality", "report")
    names += ("results", "settings", "runs")
    return SimpleNamespace(**{name: import_module(f"peers.{name}") for name in names})


def pace(setting):
    """Tokens a second in prefill and in decoding. Each peer leads somewhere, and each at another setting."""
    options = setting.options
    if setting.engine == "Outrider":
        return 300, 12 if options.get("drafter") == "none" else 30
    if setting.engine == "ik_llama.cpp":
        speculation = 6 * (options.get("--spec-type") == "draft:n_max=7,p_min=0.5")
        return (100 if "-rtr" in options else 150) + 10 * (setting.weights == "Q4_0"), 9 + speculation
    if setting.engine == "llama.cpp":
        return 60, 10 if options["-fa"] == "on" else 7
    if setting.engine == "Transformers":
        return 20, 2
    return 50, 12 if setting.draft and options.get("num_assistant_tokens") == 5 else 7 - len(options) / 10


class Stage:
    """Starts scripted engines, and notes what they are asked."""

    def __init__(self, peers, path, *, fails=lambda setting, prompt: None, limit=48, version="1"):
        self.calls, self.open, self.fails, self.version = [], [], fails, version
        self.most_open, self.results = 0, peers.results.Results(path)
        self.results.begin(CONDITIONS)
        prompts = SimpleNamespace(
            benchmark=[[number] for number in range(100, 112)],
            tuning=lambda: [[1], [2], [3]],
            short=lambda count, spare=True: [[200 + number] for number in range(count)],
            long=lambda count, length: [[length + number] * length for number in range(count)],
            passages=lambda count, length, model: [[300 + number] * length for number in range(count)],
        )
        interleaver = peers.runs.Interleaver(self.results, self.start, [0])
        engines, models = (
            ["ik_llama.cpp", "llama.cpp", "OpenVINO GenAI", "Transformers"],
            ["a/L", "a/M", "a/S", ["a/H"]],
        )
        self.scenarios = peers.scenarios.Scenarios(None, interleaver, prompts, engines, *models, 128, limit)

    def start(self, setting):
        def call(method, prompts=None, max_tokens=0, exact=False, rows=0):
            if method == "row_costs":
                return {"rows": rows, "one_row_seconds": 0.04, "seconds": 0.04 + rows / 1250, "ratio": 1 + rows / 50}
            self.calls.append((str(setting), prompts[0][0]))
            self.fails(setting, prompts[0][0])
            loops = setting.model == "a/H" or (prompts == [[105]] and setting.engine == "ik_llama.cpp")
            answer, length = [7] * max_tokens if loops else list(range(max_tokens)), sum(map(len, prompts))
            prefill, decoding = (speed / (2 if length == 4000 else 1) for speed in pace(setting))
            cached = length // 2 if setting.engine == "ik_llama.cpp" else 0
            seconds, wait = (max_tokens - 1) / decoding, (length - cached) / prefill
            times = {"seconds": wait + seconds, "first_token_seconds": wait, "decode_seconds": seconds}
            native = {"kernel_seconds": 0.88 * seconds, "lookup_seconds": 0, "peak_bytes": 1e8}
            return {"answers": [answer] * len(prompts), "num_cached_tokens": cached, **times, **native}

        self.open.append(setting)
        self.most_open = max(self.most_open, len(self.open))
        return SimpleNamespace(version=self.version, call=call, close=lambda: self.open.remove(setting))

    def timed(self):
        return [(setting, prompt) for setting, prompt in self.calls if 100 <= prompt < 200]


def row(text, start):
    return next(line for line in text.splitlines() if line.startswith(f"| {start}"))[2:-2].split(" | ")


def test_the_table_sets_us_against_the_tuned_peers(peers, tmp_path):
    def refuse(setting, prompt):
        if (setting.engine, setting.model) == ("ik_llama.cpp", "a/H"):
            raise peers.processes.EngineError("unknown architecture")

    stage = Stage(peers, tmp_path / "results.jsonl", fails=refuse)
    for scenario in peers.scenarios.SCENARIOS[:-1]:
        stage.scenarios.run(scenario)
    text = peers.report.markdown(peers.results.Results(tmp_path / "results.jsonl"))

    assert text.startswith("At 8 bits, Outrider's default decodes 2.00 times as fast as the strongest peer: ik_llama")
    # One peer loops on one of the twelve prompts, which then counts for nobody.
    best = ["3.0x, missed", "30.0", "15.0, ik_llama.cpp Q8_0", "2.00x", "2.00 to 2.00", "11"]
    assert row(text, "The default drafter, int8")[1:] == best
    assert row(text, "Our kernels' gain, int4")[3:5] == ["10.0, llama.cpp Q4_0", "1.20x"]
    assert row(text, "Our speculation's gain, int8")[4] == "2.50x"
    assert row(text, "The peers' speculation's gain, int8")[4] == "1.50x"
    # Each row has its own fastest peer, and cached tokens are not counted as read.
    assert row(text, "Prefill, bfloat16")[1:5] == ["1.2x", "300.0", "150.0, ik_llama.cpp BF16", "2.00x"]
    assert row(text, "Plain decoding, bfloat16")[3:] == ["10.0, llama.cpp BF16", "1.20x", "1.20 to 1.20", "3"]
    assert row(text, "Prefill, int4")[3] == "160.0, ik_llama.cpp Q4_0"
    assert row(text, "Prefill, the same Q4_K_M")[3] == "150.0, ik_llama.cpp Q4_K_M"
    # Plain speed is timed even on a model that only loops, against the peers that load it.
    assert row(text, "Prefill, H in int8")[3:5] == ["60.0, llama.cpp Q8_0", "5.00x"]
    assert row(text, "tune/H/8/ik_llama.cpp")[2] == "unknown architecture"
    assert row(text, "Plain decoding at 4,000")[1:5] == ["0.78x, missed", "6.0", "12.0", "0.50x"]
    assert row(text, "A pass of 24 rows")[1:5] == ["at most 1.3x, missed", "59 ms", "40 ms", "1.48x"]
    assert row(text, "A pass of 12 rows against one, int4")[1] == "at most 1.5x"
    assert row(text, "Share of a step")[1:3] == ["under 10%", "12.0%"]
    assert "not measured" not in text and "Mean KL" not in text
    assert not stage.open and stage.most_open <= 7


def test_a_plain_peer_is_the_strongest_if_its_speculation_loses(peers, tmp_path):
    stage = Stage(peers, tmp_path / "results.jsonl", limit=2)
    replace(stage.scenarios, engines=["llama.cpp"]).run("int8")
    for run in stage.results.of("int8"):
        run["engines"]["peer speculative"]["decode_seconds"] *= 2
    text = peers.report.markdown(stage.results)
    assert row(text, "The default drafter, int8")[3:5] == ["10.0, llama.cpp Q8_0", "3.00x"]
    assert row(text, "The default drafter, int4")[2] == row(text, "Prefill, int8")[2] == "not measured"


def test_engines_rotate_within_each_task_and_see_each_prompt_once(peers, tmp_path):
    stage = Stage(peers, tmp_path / "results.jsonl")
    stage.scenarios.run("medium")
    timed = stage.timed()
    firsts = [setting for setting, _ in timed[::4]]
    assert len(set(timed)) == len(timed) == 48
    assert all(firsts[number] != firsts[number + 6] for number in range(6)) and firsts[0] != firsts[1]


def test_a_resumed_scenario_goes_on_in_fresh_processes(peers, tmp_path):
    def interrupt(setting, prompt):
        if prompt == 103 and setting.engine == "Outrider":
            raise KeyboardInterrupt

    path = tmp_path / "results.jsonl"
    first = Stage(peers, path, fails=interrupt)
    with pytest.raises(KeyboardInterrupt):
        first.scenarios.run("medium")
    assert not first.open
    with path.open("a") as file:
        file.write('{"heat": "medium", "si')

    second = Stage(peers, path, limit=6)
    second.scenarios.run("medium")
    assert sorted(prompt for _, prompt in second.calls) == sorted([0, 103, 104, 105] * 4)
    assert len(peers.results.Results(path).of("medium")) == 6

    second.results.forget("medium")
    third = Stage(peers, path, limit=1)
    third.scenarios.run("medium")
    assert [prompt for _, prompt in third.calls] == [0, 100] * 4


def test_a_failed_setting_is_reported_and_a_changed_best_setting_is_not_mixed_in(peers, tmp_path):
    def refuse(setting, prompt):
        if "p_min=0.5" in str(setting):
            raise peers.processes.EngineError("too many")

    path = tmp_path / "results.jsonl"
    stage = Stage(peers, path, fails=refuse, limit=2)
    stage.scenarios.run("medium")
    assert "p_min=0.5 | too many |" in peers.report.markdown(stage.results)
    stage.results.forget("tune")
    with pytest.raises(ValueError, match=r"begun with other engines.*--again"):
        Stage(peers, path).scenarios.run("medium")
    with pytest.raises(ValueError, match=r"no longer the fastest.*--only medium --again"):
        Stage(peers, path).scenarios.run("tune")


def test_another_build_does_not_continue_a_scenario(peers, tmp_path):
    Stage(peers, tmp_path / "results.jsonl", limit=2).scenarios.run("medium")
    stage = Stage(peers, tmp_path / "results.jsonl", limit=3, version="2")
    with pytest.raises(ValueError, match="1, not 2; take it from its start with --only medium --again"):
        stage.scenarios.run("medium")
    stage.scenarios.restart(["medium"])
    stage.scenarios.run("medium")
    assert [run["engines"]["default"]["version"] for run in stage.results.of("medium")] == ["2"] * 3


def test_a_restart_that_the_tuning_refuses_keeps_the_old_runs(peers, tmp_path):
    stage = Stage(peers, tmp_path / "results.jsonl", limit=2)
    stage.scenarios.run("int8")
    with pytest.raises(ValueError, match="--only tune --again"):
        replace(stage.scenarios, engines=["llama.cpp"]).restart(["int8"])
    assert len(stage.results.of("int8")) == 2


@pytest.mark.parametrize("text", ["notes", "notes\n", '{"turns": ["Hi"]}\n', '{"format_version": 99}\n'])
def test_a_foreign_file_is_refused(peers, tmp_path, text):
    (tmp_path / "other").write_text(text)
    with pytest.raises(ValueError, match="line 1: not a result"):
        peers.results.Results(tmp_path / "other")


def test_the_file_keeps_the_keys_of_its_first_format(peers, tmp_path):
    Stage(peers, path := tmp_path / "results.jsonl").results.add_run("int8", {"ours": {}})
    assert json.loads(path.read_text().splitlines()[-1]) == {"heat": "int8", "sides": {"ours": {}}}
    assert peers.results.Results(path).of("int8") == [{"scenario": "int8", "engines": {"ours": {}}}]


def test_other_conditions_are_refused(peers, tmp_path):
    Stage(peers, tmp_path / "results.jsonl")
    with pytest.raises(ValueError, match="threads 2, and this run has 4"):
        peers.results.Results(tmp_path / "results.jsonl").begin(CONDITIONS | {"threads": 4})


def test_a_missing_model_file_comes_with_its_command(peers, tmp_path):
    kit = peers.kit.Kit(1, Path(sys.executable), tmp_path, tmp_path)
    with pytest.raises(ValueError, match=r"optimum-cli export openvino -m a/L .*int4"):
        kit.check(peers.settings.Setting("OpenVINO GenAI", "a/L", "int4"))
    with pytest.raises(ValueError, match="llama-server with --llama-cpp"):
        kit.check(peers.settings.Setting("llama.cpp", "a/L", "Q4_0"))
    with pytest.raises(ValueError, match="llama-server with --ik-llama-cpp"):
        kit.check(peers.settings.Setting("ik_llama.cpp", "a/L", "Q4_0"))
    with pytest.raises(ValueError, match=r"--outtype bf16 .* && llama-quantize .*L-Q4_K_M.gguf Q4_K_M"):
        kit.check(peers.settings.Setting("Outrider", "a/L", "Q4_K_M"))


def test_a_peer_may_have_its_own_copy_of_a_file(peers, tmp_path):
    (tmp_path / "ik_llama.cpp").mkdir()
    files = [tmp_path / "ik_llama.cpp/L-Q8_0.gguf", tmp_path / "L-Q8_0.gguf"]
    for file in files:
        file.touch()
    kit = peers.kit.Kit(1, models=tmp_path)
    assert [kit.model_file(engine, "a/L", "Q8_0") for engine in ("ik_llama.cpp", "llama.cpp")] == files


def test_ik_llamas_drafts_after_the_end_token_are_not_counted(peers):
    server = SimpleNamespace(_request=lambda route, body: {"tokens": [4, 5, 6]})
    result, answer = {"generated_text": "abc", "tokens_predicted": 7}, peers.llama_server.IkLlamaServer._answer
    assert [answer(server, result | {"stopped_eos": ended})[1] for ended in (True, False)] == [4, 7]


def test_ik_llama_streams_and_forgets_earlier_biases(peers):
    events = b'data: {"content": "a"}\n\ndata: {"generated_text": "a", "timings": {}}\n\ndata: [DONE]\n\n'
    server = SimpleNamespace(_read=lambda route, body: events if body == {"stream": True, "logit_bias": []} else b"")
    assert peers.llama_server.IkLlamaServer._complete(server, {}) == {"generated_text": "a", "timings": {}}


def test_flags_may_be_bare_or_repeated(peers):
    flags = {"-t": 1, "-rtr": True, "--spec-type": ["suffix", "draft"]}
    assert " ".join(peers.llama_server._words(flags)) == "-t 1 -rtr --spec-type suffix --spec-type draft"


def test_the_chart_names_each_engine(peers, tmp_path):
    pytest.importorskip("matplotlib")
    stage = Stage(peers, tmp_path / "results.jsonl")
    stage.scenarios.run("int8")
    peers.chart.write_chart(stage.results, tmp_path / "speed.svg")
    drawn = (tmp_path / "speed.svg").read_text()
    for label in ("Outrider, default", "ik_llama.cpp, S draft", "llama.cpp, plain", "30.0  (2.0x)", "to ik_llama.cpp"):
        assert label in drawn


def test_long_prompts_are_exact_and_share_nothing_with_the_benchmark(peers, tmp_path):
    model, path = make_model(tmp_path / "model"), tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"<{number}>" * 100}) + "\n" for number in range(54)))
    prompts = peers.prompts.Prompts(path, str(model))
    long = prompts.long(2, 700)
    texts = list(map(prompts._tokenizer.decode, long))
    assert list(map(len, long)) == [700, 700] and all("saying what it reports." in text for text in texts)
    assert "<48>" in texts[0] and "<48>" not in texts[1] and "<47>" not in texts[0]
    with pytest.raises(ValueError, match="use a longer file"):
        prompts.long(4, 700)
    passages = prompts.passages(2, 300, str(model))
    assert list(map(len, passages)) == [300, 300] and prompts._tokenizer.decode(passages[0]).startswith("<48>")


def test_our_engine_answers_as_the_library_does_and_is_held_still(peers, tmp_path):
    model, prompt = str(make_model(tmp_path)), [5, 6, 7, 5, 6]
    with LLM(model, quantization="int8", drafter="none") as llm:
        [expected] = llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=12))
    with closing(peers.kit.Kit(1).start(peers.settings.ours(model, 8, "ngram", profile=True))) as engine:
        reply, process = engine.call("generate", prompts=[prompt], max_tokens=12), psutil.Process(engine.child.pid)
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
    assert reply["answers"] == [expected.outputs[0].token_ids] and reply["drafters"] == ["ngram"]
    assert 0 < reply["kernel_seconds"] < reply["decode_seconds"]
    assert not process.is_running()
    assert hashlib.sha256().hexdigest()[:8] not in engine.version  # the digest of no code at all


def test_quality_is_scored_on_the_right_positions(peers, tmp_path):
    model = str(make_model(tmp_path))
    reference = peers.quality.Reference(peers.kit.Kit(1), model, [[5, 6, 7], list(range(10, 80))], 6)
    exact, coarse = (
        peers.quality.means(reference.compare(peers.quality.scoring_setting(model, name)))
        for name in ("float32", "int4")
    )
    assert exact[1] < 1e-8 and exact[2] == 1 and coarse[1] > 1e-5


def test_a_stopped_worker_dies_with_its_parent():
    code = (
        "import signal, sys; from peers.processes import Process; engine = Process(['sleep', '600'], 1); "
        "engine.child.send_signal(signal.SIGSTOP); print(engine.child.pid, flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=SCRIPTS, **pipes) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
        parent.kill()
    wait_for(lambda: is_dead(worker))


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")
