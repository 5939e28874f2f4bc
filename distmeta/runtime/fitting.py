"""Compiles a plan's step with the widest chunks that a device's memory allows."""

import functools
import re
from typing import NamedTuple

import jax

from distmeta.core.errors import InputError
from distmeta.core.target import Forms
from distmeta.runtime import memory
from distmeta.runtime.plan import Plan
from distmeta.runtime.step import arithmetic, lower_steps

# What to give up, in turn, if even one task at a time does not fit.
_SAVINGS = Forms(), Forms(unroll=False), Forms(unroll=False, data_on_device=False)
# The rest is for the next inputs, libraries' workspaces and gaps between allocations.
_SHARE = 0.9


class Step(NamedTuple):
    """A compiled step, with the plan that it follows."""

    plan: Plan
    lowered: jax.stages.Lowered
    program: jax.stages.Compiled | None
    needed: int  # Bytes of one device.

    @property
    def room(self) -> int:
        return _room(self.plan)

    @property
    def fits(self) -> bool:
        return self.needed <= self.room

    def checked(self) -> jax.stages.Compiled:
        """The program, if it can be run. A CPU has some swap space to try."""
        room = self.room * (2 if self.plan.device.platform == "cpu" else 1)
        if self.program is None or self.needed > room:
            raise too_large(self)
        return self.program

    def has_half_precision(self) -> bool:
        return bool(re.search(r"[<x]b?f16>", self.lowered.as_text()))

    def flops(self) -> dict[str, int]:
        """The arithmetic of each objective's outer step, over all devices and without padding."""
        counts = arithmetic(self.plan, self.lowered)
        return {
            name: counts[name]["flops"] * slots.tasks // (slots.chunks * slots.width)
            for name, slots in self.plan.slots.items()
        }


def compiled(
    plan: Plan, lowered: jax.stages.Lowered | None = None, options: dict | None = None
) -> Step:
    """Compiles the step in the plan's forms, narrowing its chunks if need be and allowed."""

    @functools.cache
    def at(width: int) -> tuple[Plan, jax.stages.Lowered]:
        if width == plan.width:
            return plan, lowered or lower_steps(plan)
        return (narrow := plan.changed(width=width)), lower_steps(narrow)

    least, room = plan.width if plan.experiment.chunk else 1, _room(plan)
    sized = memory.widest(lambda width: at(width)[1].compile(options), plan.width, least, room)
    return Step(*at(sized.width), sized.program, sized.needed)


def first_that_fits(
    plan: Plan, lowered: jax.stages.Lowered | None = None, options: dict | None = None
) -> Step:
    """Or else the one that comes nearest."""
    plans = {each.target: each for each in map(plan.changed, _SAVINGS)}
    steps = []
    for target, each in plans.items():
        steps.append(compiled(each, lowered if target == plan.target else None, options))
        if steps[-1].fits:
            break
    return min(steps, key=lambda step: step.needed)


def check_host(plan: Plan) -> None:
    """Refuses, before anything is drawn or compiled, what this host could never hold."""

    def size(tree: object) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    inputs, total = size(plan.abstract_block(1).tasks) // jax.process_count(), memory.host_bytes()
    for what, needed, room, advice in (
        ("The state of the run", size(plan.abstract_state), total, "Make the model smaller"),
        ("One step's input", inputs, total // 4, "Lower TASKS, SHOTS, QUERIES or IMAGE_SIZE"),
    ):
        if needed > room:
            raise InputError(
                f"{what} takes {needed / 1e9:,.1f} GB, and this host can spare {room / 1e9:,.1f} "
                f"GB for it. {advice}."
            )


def too_large(step: Step) -> InputError:
    experiment = step.plan.experiment
    amount = f"{step.needed / 1e9:,.3g} GB" if step.program else "too much"
    advice = "Lower Experiment.chunk" if step.plan.width > 1 else "Raise DEVICES_PER_TASK"
    pins = ", unpin its Forms" if experiment.forms.made() else ""
    return InputError(
        f"A step needs {amount} of a device's memory with {step.plan.width} task(s) at a time, and "
        f"{step.room / 1e9:,.3g} GB can be spared. {advice}{pins}, use "
        'DTYPE="bfloat16", or make the model or the episodes smaller.'
    )


def _room(plan: Plan) -> int:
    return int(_SHARE * plan.usable_bytes)
