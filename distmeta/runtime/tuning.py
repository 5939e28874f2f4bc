"""Lets an accelerator choose the forms and the chunk width, by timing a few steps of each.

All hosts go through this together, and act on the slowest one's times.
"""

import contextlib
import hashlib
import json
import logging
import math
import re
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from distmeta.core.cores import usable_cores
from distmeta.core.errors import InputError
from distmeta.core.target import Forms
from distmeta.runtime import fitting, hosts
from distmeta.runtime.fitting import Step
from distmeta.runtime.plan import Plan
from distmeta.runtime.step import lower_steps

log = logging.getLogger(__name__)

_TEXTBOOK = Forms(convolution="native", pooling="native", unroll=True)  # As `jit(vmap)` has it.
# Each is tried on top of the quickest so far.
CHANGES = (
    Forms(convolution="per_task"),
    Forms(convolution="native"),
    Forms(pooling="native"),
    Forms(unroll=False),
    _TEXTBOOK,
)
_SECONDS = 0.2  # Of one timing.
_MARGIN = 0.98  # A change must gain more than noise could.
_PRICE_OF_REPEATING = 1.05


def chosen(
    plan: Plan,
    lowered: jax.stages.Lowered,
    recorded: Mapping[str, Any] | None,
    clock: hosts.Clock,
    cache: Path,
) -> Step:
    """The step to train with.

    Args:
      recorded: The topology of the run's last attempt.
      cache: The folder that remembers earlier runs' choices.
    """
    if plan.target.platform == "cpu":
        return fitting.compiled(plan, lowered)
    path = cache / f"{_shape_key(plan, lowered)}.json"
    for choice in hosts.exchange([recorded, _cached(plan, path)])[0]:
        if (known := plan.as_recorded(choice)) and (step := fitting.compiled(known)).fits:
            return step
    step = _quickest(plan, lowered, clock)
    if hosts.is_leader():
        with contextlib.suppress(OSError):  # Without a cache, the next run times them again.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(step.plan.topology))
    return step


def _cached(plan: Plan, path: Path) -> dict[str, Any] | None:
    """An entry that is missing, or of no use, only means timing again."""
    with contextlib.suppress(
        OSError, ValueError, LookupError, TypeError, AttributeError, InputError
    ):
        known = plan.as_recorded(json.loads(path.read_bytes()))
        return known.topology if known else None
    return None


def _quickest(plan: Plan, lowered: jax.stages.Lowered, clock: hosts.Clock) -> Step:
    log.info("Compiling and timing the forms of the step. Later runs of this shape skip this.")
    programs = {plan.choices: lowered}

    def lowered_of(other: Plan) -> jax.stages.Lowered:
        if other.choices not in programs:
            programs[other.choices] = lower_steps(other)
        return programs[other.choices]

    likely: dict[str, jax.stages.Lowered] = {}
    for each in (plan, *map(plan.changed, CHANGES)):
        likely.setdefault(_identity(each, lowered_of(each)), lowered_of(each))
    _compile_ahead(likely.values(), clock)
    try:
        best = fitting.first_that_fits(plan, lowered)
    except jax.errors.JaxRuntimeError as error:
        _skip(plan, error)
        textbook = plan.changed(_TEXTBOOK)
        best = fitting.first_that_fits(textbook, lowered_of(textbook))
    if not best.fits:
        raise fitting.too_large(best)
    record, seen = seconds_a_step(best), {_identity(best.plan, best.lowered)}

    def wins(other: Plan, factor: float = _MARGIN) -> bool:
        nonlocal best, record
        clock.stop_if_asked()
        if (identity := _identity(other, lowered_of(other))) in seen:  # It has no such layer, say.
            return False
        seen.add(identity)
        try:
            step = fitting.compiled(other, lowered_of(other))
            if not step.fits or (seconds := seconds_a_step(step, record)) >= factor * record:
                return False
        except jax.errors.JaxRuntimeError as error:
            _skip(other, error)
            return False
        best, record = step, seconds
        return True

    for change in CHANGES:
        wins(best.plan.changed(change, plan.width))  # Another form may leave room for more tasks.
    while wins(best.plan.changed(width=-(-best.plan.width // 2))):
        pass
    if plan.device.platform == "gpu":
        wins(best.plan.changed(Forms(repeatable=True)), _PRICE_OF_REPEATING)
    return best


def _compile_ahead(programs: Iterable[jax.stages.Lowered], clock: hosts.Clock) -> None:
    """Side by side. Each keeps its executable, and a failure shows when it is compiled again."""
    with ThreadPoolExecutor(usable_cores()) as threads:
        compiling = [threads.submit(program.compile) for program in programs]
        try:
            for each in compiling:
                each.exception()
                clock.stop_if_asked()
        finally:
            threads.shutdown(cancel_futures=True)


def _skip(plan: Plan, error: Exception) -> None:
    log.warning("Leaving out %s, on which XLA failed: %.300s", plan.choices, error)


def seconds_a_step(step: Step, record: float = math.inf) -> float:
    """On a state that is then thrown away. One far slower than `record` is timed only roughly."""
    plan, program = step.plan, step.checked()
    state, block = plan.initial_state(), plan.block(0)

    def timed(count: int) -> float:
        nonlocal state
        # From step 0 each time, so that every form takes the same steps, even if they diverge.
        state = jax.block_until_ready(
            state._replace(step=state.step * 0, skipped_in_a_row=state.skipped_in_a_row * 0)
        )
        start = time.perf_counter()
        state, _ = program(state, block, plan.seed, np.int32(count))
        taken = int(state.step)
        return max(hosts.exchange((time.perf_counter() - start) / taken))

    timed(1)  # Loads the kernels, and records the CUDA graphs.
    seconds = timed(1)
    if seconds < 2 * record:
        objectives = len(plan.slots)  # Several take turns, so one step would not speak for all.
        count = max(round(_SECONDS / seconds), 20 * (objectives - 1), 1)
        seconds = min(timed(count) for _ in range(2))
    log.info("%9.3f ms a step: %s", 1e3 * seconds, plan.choices)
    return seconds


def _identity(plan: Plan, lowered: jax.stages.Lowered) -> str:
    return _digest(lowered.as_text(), plan.compiler_options)


def _shape_key(plan: Plan, lowered: jax.stages.Lowered) -> str:
    """Leaves out the program's real numbers, so that runs with other rates share a choice."""
    program = re.sub(r"dense<[^>]*>( : tensor<[\dx]*b?f\d+>)", r"\1", lowered.as_text())
    pins = plan.experiment.forms, plan.experiment.chunk
    return _digest(program, plan.topology, pins, jax.__version__)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
