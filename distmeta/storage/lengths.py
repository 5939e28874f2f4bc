"""The lengths that a run's schedules have had, as STEPS was changed on the way."""

from collections.abc import Mapping, Sequence
from typing import Any

Phases = list[tuple[int, int]]  # Until each of these steps, the schedules had that length.

MACRO = "EARLIER_STEPS"


def schedule_steps(attempts: Sequence[Mapping[str, Any]], number: int) -> int:
    """The schedules' length in one attempt. In the first release, they kept their first."""
    return attempts[number].get("schedule_steps", attempts[0]["steps"])


def taken(attempts: Sequence[Mapping[str, Any]], step: int) -> Phases:
    """The phases that led to the checkpoint of `step`. Any that were lost are left out."""
    phases: Phases = []
    for number in reversed(range(len(attempts))):
        if (start := attempts[number]["from_step"]) < step:
            phases, step = [(step, schedule_steps(attempts, number)), *phases], start
    return phases


def shortened(phases: Phases, steps: int) -> Phases:
    """Without those that the next one, or in the end `steps`, makes needless."""
    following = [length for _, length in phases[1:]] + [steps]
    return [phase for phase, length in zip(phases, following, strict=False) if phase[1] != length]
