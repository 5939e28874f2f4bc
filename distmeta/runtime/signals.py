"""Turns signals into a request to stop, which the loop honours at its next safe point."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_requested = threading.Event()


def stop_requested() -> bool:
    return _requested.is_set()


@contextlib.contextmanager
def deferring(number: signal.Signals) -> Iterator[None]:
    """Within this block the signal only requests a stop. A second Ctrl-C interrupts at once."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python lets only the main thread handle signals.
        return

    def request(*_: object) -> None:
        _requested.set()
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    previous = signal.signal(number, request)
    try:
        yield
    finally:
        signal.signal(number, previous)
        _requested.clear()
