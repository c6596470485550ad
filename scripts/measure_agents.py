"""Time what agents need most: the prefix cache on disk, and a tool call that copies a file.

python scripts/measure_agents.py disk HuggingFaceTB/SmolLM2-1.7B-Instruct --prompts FILE --folder DIR
python scripts/measure_agents.py copy HuggingFaceTB/SmolLM3-3B --file FILE
"""

import argparse
import json
import os
import sys
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from outrider import LLM, CompletionOutput, SamplingParams
from outrider.text.prompt_files import read_prompts

WARM_UP = [{"role": "user", "content": "Count to twenty, slowly."}]
FIELDS = {"path": {"type": "string"}, "content": {"type": "string"}}
WRITE_FILE = {
    "name": "write_file",
    "description": "Write a text file.",
    "parameters": {"type": "object", "properties": FIELDS, "required": list(FIELDS)},
}


def started(arguments: argparse.Namespace, **options: Any) -> LLM:
    llm = LLM(arguments.model, quantization="int8", **options)
    llm.chat(WARM_UP, SamplingParams(temperature=0, max_tokens=64))
    return llm


def drop_from_memory(folder: str) -> None:
    """Make the next read of these files come from the disk."""
    os.sync()
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk(arguments: argparse.Namespace) -> None:
    text = "\n\n".join(row.text or str(row.messages) for row in read_prompts(arguments.prompts))
    params = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True, logprobs=1)
    with TemporaryDirectory(dir=arguments.folder) as folder:
        options = {"drafter": "none", "kv_cache_dir": folder}
        sides = [started(arguments, drafter="none"), started(arguments, **options)]
        tokens, size = sides[0].get_tokenizer().encode(text), arguments.tokens
        prompts = [{"prompt_token_ids": tokens[turn * size :][:size]} for turn in range(arguments.rounds)]
        seconds, answers = [[], []], [[], []]
        for turn, prompt in enumerate(prompts):
            for side in (turn % 2, 1 - turn % 2):
                start = perf_counter()
                answers[side].append(sides[side].generate(prompt, params)[0].outputs[0])
                seconds[side].append(perf_counter() - start)
        ratios = ", ".join(f"{without / writing:.3f}" for without, writing in zip(*seconds, strict=True))
        print(f"writing, against not: {sum(seconds[0]) / sum(seconds[1]):.3f}x ({ratios})")
        for llm in sides:
            llm.close()
        for turn in ("first", "second"):
            for prompt, read in list(zip(prompts, answers[0], strict=True))[-2:]:
                with started(arguments, **options) as llm:
                    drop_from_memory(folder)
                    [restored] = llm.generate(prompt, params)[0].outputs
                before, after = read.metrics.first_token_seconds, restored.metrics.first_token_seconds
                print(
                    f"first token after a {turn} restart: {after:.2f} s against {before:.2f}, {before / after:.1f}x; "
                    f"same log-probabilities: {restored.logprobs == read.logprobs}"
                )


def copy(arguments: argparse.Namespace) -> None:
    lines, name = arguments.file.read_text(encoding="utf-8").splitlines()[:60], arguments.file.name
    request = (
        f"This is {name}:\n```\n" + "\n".join(lines) + f"\n```\nCall write_file to save an exact copy as old_{name}."
    )
    tools, switches = [{"type": "function", "function": WRITE_FILE}], {"enable_thinking": False}

    def answer(speculate: bool) -> CompletionOutput:
        params = SamplingParams(temperature=0, max_tokens=1200, speculate=speculate, cache_salt=uuid.uuid4().hex)
        [result] = llm.chat([{"role": "user", "content": request}], params, tools=tools, chat_template_kwargs=switches)
        return result.outputs[0]

    with started(arguments) as llm:
        drafted = answer(True)
        if drafted.finish_reason != "stop" or "write_file" not in drafted.text:
            sys.exit(f"the model wrote no whole call, so there is nothing to time: {drafted.text[-200:]!r}")
        plain = answer(False)
    kept = sum(json.dumps(line)[1:-1] in plain.text for line in lines)
    print(f"{len(plain.token_ids)} tokens, which hold {kept} of the {len(lines)} lines")
    slow, fast = plain.metrics, drafted.metrics
    whole = (slow.first_token_seconds + slow.decode_seconds) / (fast.first_token_seconds + fast.decode_seconds)
    print(
        f"{fast.decode_seconds:.1f} s against {slow.decode_seconds:.1f}: "
        f"{slow.decode_seconds / fast.decode_seconds:.2f}x, and {whole:.2f}x with the prompt; "
        f"same tokens: {plain.token_ids == drafted.token_ids}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = parser.add_subparsers(required=True)
    on_disk, copying = jobs.add_parser("disk"), jobs.add_parser("copy")
    for job, run in ((on_disk, disk), (copying, copy)):
        job.add_argument("model")
        job.set_defaults(run=run)
    on_disk.add_argument("--prompts", type=Path, required=True, help="rows that are joined into long prompts")
    on_disk.add_argument("--folder", type=Path, required=True, help="a folder on the disk to measure")
    on_disk.add_argument("--tokens", type=int, default=4000)
    on_disk.add_argument("--rounds", type=int, default=4)
    copying.add_argument("--file", type=Path, required=True, help="a text file, of which 60 lines are copied")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
