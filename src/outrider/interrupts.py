"""Handling Ctrl-C in the places where a `KeyboardInterrupt` would do harm."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

INTERRUPTED = 130  # the exit status after Ctrl-C


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that the step in progress ends and is kept. A second one raises."""
    pressed = threading.Event()

    def on_interrupt() -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    with _handled_by(on_interrupt):
        yield pressed


def exit_on_interrupt() -> AbstractContextManager[None]:
    """Exit at once on Ctrl-C. Use it around imports: torch's would turn the exception into another, or abort."""
    return _handled_by(lambda: os._exit(INTERRUPTED))


@contextmanager
def _handled_by(handler: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda number, frame: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class _Held(list[int]):
    def __call__(self, number: int, frame: object) -> None:
        self.append(number)


@contextmanager
def held_interrupts() -> Iterator[None]:
    """Hold Ctrl-C back during the block. Its handler runs when the outermost of these blocks ends."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler) or type(handler) is _Held:
        yield
        return
    signal.signal(signal.SIGINT, held := _Held())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, None)
