"""Turns signals into a request to stop, which the loop honours at its next safe point."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from distmeta.core.errors import Preempted

_received: set[int] = set()


class _Interrupt(BaseException):
    """No `except Exception`, such as one for broken files, may take it for its own."""


def stop_requested() -> bool:
    return bool(_received)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within this block SIGTERM and Ctrl-C only request a stop. A second Ctrl-C interrupts."""
    try:
        with _handled_by(_request):
            yield
    finally:
        _received.clear()


@contextlib.contextmanager
def interrupting() -> Iterator[None]:
    """Within `deferred`, lets a signal stop work that has nothing to save."""

    def interrupt(number: int, frame: object) -> None:
        raise _Interrupt

    try:
        with _handled_by(interrupt):
            if _received:
                raise _Interrupt
            yield
    except _Interrupt:
        raise Preempted("Stopped while preparing the data. Run it again to go on.") from None


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Python lets only the main thread handle signals.
        return
    previous = {
        number: signal.signal(number, handler) for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _request(number: int, frame: object) -> None:
    if number == signal.SIGINT:
        if number in _received:
            raise KeyboardInterrupt
        os.write(2, b"\nStopping and saving. Press Ctrl-C again to stop at once.\n")
    _received.add(number)
