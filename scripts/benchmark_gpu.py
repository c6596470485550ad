"""The benchmark stages of check_gpu.py: an 8B-shaped Llama with random weights, and the README's command."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from outrider.batch import PAGE_SIZE
from outrider.config import EngineOptions, SamplingParams
from outrider.files import read_optional_json, write_json
from outrider.jobs.bench.machine import NUM_CONTEXT_TOKENS, measure_row_costs
from outrider.llm.llm_engine import LLMEngine
from outrider.models.checkpoint import Checkpoint
from outrider.models.heads.formats import eagle3_config
from outrider.models.hub import cached_model, locate
from outrider.models.spec import DecoderSpec
from outrider.models.weights import TensorInfo
from outrider.ops.devices import choose_device, synchronize

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,  # so that the caches fill the GPU, as a user's would
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
README_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
README_ARGUMENTS = ("Why is the sky blue?", "--quantization", "int8")
README_SHAPE = LLAMA_8B | {
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_key_value_heads": 32,
    "tie_word_embeddings": True,
}
TINY = {
    "vocab_size": 400,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
ROW_COUNTS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128)
# The best path, and at each of its six depths three more candidates.
TREE = [(0,) * depth + (rank,) for depth in range(6) for rank in range(4)]
PROMPT = [3 + position % 300 for position in range(NUM_CONTEXT_TOKENS)]
NUM_ROUNDS = 3


class RandomCheckpoint(Checkpoint):
    """A folder with only a config. Each tensor is drawn when it is asked for."""

    def __init__(self, folder: Path, config: dict[str, Any], shapes: dict[str, Any], device: torch.device) -> None:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        super().__init__(locate(str(folder), needs_tokenizer=False))
        self._device = device
        for name, shape in shapes.items():
            self.tensors[name] = TensorInfo(tuple(shape), torch.int64 if name == "d2t" else torch.bfloat16, folder, 0)

    def fetch_weights(self) -> None:
        pass

    def load(self, name: str) -> torch.Tensor:
        shape = self.tensors[name].shape
        if name == "d2t":
            return torch.zeros(shape, dtype=torch.int64)
        weight = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return weight.normal_(0, shape[1] ** -0.5) if len(shape) == 2 else weight.fill_(1)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))


def open_llm_engine(root: Path, config: dict[str, Any], device: torch.device) -> LLMEngine:
    spec = DecoderSpec.from_config(config)
    target = RandomCheckpoint(root / "target", config, spec.tensor_shapes(), device)
    write_tokenizer(target.folder, spec.vocab_size)
    size, depth = min(32000, spec.vocab_size // 2), spec.num_layers
    own = {
        "num_hidden_layers": 1,
        "draft_vocab_size": size,
        "eagle_aux_hidden_state_layer_ids": [1, depth // 2, depth - 1],
    }
    shapes = eagle3_config(config | own, (), spec).shapes | {"lm_head.weight": (size, spec.hidden_size), "d2t": (size,)}
    head = RandomCheckpoint(root / "head", config | own, shapes, device)
    options = EngineOptions(target.name, drafter=head.name, speculative_token_tree=TREE, device=str(device))
    with patch.object(Checkpoint, "open", lambda name, **_: {target.name: target, head.name: head}[name]):
        return LLMEngine(options)


def step_seconds(llm_engine: LLMEngine, num_tokens: int) -> tuple[float, float]:
    """The time of a decoding step, and its rows."""
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
    generation = llm_engine.prepare({"prompt_token_ids": PROMPT}, params)
    for _ in llm_engine.run([generation]):
        pass
    metrics = generation.result().outputs[0].metrics
    return metrics.decode_seconds / metrics.num_steps, 1 + metrics.num_draft_tokens / metrics.num_steps


def judged(name: str, value: float, form: str, *, least: float | None = None, most: float | None = None) -> None:
    bound, met = (f"at least {least:{form}}", value >= least) if least else (f"at most {most:{form}}", value <= most)
    print(f"{name}: {value:{form}}; target {bound}: {'met' if met else 'MISSED'}")


def measure_engine(config: dict[str, Any], device: torch.device, num_tokens: int, results: Path) -> None:
    with tempfile.TemporaryDirectory() as root:
        llm_engine, started = open_llm_engine(Path(root), config, device), perf_counter()
        llm_engine.share_gpu(2)
        plain = llm_engine.with_drafters(llm_engine.drafters.select(()))
        plain.load()
    print(f"Loaded and warmed up in {perf_counter() - started:.0f} s")
    report = measure_row_costs(plain, lambda done, total: None, ROW_COUNTS)
    bandwidth = report["memory_bytes_per_second"]
    print(f"{report['gpu'] or report['cpu']}, torch {torch.__version__}, {report['kernels']} kernels")
    for one in report["passes"]:
        print(f"  {one['rows']:3} rows  {one['seconds'] * 1e3:7.2f} ms  {one['ratio']:.2f}x")
    judged(
        "A pass of 64 rows over one of 1",
        next(p["ratio"] for p in report["passes"] if p["rows"] == 64),
        ".2f",
        most=1.2,
    )

    def median_step(llm_engine: LLMEngine) -> tuple[float, float]:
        _, *rounds = (step_seconds(llm_engine, num_tokens) for _ in range(1 + NUM_ROUNDS))
        return statistics.median(seconds for seconds, _ in rounds), rounds[0][1]

    seconds, _ = median_step(plain)
    read = plain.engine.model.streamed_bytes + plain.cache_shape.page_bytes * (len(PROMPT) + num_tokens / 2) / PAGE_SIZE
    print(f"Plain decoding: {1 / seconds:.1f} tokens/s, reading {read / seconds / 1e9:.0f} GB/s")
    if bandwidth:
        judged(f"Its share of the measured {bandwidth / 1e9:.0f} GB/s", read / seconds / bandwidth, ".0%", least=0.7)
    report |= {"model": "random Llama", "plain_step_seconds": seconds, "plain_bytes_per_second": read / seconds}
    write_json(results, report)

    drafting = plain.with_drafters(llm_engine.drafters)
    eagle_seconds, rows = median_step(drafting)
    print(f"An EAGLE-3 step of depth 6: {eagle_seconds * 1e3:.2f} ms for {rows:.1f} rows; the head is random")
    judged("That step over a plain one", eagle_seconds / seconds, ".2f", most=1.6)
    counts = {"plain": dict(plain.engine.runner.counts), "eagle3": dict(drafting.engine.runner.counts)}
    print(f"Counts: {counts}")
    write_json(results, report | {"eagle3_step_seconds": eagle_seconds, "eagle3_rows": rows, "counts": counts})
    runners: list[Any] = [plain.engine.runner, drafting.engine.runner]
    if device.type == "cuda" and (refused := runners[0].graphs.refused | runners[1].graphs.refused):
        raise SystemExit(f"These ran without graphs: {refused}")


def measure_baseline(config: dict[str, Any], device: torch.device, num_tokens: int, results: Path) -> None:
    import transformers

    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**config), dtype=torch.bfloat16)
    prompt = torch.tensor([PROMPT], device=device)

    def seconds_for(count: int) -> float:
        synchronize(device)
        started = perf_counter()
        model.eval().generate(prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0)
        synchronize(device)
        return perf_counter() - started

    seconds_for(4)
    steps = [(seconds_for(1 + num_tokens) - seconds_for(1)) / num_tokens for _ in range(NUM_ROUNDS)]
    seconds, report = statistics.median(steps), read_optional_json(results, "remove it")
    print(f"Transformers {transformers.__version__}, generate: {1 / seconds:.1f} tokens/s")
    if "plain_step_seconds" in report:
        judged("Our plain decoding over that", seconds / report["plain_step_seconds"], ".2f", least=1)
    write_json(results, report | {"transformers_step_seconds": seconds})


def write_random_model(folder: Path, config: dict[str, Any], device: torch.device) -> None:
    spec = DecoderSpec.from_config(config)
    checkpoint = RandomCheckpoint(folder, config, spec.tensor_shapes(), device)
    save_file({name: checkpoint.load(name).cpu() for name in checkpoint.tensors}, folder / "model.safetensors")
    write_tokenizer(folder, spec.vocab_size)


def measure_readme(config: dict[str, Any], device: torch.device, num_tokens: int, results: Path) -> None:
    """Time the whole command, with Triton's cache empty and then full. The Hub's model is used if it is cached."""
    figures: dict[str, Any] = {"model": README_MODEL}
    with tempfile.TemporaryDirectory() as root:
        arguments = [README_MODEL, *README_ARGUMENTS]
        if device.type == "cpu" or cached_model(README_MODEL) is None:
            write_random_model(folder := Path(root, "model"), config, device)
            arguments = [str(folder), *README_ARGUMENTS, "--ignore-eos", "--max-tokens", str(num_tokens)]
            figures["model"] = "random weights of its shape, so the drafts say nothing"
        print(f"The README's command, on {figures['model']}")
        # With its device named, a failure on the GPU cannot pass for a slow run.
        command = [sys.executable, "-m", "outrider", "generate", *arguments, "--device", device.type]
        environment = os.environ | {"TRITON_CACHE_DIR": str(Path(root, "triton"))}
        for name in ("first", "second") if device.type == "cuda" else ("first",):
            started = perf_counter()
            done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"The README's command failed:\n{done.stderr}")
            seconds, speed = perf_counter() - started, done.stderr.splitlines()[-1]
            print(f"  {name} run: {seconds:.1f} s in all; {speed}")
            figures[name] = {"seconds": seconds, "speed": speed}
    write_json(results, read_optional_json(results, "remove it") | {"readme": figures})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=("engine", "baseline", "readme"))
    parser.add_argument("results", type=Path, help="a JSON file, which the later stages add to")
    parser.add_argument("--tiny", action="store_true", help="on the CPU with a tiny model, whose figures mean nothing")
    options = parser.parse_args()
    config, num_tokens = (LLAMA_8B | TINY, 12) if options.tiny else (LLAMA_8B, 128)
    try:
        device = choose_device("cpu" if options.tiny else "cuda")
    except ValueError as error:
        parser.error(str(error))
    torch.manual_seed(0)
    if options.stage == "engine":
        options.results.unlink(missing_ok=True)
        measure_engine(config, device, num_tokens, options.results)
    elif options.stage == "readme":
        measure_readme(config if options.tiny else README_SHAPE, device, 2 * num_tokens, options.results)
    else:
        measure_baseline(config, device, num_tokens // 2, options.results)


if __name__ == "__main__":
    main()
