"""Gathers training metrics between two lines of the log."""

import collections
import datetime
import logging
from collections.abc import Mapping

from distmeta.core.experiment import Experiment
from distmeta.runtime import memory
from distmeta.runtime.step import Tally

log = logging.getLogger(__name__)

_ONLY_IN_FILES = ("weight_norm", "learning_rate")


class Progress:
    """Counts only the time spent on training steps and waiting for their input."""

    def __init__(
        self, experiment: Experiment, train_seconds: float, skipped: int, flops: Mapping[str, int]
    ):
        """`flops` are of one step of each objective, over all devices."""
        self._skipped, self._step_flops = skipped, flops
        self.train_seconds = train_seconds
        self._experiment = experiment
        self.idle = set(experiment.learner.objectives)  # Those that have taken no step yet.
        self._reset()

    def add(self, tallies: Mapping[str, Tally], seconds: float, waited: float) -> None:
        self.train_seconds += seconds
        self._seconds += seconds
        self._waited += waited
        first = next(iter(self._experiment.learner.objectives))
        for objective, tally in tallies.items():
            if tally.steps:
                self.idle.discard(objective)
            self._steps += int(tally.steps)
            self._skipped += int(tally.steps - tally.updates)
            self._flops += int(tally.steps) * self._step_flops[objective]
            self._tasks += int(tally.steps) * self._experiment.per_objective("tasks")[objective]
            for metric, total in tally.sums.items():
                name = metric if objective == first else f"{objective}/{metric}"
                self._sums[name] += float(total)
                self._counts[name] += int(tally.updates)

    def report(self, step: int) -> dict[str, float]:
        """Prints and returns the means since the last report."""
        means = {name: self._sums[name] / n for name, n in self._counts.items() if n}
        rate, steps = self._tasks / self._seconds, self._experiment.steps
        left = datetime.timedelta(seconds=round((steps - step) * self._seconds / self._steps))
        dropped = f"  skipped {self._skipped}" if self._skipped else ""
        flops, peak = self._flops / self._seconds, memory.peak_bytes()
        speed = f"{rate:,.{0 if rate >= 100 else 1}f} tasks/s"
        speed += f"  {flops / 1e9:,.{0 if flops >= 1e10 else 2}f} GFLOP/s  {peak / 1e9:.1f} GB"
        shown = brief({k: v for k, v in means.items() if not k.endswith(_ONLY_IN_FILES)})
        log.info("step %d/%d  %s%s  %s  %s left", step, steps, shown, dropped, speed, left)
        timing = {"tasks_per_second": rate, "input_wait": self._waited / self._seconds}
        usage = {"flops_per_second": flops, "peak_memory_bytes": peak}
        self._reset()
        return {**means, **timing, **usage, "skipped_steps": self._skipped}

    def _reset(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: dict[str, int] = collections.Counter()
        self._steps = self._tasks = self._flops = 0
        self._seconds = self._waited = 0.0


def brief(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
