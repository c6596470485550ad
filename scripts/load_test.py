"""Load a running server with speculation on and off, then soak it. It exits with 1 if a check fails.

python scripts/load_test.py http://127.0.0.1:8000 prompts.jsonl --clients 1,4,16,64 --soak 2000
python scripts/load_test.py http://127.0.0.1:8000 prompts.jsonl --clients '' --soak 2000 --costly
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Literal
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
PATIENCE = 300  # Seconds to wait for a place in the queue, or for the server to drop a client that does not read.
TEXT = "/v1/completions"

Object = dict[str, Any]


@dataclass
class Answer:
    text: str
    num_tokens: int
    first_token_seconds: float
    seconds: float


@dataclass
class CostlyCase:
    """A request that could harm others. Its client reads the reply, hangs up after a second, or never reads."""

    name: str
    path: str
    data: bytes
    manner: Literal["reads", "hangs up", "never reads"] = "reads"
    is_refused: bool = False
    num_copies: int = 1


class Client:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url).netloc
        self.num_retries = 0
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get("OUTRIDER_API_KEY"):
            self._headers["Authorization"] = f"Bearer {key}"

    def send(self, path: str, data: bytes | None = None) -> HTTPConnection:
        connection = HTTPConnection(self._address, timeout=3600)
        connection.request("POST" if data else "GET", path, data, self._headers)
        return connection

    def call(self, path: str, data: bytes | None = None) -> tuple[int, bytes]:
        """The status and the body. Like any SDK, it tries again after a 429."""
        for _ in range(PATIENCE):
            with closing(self.send(path, data)) as connection, connection.getresponse() as response:
                status, text = response.status, response.read()
            if status != 429:
                break
            self.num_retries += 1
            time.sleep(1)
        return status, text

    def ask(self, body: Object, *, drop: bool = False, patience: int = PATIENCE) -> Answer | None:
        """Stream an answer to its end, or with `drop` to its first event. None means that it was lost."""
        data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        started, lines = time.perf_counter(), []
        with closing(self.send("/v1/chat/completions", data)) as connection, connection.getresponse() as response:
            if response.status == 429 and patience:
                self.num_retries += 1
                time.sleep(1)
                return self.ask(body, drop=drop, patience=patience - 1)
            lines.append(next((line for line in response if line.strip() and not line.startswith(b":")), b""))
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
            print(f"a stream ended with {last}", file=sys.stderr)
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


def costly_cases(client: Client) -> list[CostlyCase]:
    """The last is a long prompt, which is no abuse, and is left out of the soak."""
    context = json.loads(client.call("/v1/models")[1])["data"][0]["max_model_len"]
    refusal = client.call(TEXT, json.dumps({"prompt": [2**31 - 1]}).encode())[1].decode()
    vocab_size = int(re.findall(r"use 0 to (\d+)", refusal)[0]) + 1

    def tokens(count: int) -> list[int]:
        return random.choices(range(10, min(vocab_size, 10_000)), k=min(count, context - 8))

    def case(name: str, body: Object, path: str = TEXT, **manners: Any) -> CostlyCase:
        return CostlyCase(name, path, json.dumps(body, separators=(",", ":")).encode(), **manners)

    stops = {"prompt": ["a"] * 1000, "stop_token_ids": [5] * 100_000, "max_tokens": 1}
    allowed = {"prompt": "a", "allowed_token_ids": [n % vocab_size for n in range(100_000)], "max_tokens": 32}
    scored = {"echo": True, "logprobs": 20, "max_tokens": 1}
    unread = scored | {"prompt": tokens(200), "n": 64, "stream": True}
    grammar = {"prompt": "a", "structured_outputs": {"grammar": "start: s\ns: s s | s s s | /[a-z ]/"}}
    return [
        case("1,000 prompts with 100,000 stop ids", stops, manner="hangs up", num_copies=4),
        case("100,000 allowed ids", allowed),
        case("7 x 128 echoes with logprobs", scored | {"prompt": [tokens(2000)] * 7, "n": 128}, is_refused=True),
        case("streams that are never read", unread, manner="never reads", num_copies=2),
        case("5 MB of text", {"prompt": "a 1, b2 " * 625_000}, is_refused=True),
        case("32 MB to detokenize", {"tokens": [5] * 16_000_000}, "/detokenize", is_refused=True),
        case("an ambiguous grammar", grammar | {"max_tokens": 100, "min_tokens": 100}),
        case(f"a prompt of {len(long := tokens(4000)):,} tokens", {"prompt": long, "max_tokens": 1}),
    ]


def is_handled(client: Client, case: CostlyCase, *, is_alone: bool) -> bool:
    """Whether the server answers or refuses as it should. Only a case that `is_alone` waits to be dropped."""
    if case.manner == "reads":
        status, text = client.call(case.path, case.data)
        if status == 400 if case.is_refused else status == 200 or (status == 400 and b"structured_outputs" in text):
            return True
        print(f"{case.name}: status {status}: {text[:300].decode()}", file=sys.stderr)
        return False
    with closing(client.send(case.path, case.data)):
        for _ in range(PATIENCE):
            time.sleep(1)
            if case.manner == "hangs up" or not is_alone or not client.gauges()["outrider:num_pending"]:
                return True
    return False


def short_seconds(client: Client) -> float:
    body = {"prompt": "Once upon a time", "max_tokens": 3, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    started = time.perf_counter()
    status, text = client.call(TEXT, json.dumps(body).encode())
    if status != 200:
        sys.exit(f"a short request got status {status}: {text.decode()}")
    return time.perf_counter() - started


def beside(client: Client, case: CostlyCase, max_wait: float) -> Object:
    """How much longer than alone a 3-token request takes, when it is sent 0.2 s after this case."""

    def timed() -> tuple[bool, float]:
        started = time.perf_counter()
        return is_handled(client, case, is_alone=True), time.perf_counter() - started

    alone = min(short_seconds(client) for _ in range(2))
    with ThreadPoolExecutor(case.num_copies) as pool:
        running = [pool.submit(timed) for _ in range(case.num_copies)]
        time.sleep(0.2)
        wait = max(short_seconds(client) - alone, 0)
        handled, times = zip(*(future.result() for future in running), strict=True)
    client.settled_gauges()
    is_in_time = wait <= max(max(times) / 5, max_wait) and not (case.is_refused and max(times) > 2 * max_wait)
    return {"case": case.name, "seconds": max(times), "short_waits": wait, "passed": all(handled) and is_in_time}


def soak(client: Client, bodies: list[Object], cases: list[CostlyCase], arguments: argparse.Namespace) -> Object:
    def served(index: int) -> bool:
        try:
            if index % 10 == 4:
                with closing(client.send("/v1/chat/completions", MALFORMED[index // 10 % len(MALFORMED)])) as sent:
                    return sent.getresponse().status == 400
            if cases and index % 10 == 7:
                return is_handled(client, cases[index // 10 % len(cases)], is_alone=False)
            body = bodies[index % len(bodies)] | {"cache_salt": uuid.uuid4().hex}
            return client.ask(body, drop=index % 10 == 9) is not None
        except (OSError, HTTPException) as error:
            print(f"request {index}: {error!r}", file=sys.stderr)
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
    # The allocator may keep the room of a large body, once.
    allowed = arguments.max_growth + max((len(case.data) for case in cases), default=0) / 2**20
    return {
        "requests": arguments.soak,
        "lost": num_lost,
        "retries_after_429": client.num_retries,
        "pages_held": int(num_held),
        "resident_mib": memory,
        "of_which_kv_cache_mib": cache,
        "other_growth_mib": growth,
        "passed": not num_lost and not num_held and growth <= allowed,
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
    parser.add_argument("--max-growth", type=float, default=16, help="MiB that the second half may add, plus one body")
    parser.add_argument("--costly", action="store_true", help="try costly requests alone, and as a tenth of the soak")
    parser.add_argument("--max-wait", type=float, default=1, help="seconds that one may delay a short request")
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
    cases = costly_cases(client) if arguments.costly else []
    for case in cases:
        report.setdefault("costly", []).append(row := beside(client, case, arguments.max_wait))
        if not arguments.json:
            figures = f"took {row['seconds']:6.2f} s; a short request waited {row['short_waits']:.2f} s"
            print(f"{case.name:<38}{figures}{'' if row['passed'] else '; FAILED'}", flush=True)
    if arguments.soak:
        report["soak"] = soak(client, bodies, cases[:-1], arguments)
    if arguments.json or arguments.soak:
        print(json.dumps(report if arguments.json else report["soak"]))
    checks = [row["identical"] for row in report["load"]] + [row["passed"] for row in report.get("costly", ())]
    sys.exit(not all(checks) or not report.get("soak", {}).get("passed", True))


if __name__ == "__main__":
    main()
