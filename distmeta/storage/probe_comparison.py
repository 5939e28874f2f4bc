"""Whether two launches computed the same thing, by their probes. This needs no JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

Probe = dict[str, dict[str, float | None]]  # By part, some numbers. None is one that is not finite.

DATA, START, TRAINING, EVALUATION = "data", "first weights", "training", "evaluation"
UPDATE, SCHEDULE = "optimizer", "optimizer later on"

# Relative tolerances. Where rounding flips a ReLU in an inner loop, a gradient moves by up to 1%.
_SAME_SETUP, _OTHER_SETUP, _GRADIENT, _LOW_PRECISION = 1e-4, 2e-3, 2e-2, 5e-2
# So many times what a nudge of the weights moves a number is still rounding.
CHAOS, NUDGE = 10, 1e-6


def is_same_setup(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether two attempts should round alike."""
    topology = new["topology"]
    repeats = topology["target"] != "gpu" or topology["forms"]["repeatable"]
    return (
        "probe" in old
        and repeats
        and (old["versions"], old["topology"]) == (new["versions"], topology)
    )


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], nudged: Sequence[Probe] = ()
) -> dict[str, tuple[float | None, float | None]]:
    """The first number that differs in each part of two attempts' probes.

    Args:
      nudged: The new probe again, with weights that differ by a rounding error.
    """
    before, now = old["probe"], new["probe"]
    same_versions = old["versions"] == new["versions"]
    same_setup = is_same_setup(old, new)

    def differs(part: str, name: str) -> bool:
        a, b = before[part][name], now[part][name]
        if a is None or b is None:
            return a != b
        tolerance = _SAME_SETUP if same_setup or part == DATA else _OTHER_SETUP
        if part in (TRAINING, EVALUATION):
            # A score like accuracy jumps where rounding breaks a tie.
            if not same_setup and not name.endswith(("loss", "grad_norm")):
                return False
            if not same_setup and part == TRAINING:
                tolerance = _GRADIENT
            tolerance = _LOW_PRECISION if new["low_precision"] else tolerance
        noise = max(
            (abs((probe[part][name] or b) - b) for probe in nudged if part in probe), default=0
        )
        return abs(a - b) > tolerance * max(abs(a), abs(b)) + CHAOS * noise

    found = {
        part: next(
            (name for name in now[part] if name in before[part] and differs(part, name)), None
        )
        for part in now.keys() & before.keys()
    }
    if found[START] and not same_versions:  # JAX or flax draws otherwise, so nothing is comparable.
        found |= dict.fromkeys((START, TRAINING, EVALUATION))
    if any(old[length] != new[length] for length in ("steps", "schedule_steps")):
        found[SCHEDULE] = None
    return {
        f"{part}, {name}": (before[part][name], now[part][name])
        for part, name in sorted(found.items())
        if name
    }
