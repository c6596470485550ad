"""Child processes that can be held still, and that never outlive this one."""

import ctypes
import json
import os
import re
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from peers.workers.protocol import Reply

_PR_SET_PDEATHSIG = 1
# CI makes OpenVINO's telemetry decline, and NNCF_CI does so for NNCF's.
_NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class EngineError(Exception):
    """An engine refused its settings, or died."""


class EngineProcess(Protocol):
    version: str | None

    def call(self, method: str, **arguments: Any) -> Reply:
        """Run one of a worker's methods. The engine uses no processor time before or after."""

    def close(self) -> None: ...


class Process:
    def __init__(self, command: list[str], threads: int, *, replies: bool = False) -> None:
        """Unless the child's output holds `replies`, it goes to the log, since a pipe that nobody reads would fill."""
        parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

        def die_with_parent() -> None:  # a stopped process would never notice its input closing
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            if os.getppid() != parent:
                os._exit(1)

        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if replies else self._log,
            stderr=self._log,
            text=True,
            env=os.environ | _NO_TELEMETRY | {"PYTHONPATH": path, "OMP_NUM_THREADS": str(threads)},
            start_new_session=True,
            preexec_fn=die_with_parent,
        )

    def call(self, method: str, **arguments: Any) -> Reply:
        self.child.send_signal(signal.SIGCONT)
        reply = self._call(method, arguments) or {}
        self.child.send_signal(signal.SIGSTOP)
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{self.child.pid}/status").read_text())
        return reply | {"peak_bytes": peak and int(peak[1]) << 10}

    def _call(self, method: str, arguments: dict[str, Any]) -> Reply | None:
        raise NotImplementedError

    def failure(self) -> EngineError:
        self._log.seek(0)
        words = " ".join(self._log.read().decode(errors="replace").split())
        self.close()
        return EngineError(f"exit status {self.child.returncode}: {words[-600:]}")

    def close(self) -> None:
        self.child.kill()
        self.child.wait()
        for stream in filter(None, (self.child.stdin, self.child.stdout, self._log)):
            with suppress(BrokenPipeError):
                stream.close()


class Worker(Process):
    """Runs a module that calls `serve`."""

    def __init__(self, python: str, module: str, threads: int, **options: Any) -> None:
        super().__init__([python, "-m", module], threads, replies=True)
        self.version = self._exchange({"threads": threads, **options})["version"]
        self.child.send_signal(signal.SIGSTOP)

    def _call(self, method: str, arguments: dict[str, Any]) -> Reply | None:
        return self._exchange({"method": method, **arguments})

    def _exchange(self, message: dict[str, Any]) -> Any:
        assert self.child.stdin and self.child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(message), file=self.child.stdin, flush=True)
        if not (line := self.child.stdout.readline()):
            raise self.failure()
        return json.loads(line)
