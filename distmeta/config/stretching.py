"""What %STEPS stands for once a run's length has changed."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from distmeta.config import bindings, gin_internals
from distmeta.config.bindings import MACRO, ROOT, Setting
from distmeta.core.checks import Count, check
from distmeta.storage import lengths

PHASES: Setting = (lengths.MACRO, MACRO), "value"


class Steps:
    """The optimizer's schedules stretch to the new length. All else keeps the first launch's.

    Making one rewrites the parsed config accordingly.
    """

    def __init__(self, attempts: Sequence[Mapping[str, Any]], saved_step: int):
        self.phases: tuple[tuple[int, int], ...] = ()
        self._written: dict[Setting, Any] = {}
        listed = bindings.snapshot().get(PHASES, [])
        check(lengths.MACRO, listed, Sequence[tuple[Count, Count]])
        macro = gin_internals.table()["", ROOT].get("steps")
        steps = bindings.expand(macro)
        self._first = self._length = steps
        if bindings.macro_name(macro) != "STEPS" or not isinstance(steps, int):
            return
        phases = {min(until, steps): length for until, length in sorted(listed, reverse=True)}
        if attempts and not listed and steps == attempts[-1]["steps"]:
            phases = {steps: lengths.schedule_steps(attempts, -1)}
        coming = [
            phase for phase in sorted(phases.items()) if phase[0] > saved_step or phase[0] == steps
        ]
        self.phases = tuple(lengths.shortened(coming, steps))
        self._first = attempts[0]["steps"] if attempts else steps
        self._length = self.phases[0][1] if self.phases else steps

        settings = {k: x for k, x in bindings.snapshot().items() if k != (("", ROOT), "steps")}
        others = bindings.live_keys([(ROOT, "optimizer")])
        self._written = {k: x for k, x in settings.items() if k[0] not in others}
        if self._first != steps:
            _write((item for item in settings.items() if item[0] not in self._written), self._first)
        _write(self._written.items(), self._length)

    def as_first_launched(self) -> contextlib.AbstractContextManager:
        """So that a new length does not count as another schedule."""
        return self._meanwhile(self._first)

    def as_written(self) -> contextlib.AbstractContextManager:
        return self._meanwhile(None)

    @contextlib.contextmanager
    def _meanwhile(self, steps: int | None) -> Iterator[None]:
        _write(self._written.items(), steps)
        yield
        _write(self._written.items(), self._length)


def _write(settings: Iterable[tuple[Setting, Any]], steps: int | None) -> None:
    def replace(reference: Any) -> Any:
        return steps if steps and bindings.macro_name(reference) == "STEPS" else reference

    for (key, parameter), value in settings:
        if "STEPS" in map(bindings.macro_name, bindings.references(value)):
            gin_internals.table()[key][parameter] = bindings.substitute(value, replace)
