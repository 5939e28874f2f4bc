"""Things that happen every so many steps or seconds."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from distmeta.core.checks import Count, Natural, Rate, check_fields
from distmeta.core.meta import Meta


@dataclasses.dataclass(frozen=True)
class Every:
    """Due at multiples of `steps`, after `seconds` since it was last due, and `at` listed steps."""

    steps: Count | None = None
    seconds: Rate | None = None
    at: Sequence[Natural] = ()

    def __post_init__(self) -> None:
        check_fields(self)


def as_every(cadence: int | Every | None) -> Every:
    return cadence if isinstance(cadence, Every) else Every(steps=cadence)


class Trigger:
    """Tracks one cadence. Hosts that give it the same clock readings get the same answers."""

    def __init__(self, cadence: int | Every | None):
        self._every = as_every(cadence)
        self._last_time: float | None = None
        self._last_step: int | None = None

    def __call__(self, step: int, now: float) -> bool:
        every = self._every
        if self._last_time is None:
            self._last_time = now
        due = (
            (every.steps is not None and step % every.steps == 0)
            or (every.seconds is not None and now - self._last_time > every.seconds)
            or step in every.at
        )
        if due:
            self._last_time, self._last_step = now, step
        return due

    def finished(self, step: int, now: float) -> None:
        """Counts seconds from the end of a step's work, so slow work cannot crowd out training."""
        if step == self._last_step:
            self._last_time = now

    def next_step(self, step: int, limit: int) -> int:
        """The first step after `step` that is due by its number, or `limit` if that is sooner."""
        listed = [at for at in self._every.at if at > step]
        interval = self._every.steps
        return min([limit, *listed, (step // interval + 1) * interval if interval else limit])


@dataclasses.dataclass(frozen=True)
class Action:
    """Calls `function(step, meta)` on the first host, with a NumPy copy of the shared state.

    An asynchronous action runs in a thread while training goes on. Calls keep their order, and a
    failure ends the run at the next call or at the last step.
    """

    function: Callable[[int, Meta], Any]
    every: Count | Every
    asynchronous: bool = False

    def __post_init__(self) -> None:
        check_fields(self)


class ActionRunner:
    """Runs one action, with at most one call in flight."""

    def __init__(self, action: Action):
        self.due = Trigger(action.every)
        self._action = action
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._pending: Future | None = None

    def run(self, step: int, meta: Meta) -> None:
        self.wait()
        if self._action.asynchronous:
            self._pending = self._thread.submit(self._action.function, step, meta)
        else:
            self._action.function(step, meta)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()
