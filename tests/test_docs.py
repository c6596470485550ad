"""Every example in the README and docs/ runs, or is in `NOT_RUN` and is parsed.

A page's examples run in order, in this process. Their folder holds tiny models under the names of the real ones.
"""

import argparse
import ast
import gc
import importlib
import json
import math
import re
import runpy
import shlex
import signal
import sys
import tomllib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support.architectures import make_architecture
from support.commands import outrider, parse_outrider
from support.environment import ROOT
from support.manual import PAGES, anchors, commands, examples, links
from support.serving import PATIENCE
from support.tiny import make_model
from support.tiny_gguf import make_gguf
from support.tiny_heads import make_head
from support.tiny_vision import make_image, make_vision_model

from outrider import LLM
from outrider.cli.flags import flag_name
from outrider.config.engine_options import PARALLEL_SIZES
from outrider.server.http_server import Server

NOT_RUN = {
    r"^(pip |python -m build$)": "installs or compiles",
    r"^(OMP_NUM_THREADS=1 )?(pytest|\.ci/run)\b": "runs these tests",
    r"^git diff$": "needs a change to describe; the next command is given one",
    r" --ray |^serve run |serve\.run\(": "starts or joins a Ray cluster",
    r"^torchrun ": "listens beyond loopback, or needs a second machine",
    r"^lm_eval ": "needs lm-eval and its data sets",
    r"^python scripts/check_gpu\.py": "downloads wheels, or needs a GPU",
    r"^python scripts/(ablate|compare|measure)_": "is a long benchmark, or needs other engines",
    r"^python scripts/check_agents\.py": "needs a model that calls tools",
    r"--answers FIRST_RUN": "continues a run of hours",
}
# Added to each command, whose own value they replace.
LIMITS = {
    "generate": "--max-tokens 6",
    "chat": "--max-tokens 6",
    "serve": "--max-tokens 6 --host 127.0.0.1 --port 0",
    "bench": "--max-tokens 6 --limit 2",
    "check": "--max-tokens 6 --limit 2",
    "extract": "--max-tokens 6",
    "train": "--minutes 0.005 --max-model-len 160",
    "export": "",
    "info": "",
    "scripts/load_test.py": "--max-tokens 4 --clients 1,2 --requests 2 --soak 10 --max-growth 1000",
}
QUESTIONS = [f"What is {number} and {number}?" for number in range(6)]
ADDRESS = "127.0.0.1:8000"

pytestmark = pytest.mark.slow


class ParsedError(Exception):
    """Ends a script once it has read its arguments."""


def is_run(example):
    return not any(re.search(pattern, example.text) for pattern in NOT_RUN)


def run_script(path, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [path, *arguments])
        patch.syspath_prepend(ROOT / "scripts")
        runpy.run_path(str(ROOT / path), run_name="__main__")


def parse_script(path, arguments):
    def parse_and_stop(parser, *given):
        assert parser.parse_known_args(*given)[1] == []
        raise ParsedError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ParsedError):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        run_script(path, arguments)


def parse_application(settings):
    """Its keys are the flags of `serve`."""
    parse_outrider(["serve", settings.pop("model"), *(f"{flag_name(key)}={value}" for key, value in settings.items())])


def parse_python(code):
    nodes = list(ast.walk(ast.parse(code)))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("outrider"):
            assert all(hasattr(importlib.import_module(node.module), alias.name) for alias in node.names)
    [call] = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "application"]
    parse_application(ast.literal_eval(call.args[0]))


def parse_command(words):
    match words:
        case ["outrider", *arguments]:
            parse_outrider(arguments)
        case ["torchrun", *arguments]:
            from torch.distributed.run import get_args_parser

            launch = get_args_parser().parse_args(arguments)
            assert (launch.module, launch.training_script) == (True, "outrider")
            options = parse_outrider(launch.training_script_args)
            if launch.training_script_args[0] != "train":
                num_ranks = int(launch.nnodes) * int(launch.nproc_per_node)
                assert math.prod(getattr(options, name) for name in PARALLEL_SIZES) == num_ranks
        case ["python", path, *arguments] if path.startswith("scripts/"):
            parse_script(path, arguments)
        case ["serve", "run", target, *settings]:
            module, name = target.split(":")
            assert callable(getattr(importlib.import_module(module), name))
            parse_application(dict(setting.split("=") for setting in settings))
        case ["pip", *arguments]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
            for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
                assert set(extras.split(",")) <= project["optional-dependencies"].keys()
        case ["pytest" | ".ci/run", *_] | ["OMP_NUM_THREADS=1", "pytest", *_]:
            assert all((ROOT / word.partition("::")[0]).exists() for word in words if "/" in word)
        case _:
            assert words[0] in ("git", "lm_eval") or words == ["python", "-m", "build"], "no parser for this program"


class Reader:
    """Follows one page. Its clients of a server run against the first server that it starts."""

    def __init__(self, page):
        wanted = [example for example in examples(page) if is_run(example)]
        self.clients = [example for example in wanted if ADDRESS in example.text]
        self.others = [example for example in wanted if example not in self.clients]

    def follow(self):
        for example in self.others:
            self.run(example)
        assert not self.clients, "the page starts no server for these"

    def run(self, example):
        try:
            match example.language, shlex.split(example.text) if example.language == "sh" else None:
                case "python", _:
                    self.run_python(example)
                case "json", _:
                    json.loads(example.text)
                case "toml", _:
                    tomllib.loads(example.text)
                case "sh", ["outrider", *arguments]:
                    self.run_outrider(arguments)
                case "sh", ["python", path, *arguments]:
                    with pytest.raises(SystemExit) as ended:
                        run_script(path, [*arguments, *LIMITS[path].split()])
                    assert not ended.value.code
                case language, _:
                    assert language == "text", "teach this test to run it, or give the reason in NOT_RUN"
        except BaseException as error:
            error.add_note(f"{example.place}: {example.text}")
            raise

    def run_python(self, example):
        printed = []
        names = {"print": lambda *values, **_: printed.extend(values)}
        try:
            exec(compile(example.text, example.place, "exec"), names)
        finally:
            for value in names.values():
                if isinstance(value, LLM):
                    value.close()
        assert printed, "an example shows its result"

    def run_outrider(self, arguments):
        options = parse_outrider(arguments)
        limits = LIMITS[arguments[0]].split() * ("--row-costs" not in arguments)
        if options.data_parallel_size > 1:  # in a replica's process, lookup would index the phrase prior
            limits += ["--data-parallel-size", "2", "--drafter", "ngram"]
        if arguments[0] == "serve":
            self.serve([*arguments, *limits])
            return
        status, out, err = outrider(*arguments, *limits, stdin="+ The sky is blue.\n")
        assert status == 0, err
        written = [Path(arguments[index + 1]) for index, word in enumerate(arguments) if word in ("--output", "--plot")]
        assert all(path.exists() for path in written) and (written or out.strip())

    def serve(self, arguments):
        """The server keeps the main thread, as it does for a user, and is visited from another."""
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        interval, run, visits = sys.getswitchinterval(), Server.run, []

        def run_with_visitor(server, announce):
            address = "{}:{}".format(*server._listener.getsockname())
            run(server, lambda: visits.append(visitor.submit(self.visit, address, signal.getsignal(signal.SIGTERM))))

        try:
            with ThreadPoolExecutor(1) as visitor, pytest.MonkeyPatch.context() as patch:
                patch.setattr(Server, "run", run_with_visitor)
                status, _, err = outrider(*arguments)
        finally:
            sys.setswitchinterval(interval)
            for number, handler in handlers.items():
                signal.signal(number, handler)
        assert status == 0, err
        visits[0].result()

    def visit(self, address, stop):
        try:
            with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
                connection.request("POST", "/v1/completions", '{"prompt": "Hi"}', {"Content-Type": "application/json"})
                response = connection.getresponse()
                assert response.status == 200, response.read()
            while self.clients:
                client = self.clients.pop(0)
                self.run(client._replace(text=client.text.replace(ADDRESS, address)))
        finally:
            stop()


def make_adapter(folder, base):
    import peft
    from transformers import AutoModelForCausalLM

    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig()).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, long = tmp_path_factory.mktemp("models"), {"max_position_embeddings": 2048}
    deep = make_model(folder / "deep", num_hidden_layers=30, **long)  # as SmolLM2-135M, whose layers the pages name
    shallow = make_model(folder / "shallow", seed=1, num_hidden_layers=4, **long)
    return {
        "MODEL": deep,
        "ADAPTER": make_adapter(folder / "adapter", deep),
        "OWNER/REPO-GGUF": make_gguf(folder / "gguf" / "model-Q4_K_M.gguf").parent,
        "ibm-granite/granite-3.1-1b-a400m-instruct": make_architecture(folder / "granite", "granitemoe"),
        "HuggingFaceTB/SmolLM2-135M-Instruct": deep,
        "HuggingFaceTB/SmolLM2-360M-Instruct": shallow,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": shallow,
        "HuggingFaceTB/SmolLM3-3B": shallow,
        "HuggingFaceTB/SmolVLM-256M-Instruct": make_vision_model(folder / "vision"),
        "openai-community/gpt2": make_architecture(folder / "gpt2", "gpt2"),
        "drafters/smollm2-360m-instruct": make_head(folder / "head", "eagle3", shallow),
    }


@pytest.fixture
def folder(page, models, tmp_path, monkeypatch):
    """A working folder with what the page takes its reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OUTRIDER_API_KEY", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a model with no stand-in is not fetched
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))  # nor found in the cache
    (no_prior := Future()).set_result(None)  # it is of no use to a random model, and takes seconds to index
    monkeypatch.setattr("outrider.drafters.loader.start_indexing", lambda *_: no_prior)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    for name, model in models.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(model)
    text = "\n".join(example.text for example in examples(page))
    for name in re.findall(r"(?:--prompts|:8000) (\S+)", text):
        lines = ["prompt", *QUESTIONS] if name.endswith(".csv") else [json.dumps({"prompt": one}) for one in QUESTIONS]
        Path(name).write_text("\n".join(lines))
    make_image().save("photo.jpg")
    if "./my-head" in text:
        make_head(tmp_path / "my-head", "eagle3", models["MODEL"])


@pytest.mark.parametrize("page", [page for page in PAGES if any(map(is_run, examples(page)))])
def test_the_examples_run(page, folder):
    Reader(page).follow()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
@pytest.mark.parametrize(
    "example", [one for page in PAGES for one in examples(page) if not is_run(one)], ids=lambda one: one.place
)
def test_an_example_that_cannot_run_here_parses(example):
    if example.language == "python":
        parse_python(example.text)
    else:
        parse_command(shlex.split(example.text))


def test_every_excuse_is_in_use():
    texts = [example.text for page in PAGES for example in examples(page)]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, text) for text in texts)] == []


@pytest.mark.parametrize(
    "script",
    [
        "outrider serve MODEL --ray auto --tensor-parallel 2",
        "outrider serve MODEL --ray auto --quantization int3",
        "torchrun --nnodes 2 --nproc-per-node 4 -m outrider serve MODEL --tensor-parallel-size 4",
        "python scripts/check_gpu.py --gather",
        "pip install . && pip install '.[server]'",
        "pytest; pytest",
    ],
)
def test_a_wrong_example_does_not_parse(script):
    with pytest.raises((AssertionError, ValueError)):
        for command in commands(script):
            parse_command(shlex.split(command))


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    def resolves(link):
        path = ((ROOT / page).parent / link.path).resolve() if link.path else ROOT / page
        return path.exists() and (not link.fragment or link.fragment in anchors(path))

    assert [link.geturl() for link in map(urlsplit, links(page)) if not link.scheme and not resolves(link)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - set(links("README.md")) == set()
