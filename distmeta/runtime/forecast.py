"""What a job would cost each device, from its compiled step. Nothing is run."""

import dataclasses
from typing import Any, NamedTuple

import jax

from distmeta.core.errors import InputError
from distmeta.core.experiment import Experiment
from distmeta.runtime import costs, fitting
from distmeta.runtime.chips import Chips
from distmeta.runtime.mesh import WITHIN
from distmeta.runtime.plan import make_plan
from distmeta.runtime.step import arithmetic

# A rough guess at what a device could do while it waits for an all-reduce between hosts:
# 100 GFLOP/s for 3 ms on a CPU, or 10 TFLOP/s for 50 microseconds on an accelerator.
_FLOPS_OF_A_WAIT = 5e8


class Forecast(NamedTuple):
    step: fitting.Step
    figures: dict[str, Any]  # For one device and one outer step, of the dearest objective.


def forecast(experiment: Experiment, chips: Chips | None, count: int | None = None) -> Forecast:
    """A step's costs on those chips, or else on the first `count` devices at hand.

    Without the chips' compiler, the CPU's compiles their code path, on as many CPU devices.
    """
    if chips is None:
        plan = make_plan(experiment, _at_hand(count) if count else None)
        is_real = plan.target.platform == plan.device.platform
        capacity = plan.usable_bytes
    else:
        stand_ins, capacity = chips.stand_ins(), chips.memory_bytes
        target: Any = chips.platform
        experiment, is_real = dataclasses.replace(experiment, target=target), bool(stand_ins)
        plan = make_plan(experiment, stand_ins or _at_hand(chips.devices), chips.usable_bytes)
    # Autotuning would run kernels.
    options = {"xla_gpu_autotune_level": "0"} if chips and plan.device.platform == "gpu" else None
    step = fitting.first_that_fits(plan, options=options)

    plan = step.plan
    counts = max(arithmetic(plan, step.lowered).values(), key=lambda each: each["flops"])
    counts.update(costs.launches(step.program) if step.program else {})
    figures = {
        "target": chips.kind if chips else plan.device.device_kind,
        "devices": plan.mesh.size,
        "compiled": is_real,
        "memory_bytes": step.needed,
        "usable_bytes": step.room,
        "capacity_bytes": capacity,
        "fits": step.fits,
        "flops": counts["flops"] // plan.mesh.shape[WITHIN],
        "collectives": counts["collectives"],
        "idle_share": max(1 - slots.tasks / slots.total for slots in plan.slots.values()),
        "steps_per_dispatch": plan.block_steps,
        "chunk": plan.width,
        "forms": plan.target.forms.made(),
    }
    if plan.target.platform == "gpu":
        figures |= {name: counts[name] for name in ("launches", "grouped_convolutions")}
    return Forecast(step, figures | {"advice": _advice(step, figures)})


def _advice(step: fitting.Step, figures: dict[str, Any]) -> list[str]:
    advice, slots = [], max(step.plan.slots.values(), key=lambda each: each.total / each.tasks)
    if figures["idle_share"] > 0.1:
        advice.append(
            f"{figures['idle_share']:.0%} of the devices' work is padding. "
            f"TASKS={slots.total} would fill them in the same time."
        )
    if figures["flops"] < _FLOPS_OF_A_WAIT:
        advice.append(
            "A device's share of a step is tiny beside an all-reduce between hosts, so more "
            "hosts are likely to be slower. Stay on one, or raise TASKS."
        )
    return advice


def _at_hand(count: int) -> list[jax.Device]:
    if count > jax.device_count():
        raise InputError(
            f"This machine has {jax.device_count()} device(s), not {count}. Name a --target."
        )
    return jax.devices()[:count]
