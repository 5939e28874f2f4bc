"""Feeds the compiled step. One dispatch waits behind the one that runs, so no device idles."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from distmeta.core.errors import DistmetaError
from distmeta.core.trees import PyTree
from distmeta.runtime.hosts import Clock, Pulse
from distmeta.runtime.plan import Plan
from distmeta.runtime.state import State
from distmeta.training.progress import Progress

# A signal is answered within three dispatches. A step that takes longer is not sent ahead.
_DISPATCH_SECONDS = 0.5


@dataclasses.dataclass
class _Dispatch:
    steps: range
    asked: float  # When its input was asked for,
    fed: float  # and when that came.
    outcome: Future  # Its tallies, and when they came.
    afterwards: list[Callable[[], object]] = dataclasses.field(default_factory=list)


class Stepper:
    def __init__(
        self, plan: Plan, steps: jax.stages.Compiled, start: int, clock: Clock, progress: Progress
    ):
        self.step = start  # What the state's will be, once all that is dispatched has run.
        self._plan, self._steps, self._clock, self._progress = plan, steps, clock, progress
        self._blocks = plan.blocks(start // plan.block_steps)
        self._block_end = start // plan.block_steps * plan.block_steps
        self._running: collections.deque[_Dispatch] = collections.deque()
        # A dispatch may block this thread, so another notes when the one before it ends.
        self._watcher = ThreadPoolExecutor(max_workers=1)
        self._finished = -math.inf
        self._own_pace = self._pace = math.inf  # Seconds a step, here and on the slowest host.

    def advance(self, state: State, limit: int) -> tuple[State, Pulse]:
        """One dispatch, which ends at step `limit` or sooner. It consumes `state`."""
        asked = time.perf_counter()
        if self.step >= self._block_end:
            self._block = next(self._blocks)
            self._block_end += self._plan.block_steps
        fed, length = time.perf_counter(), int(_DISPATCH_SECONDS / self._pace)
        end = min(limit, self.step + max(1, length), self._block_end)
        # Sent first, the pulse need not wait for this dispatch.
        receive = self._clock.send(self._own_pace) if length else None
        state, tallies = self._steps(state, self._block, self._plan.seed, np.int32(end))
        outcome = self._watcher.submit(_fetched, tallies)
        self._running.append(_Dispatch(range(self.step, end), asked, fed, outcome))
        self.step = end
        self._collect(leave=1 if receive else 0)
        pulse = receive() if receive else self._clock.pulse(self._own_pace)
        self._pace = pulse.elapsed
        return state, pulse

    def afterwards(self, function: Callable[[], object]) -> None:
        """Calls it once the progress holds the steps dispatched so far, and no later ones."""
        if self._running:
            self._running[-1].afterwards.append(function)
        else:
            function()

    def finish(self, state: State) -> None:
        """Waits for all steps. The state must not be saved or shown before this has passed it."""
        self._collect(leave=0)
        bad, experiment = int(state.skipped_in_a_row), self._plan.experiment
        if bad >= min(experiment.max_skipped_steps, experiment.steps):
            raise _diverged(bad, int(state.step))

    def close(self) -> None:
        self._blocks.close()
        self._watcher.shutdown(wait=False)

    def _collect(self, leave: int) -> None:
        while len(self._running) > leave:
            done = self._running.popleft()
            tallies, finished = done.outcome.result()
            taken = sum(int(tally.steps) for tally in tallies.values())
            if taken < len(done.steps):
                raise _diverged(self._plan.experiment.max_skipped_steps, done.steps.start + taken)
            began = max(done.asked, self._finished)
            waited, self._finished = max(0, done.fed - began), finished
            self._own_pace = (finished - began - waited) / taken
            self._progress.add(tallies, finished - began, waited)
            for function in done.afterwards:
                function()


def _fetched(tallies: PyTree) -> tuple[PyTree, float]:
    return jax.device_get(tallies), time.perf_counter()


def _diverged(count: int, step: int) -> DistmetaError:
    return DistmetaError(
        f"Every task diverged, or the update was not finite for {count} steps in a row, up to step "
        f"{step}. Lower INNER_RATE or OUTER_RATE, clip the gradient, or look for NaN in the data "
        "or the loss. Nothing non-finite was saved."
    )
