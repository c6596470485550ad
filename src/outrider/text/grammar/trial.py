"""Compiles each new constraint in a subprocess first. Run as a program, this module is that subprocess.

Some grammars take minutes and gigabytes despite llguidance's own limits, hold the GIL, or overflow the stack. A
subprocess can be killed and can crash without harm to the engine, which is not true of a thread.
"""

import faulthandler
import os
import pickle
import random
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from outrider.config import StructuredOutputsParams
from outrider.text.grammar.sources import GrammarSource, build, grammar_source

TRIAL_SECONDS = 5.0

_WALK_TOKENS = 16
_MOST_IDLE = 2
_MOST_BUSY = 4  # Each holds a copy of the vocabulary.


class TooComplexError(ValueError):
    """The subprocess ran out of time, or crashed."""


class TrialPool:
    """Starts and reuses the subprocesses. Threads that call it at once each get their own, up to a limit."""

    def __init__(self, vocabulary: LLTokenizer, markers: Mapping[str, int]) -> None:
        self._setup = pickle.dumps((table_of(vocabulary), markers))
        self._idle: list[_TrialProcess] = []
        self._started = weakref.WeakSet[_TrialProcess]()
        self._turns, self._lock = threading.Semaphore(_MOST_BUSY), threading.Lock()
        self._closed = False

    def close(self) -> None:
        """End every subprocess, and keep none idle from now on."""
        with self._lock:
            self._closed = True
            for helper in self._started:  # The thread that waits for a busy one closes its pipes.
                helper.process.kill()
                helper.process.wait()
            self._idle.clear()

    def source_of(self, params: StructuredOutputsParams) -> GrammarSource:
        """A grammar that is safe to build. A ValueError says what is wrong, without naming the field."""
        with self._turns:
            helper = self._take()
            reply = helper.ask(pickle.dumps((params, TRIAL_SECONDS)))
            with self._lock:
                if reply is not None and not self._closed and len(self._idle) < _MOST_IDLE:
                    self._idle.append(helper)
                else:
                    helper.close()
        if reply is None and self._closed:
            raise RuntimeError("the engine was closed while a constraint was compiled")
        if reply is None:
            raise TooComplexError(f"it needs more than {TRIAL_SECONDS:g} seconds, or too deep a stack")
        if isinstance(reply, ValueError):
            raise ValueError(str(reply))  # Raising `reply` itself would make a cycle that keeps the process alive.
        return reply

    def _take(self) -> "_TrialProcess":
        with self._lock:
            while self._idle:
                if (helper := self._idle.pop()).process.poll() is None:
                    return helper
            self._started.add(helper := _TrialProcess())
        if helper.ask(self._setup) is None and not self._closed:
            raise RuntimeError(f"the grammar helper did not start; check that {sys.executable} can import outrider")
        return helper


class _TrialProcess:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a crash may quote the grammar
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent, which may go on to drain
        )
        self.close = weakref.finalize(self, _end, self.process)

    def ask(self, message: bytes) -> Any:
        """The reply, or None if the process has died."""
        assert self.process.stdin is not None and self.process.stdout is not None
        try:
            _send(self.process.stdin, message)
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):  # ValueError is that of a closed pipe
            self.close()
            return None


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(message)
    pipe.flush()


def table_of(vocabulary: LLTokenizer) -> tuple[list[bytes], list[int], int]:
    ids = range(vocabulary.vocab_size)
    special = list(filter(vocabulary.is_special_token, ids))
    return [vocabulary.decode_bytes([token]) for token in ids], special, vocabulary.eos_token


class _ByteVocabulary:
    """The model's tokens and one more for each byte, so that the subprocess needs no tokenizer to encode text."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special: list[int], end: int) -> None:
        self.tokens = tokens + [bytes([value]) for value in range(255)]
        self.special_token_ids, self.eos_token_id, self._first_byte = special, end, len(tokens)

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + value for value in text if value < 255]


def _walk(matcher: LLMatcher, pick: Callable[[int], int]) -> None:
    """Generate a few tokens on a stack of ordinary size, as the engine will. Reaching a dead end is no error."""
    for _ in range(_WALK_TOKENS):
        matcher.consume_tokens(matcher.compute_ff_tokens()[:64])
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits)
        if matcher.is_stopped() or not len(allowed):
            return
        matcher.consume_token(int(allowed[pick(len(allowed))]))


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """The subprocess's loop: answer each constraint with its grammar's text, or with a ValueError."""
    table, markers = pickle.load(requests)
    vocabulary = LLTokenizer(TokenizerWrapper(_ByteVocabulary(*table)))
    reply: GrammarSource | ValueError | str = "ready"
    while True:
        _send(replies, pickle.dumps(reply))
        params, seconds = pickle.load(requests)
        faulthandler.dump_traceback_later(seconds, exit=True)  # This timer fires even while the GIL is held.
        try:
            reply = grammar_source(params, markers)
            if reply.probing_text is not None:
                build(reply.probing_text, vocabulary)
            start = build(reply.text, vocabulary)
            for pick in (lambda count: 0, random.Random(0).randrange):  # low ids are mostly single characters
                _walk(start.deep_copy(), pick)
            del start
        except (ValueError, RecursionError) as error:
            reply = ValueError(str(error))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    with suppress(EOFError):
        _serve(sys.stdin.buffer, sys.stdout.buffer)
