"""Time one streaming client against the Python API, and an edit with `prediction` against plain decoding.

    python scripts/measure_server.py URL --prompts FILE --quantization int8
    python scripts/measure_server.py URL --edit FILE --instruction "Rename x to y."

The first form loads the server's model in this process too, and the two take turns on each prompt.
"""

import argparse
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from openai import OpenAI

from outrider import LLM, SamplingParams
from outrider.text.prompt_files import read_prompts

WARM_UP = [{"role": "user", "content": "Count to twenty, slowly."}]


class Run(NamedTuple):
    text: str
    seconds: float
    decode_seconds: float


def timed(stream: Callable[[], Iterable[str]]) -> Run:
    started = perf_counter()
    pieces = [(piece, perf_counter()) for piece in stream() if piece]
    return Run("".join(piece for piece, _ in pieces), perf_counter() - started, pieces[-1][1] - pieces[0][1])


def ask(client: OpenAI, messages: Any, max_tokens: int, **fields: Any) -> Run:
    def stream() -> Iterable[str]:
        options = {"max_tokens": max_tokens, "temperature": 0, "extra_body": fields}
        chunks = client.chat.completions.create(model=model, messages=messages, stream=True, **options)
        return (chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)

    model = client.models.list().data[0].id
    return timed(stream)


def against_api(client: OpenAI, arguments: argparse.Namespace) -> None:
    llm, salt = LLM(client.models.list().data[0].id, quantization=arguments.quantization), uuid.uuid4().hex
    params = SamplingParams(temperature=0, max_tokens=128, cache_salt=salt)
    sides: list[Callable[[Any], Run]] = [
        lambda messages: ask(client, messages, 128, cache_salt=salt),
        lambda messages: timed(lambda: llm.stream(messages, params)),
    ]
    rows = read_prompts(arguments.prompts)[: arguments.limit]
    runs: list[list[Run]] = [[], []]
    for turn, messages in enumerate(
        [WARM_UP, *(row.messages or [{"role": "user", "content": row.text}] for row in rows)]
    ):
        for side in (turn % 2, 1 - turn % 2):
            runs[side].append(sides[side](messages))
    served, direct = (side[1:] for side in runs)
    print("same text:", [run.text for run in served] == [run.text for run in direct])
    for name in ("seconds", "decode_seconds"):
        over_http, in_process = (sum(getattr(run, name) for run in side) for side in (served, direct))
        print(f"{name}: {over_http:.1f} served, {in_process:.1f} in Python, {in_process / over_http:.3f}x")


def edit(client: OpenAI, arguments: argparse.Namespace) -> None:
    source = arguments.edit.read_text(encoding="utf-8")
    request = f"```\n{source}```\n\n{arguments.instruction} Reply with the whole edited file and nothing else."
    sides = {
        "prediction": {"prediction": {"type": "content", "content": source}},
        "plain": {"speculate": False},
        "lookup alone": {},
    }
    ask(client, WARM_UP, 128)
    messages = [{"role": "user", "content": request}]
    runs = {name: ask(client, messages, 2048, cache_salt=uuid.uuid4().hex, **fields) for name, fields in sides.items()}
    plain = runs["plain"]
    kept = sum(line in source.splitlines() for line in plain.text.splitlines())
    print(f"{len(plain.text.splitlines())} lines, {kept} of them unchanged")
    for name, run in runs.items():
        print(
            f"{name}: {run.seconds:.1f} s, {plain.seconds / run.seconds:.2f}x; from the first token "
            f"{run.decode_seconds:.1f} s, {plain.decode_seconds / run.decode_seconds:.2f}x; "
            f"same text: {run.text == plain.text}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--prompts", type=Path)
    job.add_argument("--edit", type=Path)
    parser.add_argument("--limit", type=int, default=24)
    parser.add_argument("--quantization")
    parser.add_argument("--instruction", default="Correct the spelling.")
    arguments = parser.parse_args()
    client = OpenAI(base_url=f"{arguments.url}/v1", api_key="none", timeout=3600)
    (edit if arguments.edit else against_api)(client, arguments)


if __name__ == "__main__":
    main()
