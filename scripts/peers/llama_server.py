"""llama-server on the loopback address. Decoding is timed by its own clock, so HTTP costs it nothing."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

from peers.processes import Process
from peers.workers.protocol import Reply

_HOST = "127.0.0.1"
_CONTEXT, _SHORT_CONTEXT = 2560, 256  # tokens for a lone request, and for each of many


class LlamaServer(Process):
    def __init__(self, program: Path, model: Path, threads: int, concurrency: int, options: dict[str, Any]) -> None:
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        context = _CONTEXT if concurrency == 1 else concurrency * _SHORT_CONTEXT
        flags = {"-m": model, "--host": _HOST, "--port": self._port, "-t": threads, "-np": concurrency, "-c": context}
        flags |= {"--threads-http": concurrency + 2, "--cache-ram": 0, "--fit": "off", **options}
        words = [str(word) for pair in flags.items() for word in pair]
        super().__init__([str(program), *words, "--offline", "--no-ui", "--no-warmup"], threads)
        self.version = self._wait()
        self.child.send_signal(signal.SIGSTOP)

    def _wait(self) -> str | None:
        while self.child.poll() is None:
            with suppress(OSError, HTTPException):
                return self._request("/props").get("build_info")
            sleep(0.1)
        raise self.failure()

    def _call(self, method: str, arguments: dict[str, Any]) -> Reply:
        assert method == "generate"
        try:
            return self._generate(**arguments)
        except (OSError, HTTPException) as error:
            raise self.failure() from error

    def _generate(self, prompts: list[list[int]], max_tokens: int, exact: bool = False) -> Reply:
        body = {"n_predict": max_tokens, "ignore_eos": exact, "return_tokens": True}
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"]}
        with ThreadPoolExecutor(len(prompts)) as pool:
            started = perf_counter()
            results = list(pool.map(lambda ids: self._request("/completion", body | greedy | {"prompt": ids}), prompts))
        timings = results[0]["timings"]
        return {
            "answers": [result["tokens"] for result in results],
            "seconds": perf_counter() - started,
            "first_token_seconds": timings["prompt_ms"] / 1000,
            "decode_seconds": timings["predicted_ms"] / 1000,
            "num_draft_tokens": timings.get("draft_n", 0),
            "num_cached_tokens": timings.get("cache_n"),
        }

    def _request(self, route: str, body: dict[str, Any] | None = None) -> Any:
        with closing(HTTPConnection(_HOST, self._port)) as connection:
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            response = connection.getresponse()
            if response.status != 200:
                raise HTTPException(response.read())
            return json.load(response)
