"""Where the peers and their model files are, and how an engine is started from them."""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from peers.llama_server import IkLlamaServer, LlamaServer
from peers.processes import EngineProcess, Worker
from peers.settings import IK_LLAMA, LLAMA, OPENVINO, OURS, SAME_FILE, TRANSFORMERS, Setting


@dataclass(frozen=True)
class Kit:
    threads: int
    openvino_python: Path | None = None
    llama_cpp: Path | None = None
    models: Path | None = None
    ik_llama_cpp: Path | None = None

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--openvino-python", type=Path, help="a Python that has openvino-genai")
        parser.add_argument("--llama-cpp", type=Path, help="the folder with llama-server and libllama.so")
        parser.add_argument("--ik-llama-cpp", type=Path, help="the folder with ik_llama.cpp's llama-server")
        parser.add_argument("--models", type=Path, help="the folder of the peers' model files")
        parser.add_argument("--threads", type=positive, help="for every engine; by default, one for each processor")

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        if sys.platform != "linux":
            raise ValueError("this needs Linux, which can end a stopped worker when its parent dies")
        threads = flags.threads or len(os.sched_getaffinity(0))
        return cls(threads, flags.openvino_python, flags.llama_cpp, flags.models, flags.ik_llama_cpp)

    def peers(self) -> list[str]:
        """Those whose place was given."""
        places = {IK_LLAMA: self.ik_llama_cpp, LLAMA: self.llama_cpp, OPENVINO: self.openvino_python}
        return [engine for engine, place in places.items() if place]

    def check(self, setting: Setting, *, scoring: bool = False) -> None:
        """Fail now for what is missing, rather than an hour in."""
        if setting.engine in (OPENVINO, LLAMA, IK_LLAMA):
            self._program(setting.engine, scoring)
            for model, weights in filter(None, [(setting.model, setting.weights), setting.draft]):
                self.model_file(setting.engine, model, weights)
        elif setting.weights == SAME_FILE:
            self.model_file(OURS, setting.model, SAME_FILE)

    def start(self, setting: Setting, *, scoring: bool = False) -> EngineProcess:
        engine, options = setting.engine, setting.options
        if engine == OURS and setting.weights == SAME_FILE:
            file = self.model_file(engine, setting.model, SAME_FILE)
            return self._worker(sys.executable, "ours", model=str(file), **options)
        if engine == OURS:
            weights = {"quantization" if setting.weights.startswith("int") else "dtype": setting.weights}
            return self._worker(sys.executable, "ours", model=setting.model, **weights, **options)
        if engine == TRANSFORMERS:
            return self._worker(sys.executable, "hugging_face", model=setting.model, dtype=setting.weights, **options)
        program, model = self._program(engine, scoring), self.model_file(engine, setting.model, setting.weights)
        draft = setting.draft and str(self.model_file(engine, *setting.draft))
        if engine == OPENVINO:
            sizes = {"concurrency": setting.concurrency, "cores": psutil.cpu_count(logical=False) or 1}
            return self._worker(str(program), "genai", model=str(model), draft=draft, **sizes, **options)
        if scoring:
            return self._worker(sys.executable, "libllama", library=str(program), model=str(model))
        server = IkLlamaServer if engine == IK_LLAMA else LlamaServer
        return server(program, model, self.threads, setting.concurrency, options | ({"-md": draft} if draft else {}))

    def model_file(self, engine: str, model: str, weights: str) -> Path:
        if self.models is None:
            raise ValueError(f"{engine} needs its own model files; give their folder with --models")
        stem = self.models / Path(model).name
        if (own := self.models / engine / f"{stem.name}-{weights}.gguf").is_file():
            return own  # llama.cpp's converter fuses some tensors in a way that ik_llama.cpp cannot read
        if engine != OPENVINO:
            path = needed = Path(f"{stem}-{weights}.gguf")
            command = f"llama-quantize {stem}-BF16.gguf {path} {weights}"
            if weights in ("BF16", "Q8_0"):
                command = f"python convert_hf_to_gguf.py CHECKPOINT_FOLDER --outtype {weights.lower()} --outfile {path}"
            elif not Path(f"{stem}-BF16.gguf").is_file():
                first = f"python convert_hf_to_gguf.py CHECKPOINT_FOLDER --outtype bf16 --outfile {stem}-BF16.gguf"
                command = f"{first} && {command}"
        else:
            path = Path(f"{stem}-openvino-{weights}")
            needed, groups = path / "openvino_model.bin", " --group-size 64 --ratio 1.0" if weights == "int4" else ""
            command = (
                f"optimum-cli export openvino -m {model} --task text-generation-with-past "
                f"--weight-format {weights}{groups} {path}"
            )
        if not needed.is_file():
            raise ValueError(f"{needed} is missing; make it with: {command}")
        return path

    def _program(self, engine: str, scoring: bool) -> Path:
        if engine == OPENVINO:
            flag, path, wanted = "--openvino-python", self.openvino_python, "a Python that has openvino-genai"
        else:
            name = "libllama.so" if scoring else "llama-server"
            flag, folder = ("--llama-cpp", self.llama_cpp) if engine == LLAMA else ("--ik-llama-cpp", self.ik_llama_cpp)
            path, wanted = folder and folder / name, f"the folder that has {name}"
        if path is None or not path.is_file():
            raise ValueError(f"{engine} was not found{f' at {path}' if path else ''}; give {wanted} with {flag}")
        return path.absolute()

    def _worker(self, python: str, name: str, **options: Any) -> EngineProcess:
        return Worker(python, f"peers.workers.{name}", self.threads, **options)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
