"""Turns signals into a request to stop, which the loop honours at its next safe point."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

_received: set[int] = set()


def stop_requested() -> bool:
    return bool(_received)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within this block SIGTERM and Ctrl-C only request a stop. A second Ctrl-C interrupts."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python lets only the main thread handle signals.
        return
    previous = {
        number: signal.signal(number, _request) for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _received.clear()


def _request(number: int, frame: object) -> None:
    if number == signal.SIGINT:
        if number in _received:
            raise KeyboardInterrupt
        os.write(2, b"\nStopping and saving. Press Ctrl-C again to stop at once.\n")
    _received.add(number)
