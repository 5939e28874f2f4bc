"""How hosts agree. Every host must make the same calls here, in the same order."""

import contextlib
import faulthandler
import functools
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distmeta.core.errors import DistmetaError, InputError, Preempted
from distmeta.runtime import signals

_PATIENCE = 10  # Times the usual limit.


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
    longest = int(np.asarray(_gather(np.array(len(text)))).max())
    width = 1 << longest.bit_length()  # For few compiles.
    rows = np.asarray(_gather(np.frombuffer(text.ljust(width), "u1")))
    return [json.loads(row.tobytes()) for row in rows]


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
            kinds = {kind.exit_status: kind for kind in (DistmetaError, InputError, Preempted)}
            raise kinds[report[1]](f"On host {host}: {report[0]}")


class Pulse(NamedTuple):
    now: float  # The leader's clock.
    elapsed: float  # The longest of the times that the hosts reported.
    stop: bool  # Whether any host has been told to stop.


class Clock:
    """One reading of the time and of stop requests for all hosts, and a watchdog for stuck ones.

    The watchdog is patient at first, as tracing, compiling and restoring are each one long wait.
    """

    def __init__(self, stall_seconds: float):
        self._stall_seconds = stall_seconds
        self._watching = several()
        self.be_patient(True)

    def be_patient(self, patient: bool) -> None:
        self._limit = self._stall_seconds * (_PATIENCE if patient else 1)
        self._wind()

    def pulse(self, elapsed: float = 0) -> Pulse:
        return self.send(elapsed)()

    def send(self, elapsed: float) -> Callable[[], Pulse]:
        """Starts an exchange behind the devices' present work. The result waits for its end."""

        def own() -> np.ndarray:
            return np.array([time.monotonic(), elapsed, signals.stop_requested()])

        # As bytes, since JAX would round float64 to float32.
        sent = _gather(own().view(np.uint8)) if several() else None

        def receive() -> Pulse:
            rows = own()[None] if sent is None else np.asarray(sent).view(np.float64)
            self._wind()
            return Pulse(float(rows[0, 0]), float(rows[:, 1].max()), bool(rows[:, 2].any()))

        return receive

    def stop_if_asked(self) -> None:
        """Honours a stop before the first step, when there is nothing to save."""
        if self.pulse().stop:
            raise Preempted("Stopped before training. Run it again to go on.")

    def close(self) -> None:
        if self._watching:
            faulthandler.cancel_dump_traceback_later()

    def _wind(self) -> None:
        # Heartbeats find a dead host but not a stuck one. This prints every stack and exits with 1.
        if self._watching and self._limit:
            faulthandler.dump_traceback_later(self._limit, exit=True, file=sys.__stderr__ or 2)


def _gather(array: np.ndarray) -> jax.Array:
    """Each host's array, stacked. Unlike JAX's `process_allgather`, it does not wait for them."""
    by_host, replicate = _gathering()
    return replicate(jax.make_array_from_process_local_data(by_host, array[None]))


@functools.cache
def _gathering() -> tuple[NamedSharding, Callable]:
    devices = [jax.local_devices(process_index=host) for host in range(jax.process_count())]
    mesh = Mesh(np.array(devices), ("hosts", "devices"))
    by_host, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["hosts"], []))
    return by_host, jax.jit(lambda x: x, out_shardings=whole)
