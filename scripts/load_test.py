"""Load a running server with speculation on and off, then soak it. It exits with 1 if a check fails.

python scripts/load_test.py http://127.0.0.1:8000 prompts.jsonl --clients 1,4,16,64 --soak 2000
"""

import argparse
import json
import os
import statistics
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from outrider.text.prompt_files import read_prompts

MALFORMED = (
    b'{"messages": [',
    b'{"messages": [{"role": "user", "content": null}]}',
    b'{"messages": [{"role": "user", "content": "a"}], "logit_bias": {"99999999": 1}}',
    b'{"messages": [{"role": "user", "content": "a"}], "structured_outputs": {"regex": "("}}',
)
IDLE_GAUGES = ("outrider:num_pending", "vllm:num_requests_waiting", "outrider:kv_cache_pages_held")
SOAK_PARTS = 10

Object = dict[str, Any]


@dataclass
class Answer:
    text: str
    num_tokens: int
    first_token_seconds: float
    seconds: float


class Client:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url).netloc
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get("OUTRIDER_API_KEY"):
            self._headers["Authorization"] = f"Bearer {key}"

    def send(self, path: str, data: bytes | None = None) -> HTTPConnection:
        connection = HTTPConnection(self._address, timeout=3600)
        connection.request("POST" if data else "GET", path, data, self._headers)
        return connection

    def ask(self, body: Object, *, drop: bool = False) -> Answer | None:
        """Stream an answer to its end, or with `drop` to its first event. None means that it was lost."""
        data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        started, lines = time.perf_counter(), []
        with closing(self.send("/v1/chat/completions", data)) as connection, connection.getresponse() as response:
            lines.append(response.readline())
            first = time.perf_counter() - started
            if response.status != 200:
                print(f"status {response.status}: {lines[0].decode()}", file=sys.stderr)
                return None
            if drop:
                return Answer("", 0, first, first)
            lines += response.read().splitlines()
        seconds = time.perf_counter() - started
        *chunks, last = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        if "error" in last or not chunks[-1]["choices"][0]["finish_reason"]:
            return None
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        return Answer(text, last["usage"]["completion_tokens"], first, seconds)

    def gauges(self) -> dict[str, float]:
        with closing(self.send("/metrics")) as connection:
            lines = connection.getresponse().read().decode().splitlines()
        return {line.partition("{")[0]: float(line.split()[-1]) for line in lines if not line.startswith("#")}

    def settled_gauges(self) -> dict[str, float]:
        """Aborts take a step to land, so wait a little for the server to fall idle."""
        for _ in range(100):
            gauges = self.gauges()
            if not any(gauges[name] for name in IDLE_GAUGES):
                break
            time.sleep(0.1)
        return gauges


def run_side(client: Client, bodies: list[Object], num_clients: int, speculate: bool) -> tuple[list[Answer], float]:
    """A salt lasts for one pass over the prompts, so neither the drafter nor the cache has seen a prompt before."""
    run, seen = uuid.uuid4().hex, dict[str, int]()
    salted = []
    for body in bodies:
        key = json.dumps(body)
        seen[key] = seen.get(key, 0) + 1
        salted.append(body | {"speculate": speculate, "cache_salt": f"{run} {seen[key]}"})
    started = time.perf_counter()
    with ThreadPoolExecutor(num_clients) as pool:
        answers = [answer for answer in pool.map(client.ask, salted) if answer]
    if len(answers) < len(bodies):
        sys.exit(f"{len(bodies) - len(answers)} requests failed with {num_clients} clients")
    return answers, time.perf_counter() - started


def summarise(runs: list[tuple[list[Answer], float]]) -> Object:
    answers = [answer for each, _ in runs for answer in each]
    figures = {"tokens_per_second": sum(answer.num_tokens for answer in answers) / sum(s for _, s in runs)}
    for name in ("first_token_seconds", "seconds"):
        values = sorted(getattr(answer, name) for answer in answers)
        figures |= {f"median_{name}": statistics.median(values), f"p95_{name}": values[int(0.95 * len(values))]}
    return figures


def compare(client: Client, bodies: list[Object], num_clients: int, arguments: argparse.Namespace) -> Object:
    count = max(arguments.requests, num_clients)
    runs: dict[bool, list[tuple[list[Answer], float]]] = {True: [], False: []}
    for turn in range(arguments.rounds):
        chosen = [bodies[(turn * count + index) % len(bodies)] for index in range(count)]
        for speculate in (True, False) if turn % 2 else (False, True):
            runs[speculate].append(run_side(client, chosen, num_clients, speculate))
    on, off = summarise(runs[True]), summarise(runs[False])
    texts = [[answer.text for answers, _ in side for answer in answers] for side in runs.values()]
    ratio = on["tokens_per_second"] / off["tokens_per_second"]
    return {"clients": num_clients, "on": on, "off": off, "ratio": ratio, "identical": texts[0] == texts[1]}


def soak(client: Client, bodies: list[Object], arguments: argparse.Namespace) -> Object:
    def served(index: int) -> bool:
        try:
            if index % 10 == 4:
                with closing(client.send("/v1/chat/completions", MALFORMED[index // 10 % len(MALFORMED)])) as sent:
                    return sent.getresponse().status == 400
            body = bodies[index % len(bodies)] | {"cache_salt": uuid.uuid4().hex}
            return client.ask(body, drop=index % 10 == 9) is not None
        except (OSError, HTTPException):
            return False

    num_lost, num_held, memory, cache = 0, 0.0, [], []
    with ThreadPoolExecutor(arguments.soak_clients) as pool:
        for part in range(SOAK_PARTS):
            indexes = range(part * arguments.soak // SOAK_PARTS, (part + 1) * arguments.soak // SOAK_PARTS)
            num_lost += sum(not ok for ok in pool.map(served, indexes))
            gauges = client.settled_gauges()
            num_held = max(num_held, gauges["outrider:kv_cache_pages_held"])
            memory.append(round(gauges["outrider:resident_memory_bytes"] / 2**20, 1))
            cache.append(round(gauges["outrider:kv_cache_resident_bytes"] / 2**20, 1))
    half = SOAK_PARTS // 2 - 1  # the first half warms up; the prefix cache may take longer to reach its bound
    growth = round((memory[-1] - cache[-1]) - (memory[half] - cache[half]), 1)
    return {
        "requests": arguments.soak,
        "lost": num_lost,
        "pages_held": int(num_held),
        "resident_mib": memory,
        "of_which_kv_cache_mib": cache,
        "other_growth_mib": growth,
        "passed": not num_lost and not num_held and growth <= arguments.max_growth,
    }


def show(row: Object) -> None:
    for side in ("off", "on"):
        f = row[side]
        print(
            f"{row['clients']:>3} clients, speculation {side:<3} {f['tokens_per_second']:8.1f} tokens/s; median and "
            f"p95: first token {f['median_first_token_seconds']:.2f} s, {f['p95_first_token_seconds']:.2f} s; "
            f"latency {f['median_seconds']:.2f} s, {f['p95_seconds']:.2f} s"
        )
    print(f"    {row['ratio']:.2f}x, {'identical' if row['identical'] else 'DIFFERENT'} text", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("url", help="the server's http:// address; a key is read from OUTRIDER_API_KEY")
    parser.add_argument("prompts", type=Path, help="a file in any format that --prompts reads")
    parser.add_argument("--clients", default="1,4,16,64", help="client counts to compare at; empty for none")
    parser.add_argument("--requests", type=int, default=8, help="of each side in a round, or one a client if more")
    parser.add_argument("--rounds", type=int, default=2, help="each runs both sides, in alternating order")
    parser.add_argument("--max-tokens", type=int, default=128, help="longest answer")
    parser.add_argument("--soak", type=int, default=0, help="requests to soak with, a fifth dropped or malformed")
    parser.add_argument("--soak-clients", type=int, default=16, help="clients in the soak")
    parser.add_argument("--max-growth", type=float, default=16, help="MiB that the soak's second half may add")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    client, fields = Client(arguments.url), {"temperature": 0, "max_tokens": arguments.max_tokens}
    rows = read_prompts(arguments.prompts)
    bodies = [fields | {"messages": row.messages or [{"role": "user", "content": row.text}]} for row in rows]
    run_side(client, bodies[:2], 1, speculate=True)  # the planner learns this machine's costs
    report: Object = {"load": []}
    for count in filter(None, arguments.clients.split(",")):
        report["load"].append(compare(client, bodies, int(count), arguments))
        if not arguments.json:
            show(report["load"][-1])
    if arguments.soak:
        report["soak"] = soak(client, bodies, arguments)
    if arguments.json or arguments.soak:
        print(json.dumps(report if arguments.json else report["soak"]))
    sys.exit(not all(row["identical"] for row in report["load"]) or not report.get("soak", {}).get("passed", True))


if __name__ == "__main__":
    main()
