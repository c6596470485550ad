"""llama-server on the loopback address. Decoding is timed by its own clock, so HTTP costs it nothing."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, ClassVar

from peers.processes import EngineError, Process
from peers.workers.protocol import Reply

_HOST = "127.0.0.1"
_CONTEXT, _SHORT_CONTEXT = 2560, 256  # tokens for a lone request, and for each of many


class LlamaServer(Process):
    _FLAGS: ClassVar[dict[str, Any]] = {"--fit": "off", "--offline": True, "--no-ui": True}

    def __init__(self, program: Path, model: Path, threads: int, concurrency: int, options: dict[str, Any]) -> None:
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        context = _CONTEXT if concurrency == 1 else concurrency * _SHORT_CONTEXT
        flags = {"-m": model, "--host": _HOST, "--port": self._port, "-t": threads, "-np": concurrency, "-c": context}
        flags |= {"--threads-http": concurrency + 2, "--cache-ram": 0, "--ctx-checkpoints": 0, "--no-warmup": True}
        super().__init__([str(program), *_words(flags | self._FLAGS | options)], threads)
        self._wait()
        self.version = self._version(program)
        self.child.send_signal(signal.SIGSTOP)

    def _wait(self) -> None:
        while self.child.poll() is None:
            with suppress(OSError, HTTPException):
                self._request("/health")
                return
            sleep(0.1)
        raise self.failure()

    def _version(self, program: Path) -> str | None:
        return self._request("/props").get("build_info")

    def _call(self, method: str, arguments: dict[str, Any]) -> Reply:
        assert method == "generate"
        try:
            return self._generate(**arguments)
        except (OSError, HTTPException) as error:
            raise EngineError(f"{error}; stopped with {self.failure()}") from error

    def _generate(self, prompts: list[list[int]], max_tokens: int, exact: bool = False) -> Reply:
        body = {"n_predict": max_tokens, "ignore_eos": exact, "return_tokens": True}
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"]}
        with ThreadPoolExecutor(len(prompts)) as pool:
            started = perf_counter()
            results = list(pool.map(lambda ids: self._complete(body | greedy | {"prompt": ids}), prompts))
        seconds, timings = perf_counter() - started, results[0]["timings"]
        answers, counts = zip(*map(self._answer, results), strict=True)
        return {
            "answers": list(answers),
            "num_answer_tokens": sum(counts),
            "seconds": seconds,
            "first_token_seconds": timings["prompt_ms"] / 1000,
            "decode_seconds": timings["predicted_ms"] / 1000,
            "num_draft_tokens": timings.get("draft_n", 0),
            "num_cached_tokens": len(prompts[0]) - timings["prompt_n"],
        }

    def _complete(self, body: dict[str, Any]) -> Reply:
        return self._request("/completion", body)

    def _answer(self, result: Reply) -> tuple[list[int], int]:
        """Its tokens, and the count that speeds use."""
        return result["tokens"], len(result["tokens"])

    def _request(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return json.loads(self._read(route, body))

    def _read(self, route: str, body: dict[str, Any] | None) -> bytes:
        with closing(HTTPConnection(_HOST, self._port)) as connection:
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            response = connection.getresponse()
            if response.status != 200:
                raise HTTPException(response.read())
            return response.read()


class IkLlamaServer(LlamaServer):
    _FLAGS: ClassVar[dict[str, Any]] = {"--webui": "none", "--log-disable": True}  # it would write llama.log here

    def _version(self, program: Path) -> str | None:
        printed = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
        return printed.stderr.partition("\n")[0].removeprefix("version: ")

    def _complete(self, body: dict[str, Any]) -> Reply:
        """A stream's last event. Unless it streams, it fails on an answer that ends inside a character."""
        # Without a list of biases it keeps the last request's, and so a warm-up's ban on the end token.
        events = self._read("/completion", body | {"stream": True, "logit_bias": []}).splitlines()
        for event in reversed(events):
            if event.startswith(b"data: {") and "timings" in (result := json.loads(event.removeprefix(b"data: "))):
                return result
        raise HTTPException(events[-2:])

    def _answer(self, result: Reply) -> tuple[list[int], int]:
        """It answers with text only, and its own count includes the drafts that it accepted after the end token."""
        tokens = self._request("/tokenize", {"content": result["generated_text"]})["tokens"]
        count = result["tokens_predicted"]
        return tokens, min(count, len(tokens) + 1) if result["stopped_eos"] else count


def _words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, values in flags.items():
        for value in values if isinstance(values, list) else [values]:
            words += [name] if value is True else [name, str(value)]
    return words
