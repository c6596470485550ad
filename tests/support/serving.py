"""Real server processes for tests.

Run as a program, this is `outrider` with a model that obeys a request's cache_salt: "say:TEXT" makes it write TEXT,
"slow" stretches each step that the request is in, and "die" breaks the engine. "wait:PATH" holds up the step until that
file exists, and "hang" for ever, where no signal handler can run. If the model's folder has turns.json, other requests
get the reply in that list that is next in their conversation. A file of hidden states whose name starts with "full"
meets a full disk, and one of 77 tokens takes half a second to write.
"""

import ctypes
import errno
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

PATIENCE = 120  # seconds, for a busy machine


class Server:
    def __init__(self, process, log, port, key):
        self.process, self.port, self.url, self._log = process, port, f"http://127.0.0.1:{port}", log
        self.headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

        import openai

        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=PATIENCE)

    @property
    def log(self):
        return self._log.read_text()

    def open(self, path, body=None, headers=None):
        """Send a request, and return its connection unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, self.headers | (headers or {}))
        return connection

    def call(self, path, body=None, headers=None):
        return read(self.open(path, body, headers))

    def metric(self, name, label=""):
        lines = self.call("/metrics").text.splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith(name + "{") and label in line]
        assert values, name
        return sum(values)

    def wait_for(self, name, value):
        wait_until(lambda: self.metric(name) == value, f"{name} to be {value}")

    def wait_until_idle(self):
        for name in ("outrider:num_pending", "vllm:num_requests_waiting", "outrider:kv_cache_pages_held"):
            self.wait_for(name, 0)


class Reply:
    def __init__(self, response):
        self.status, self.headers, self.text = response.status, response.headers, response.read().decode()

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        *events, done, end = (block for block in self.text.split("\n\n") if not block.startswith(":"))
        assert (done, end) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


def read(connection):
    try:
        return Reply(connection.getresponse())
    finally:
        connection.close()


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


@contextmanager
def serving(model, folder, *flags, key=None, scripted=True):
    log = Path(folder) / "server.log"
    command = [sys.executable, *([__file__] if scripted else ["-m", "outrider"]), "serve", str(model), "--port", "0"]
    command += ["--served-model-name", "m", *flags, *(["--api-key", key] if key else [])]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"OMP_NUM_THREADS": "1"})

    def port():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving m at http://127.0.0.1:(\d+)\n", log.read_text())

    try:
        server = Server(process, log, int(wait_until(port, "the server to start")[1]), key)
        with server.client:
            yield server
    finally:
        process.kill()
        process.wait()


def user(content):
    return [{"role": "user", "content": content}]


def _obey_salts(folder):
    from outrider.engine import accept
    from outrider.engine import engine as loop
    from outrider.text.tokenizer import Tokenizer

    tokenizer, sample, step = Tokenizer.load(folder), accept._sample, loop.Engine.step

    turns = json.loads(path.read_text()) if (path := folder / "turns.json").exists() else None

    def scripted_sample(ops, request, row):
        salt = request.params.cache_salt or ""
        if request.reasoning is not None and request.reasoning.forced is not None:
            return sample(ops, request, row)
        if salt.startswith("say:"):
            text = salt[4:]
        elif turns:
            text = turns[tokenizer.decode(request.tokens, skip_special_tokens=False).count("<|im_start|>assistant") - 1]
        else:
            return sample(ops, request, row)
        return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id][request.num_generated]

    def scripted_step(engine):
        salts = {request.params.cache_salt for request in (*engine.scheduler.running, *engine.scheduler.waiting)}
        if "die" in salts:
            raise RuntimeError("scripted failure")
        if "slow" in salts:
            time.sleep(0.05)
        if "hang" in salts:
            signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
            ctypes.CDLL(None).sleep(3600)
        for salt in salts:
            while salt and salt.startswith("wait:") and not os.path.exists(salt[5:]):
                time.sleep(0.01)
        return step(engine)

    accept._sample, loop.Engine.step = scripted_sample, scripted_step


def _script_disk():
    write = Path.write_bytes

    def scripted_write(path, data):
        if path.suffix == ".safetensors" and b'"shape":[77]' in data[:400]:
            write(path, b"")
            time.sleep(0.5)
        if path.name.startswith(".full"):
            write(path, data[:10])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    Path.write_bytes = scripted_write


if __name__ == "__main__":
    from outrider.cli import main

    _obey_salts(Path(sys.argv[2]))
    _script_disk()
    main()
