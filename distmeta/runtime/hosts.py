"""How hosts agree. Every host must make the same calls here, in the same order."""

import contextlib
import faulthandler
import json
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from distmeta.errors import DistmetaError, InputError
from distmeta.runtime import signals


def is_leader() -> bool:
    """Whether this is the host that writes the run directory."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def several() -> bool:
    # This must not start the backend, as the number of CPU devices may be yet to be chosen.
    return jax.distributed.is_initialized() and jax.process_count() > 1


def exchange(value: Any) -> list[Any]:
    """Every host's JSON value, the leader's first."""
    if not several():
        return [value]
    text = json.dumps(value).encode()
    width = 1 << int(_gather(np.array(len(text))).max()).bit_length()  # Few widths, few compiles.
    return [json.loads(row.tobytes()) for row in _gather(np.frombuffer(text.ljust(width), "u1"))]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Runs a block that holds no collective. If it fails on any host, it fails on all."""
    failure = None
    try:
        yield
    except DistmetaError as error:
        failure = error
    except OSError as error:
        failure = DistmetaError(f"{error}. Any earlier checkpoints are unharmed.")
    reports = exchange(failure and (failure.message, failure.exit_status))
    if failure:
        raise failure
    for host, report in enumerate(reports):
        if report:
            kind = InputError if report[1] == InputError.exit_status else DistmetaError
            raise kind(f"On host {host}: {report[0]}")


class Pulse(NamedTuple):
    now: float  # The leader's clock.
    elapsed: float  # The longest that any host took over the work just done.
    stop: bool  # Whether any host has been told to stop.


class Clock:
    """One reading of the time and of stop requests for all hosts, and a watchdog for stuck ones."""

    def __init__(self, stall_seconds: float):
        self._stall_seconds = stall_seconds
        self._watching = several()
        self._wind()

    def pulse(self, elapsed: float = 0) -> Pulse:
        own = np.array([time.monotonic(), elapsed, signals.stop_requested()])
        # As bytes, since JAX would round float64 to float32.
        rows = _gather(own.view(np.uint8)).view(np.float64) if several() else own[None]
        self._wind()
        return Pulse(float(rows[0, 0]), float(rows[:, 1].max()), bool(rows[:, 2].any()))

    def close(self) -> None:
        if self._watching:
            faulthandler.cancel_dump_traceback_later()

    def _wind(self) -> None:
        # Heartbeats find a dead host but not a stuck one. This prints every stack and exits with 1.
        if self._watching and self._stall_seconds:
            faulthandler.dump_traceback_later(
                self._stall_seconds, exit=True, file=sys.__stderr__ or 2
            )


def _gather(array: np.ndarray) -> np.ndarray:
    return np.asarray(multihost_utils.process_allgather(array))
