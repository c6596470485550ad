"""Putting off Ctrl-C until the ranks are in step again."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Held(list[int]):
    def __call__(self, number: int, frame: object) -> None:
        self.append(number)


@contextmanager
def held_interrupts() -> Iterator[None]:
    """The handler runs when the outermost of these blocks ends."""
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
