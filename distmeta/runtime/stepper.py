"""Feeds the compiled step, a second's worth of outer steps at a time."""

import time

import jax
import numpy as np

from distmeta.data.pipeline import prefetched
from distmeta.errors import DistmetaError
from distmeta.runtime.hosts import Clock, Pulse
from distmeta.runtime.plan import Plan
from distmeta.runtime.progress import Progress
from distmeta.runtime.state import State

# Long enough to hide the cost of a dispatch, short enough to answer a signal promptly.
_DISPATCH_SECONDS = 1.0


class Stepper:
    def __init__(
        self, plan: Plan, steps: jax.stages.Compiled, start: int, clock: Clock, progress: Progress
    ):
        self._plan, self._steps, self._clock, self._progress = plan, steps, clock, progress
        size = plan.block_steps
        self._blocks = prefetched(
            plan.block, range(start // size, plan.experiment.steps // size + 1)
        )
        self._block_end = start // size * size
        self._length = 1

    def advance(self, state: State, limit: int) -> tuple[State, Pulse]:
        """One dispatch, which ends at step `limit` or sooner. It consumes `state`."""
        started, step = time.perf_counter(), int(state.step)
        if step >= self._block_end:
            self._block = next(self._blocks)
            self._block_end += self._plan.block_steps
        fed = time.perf_counter()
        end = min(limit, step + self._length, self._block_end)
        state, tallies = self._steps(state, self._block, self._plan.seed, np.int32(end))
        tallies = jax.device_get(tallies)
        pulse = self._clock.pulse(time.perf_counter() - fed)
        self._length = max(1, int(_DISPATCH_SECONDS * (end - step) / pulse.elapsed))
        self._progress.add(tallies, time.perf_counter() - started, waited=fed - started)

        bad, experiment = int(state.skipped_in_a_row), self._plan.experiment
        if bad >= min(experiment.max_skipped_steps, experiment.steps):
            raise DistmetaError(
                f"Every task diverged, or the update was not finite for {bad} steps in a row, up "
                f"to step {int(state.step)}. Lower INNER_RATE or OUTER_RATE, clip the gradient, "
                "or look for NaN in the data or the loss. Nothing non-finite was saved."
            )
        return state, pulse

    def close(self) -> None:
        self._blocks.close()
