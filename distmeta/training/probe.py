"""Measures what a run computes on fixed inputs, which its code and its settings may not show.

The learner is probed by the programs that train and validate it, so they compile only once.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from distmeta.core.addresses import Addresses, first_step
from distmeta.core.named_arrays import named_arrays
from distmeta.core.patterns import patterned
from distmeta.core.trees import PyTree, only_marked
from distmeta.runtime.evaluation import Evaluator, final
from distmeta.runtime.plan import Plan
from distmeta.runtime.state import State, addressed_key
from distmeta.storage.probe_comparison import (
    DATA,
    EVALUATION,
    NUDGE,
    SCHEDULE,
    START,
    TRAINING,
    UPDATE,
    Probe,
)

_SEED = 0  # Whatever the run's, so that runs which differ only in theirs have the same probe.
_TASKS, _TASK_BYTES, _HELD_OUT_TASKS = 64, 2**24, 4
_POINTS = 12  # Of the schedule.
# A fresh state meets no gradient, which shows weight decay. Another meets a large, then a small.
_IS_FRESH, _GRADIENT_SIZES = (True, True, False), (0, 10, 1e-3)
_COUNTERS = "count", "step", "gradient_step"


class Prober:
    """Takes a run's probe. All hosts use it together."""

    def __init__(self, plan: Plan, program: jax.stages.Compiled, evaluator: Evaluator):
        self._plan, self._program, self._evaluator = plan, program, evaluator

    def whole(self) -> Probe:
        return {DATA: _data(self._plan), **_optimizers(self._plan), **self.learner()}

    def learner(self, nudge: int = 0) -> Probe:
        """One step of each objective and one validation episode, from the first weights.

        Each `nudge` above 0 moves those by another rounding error.
        """
        plan, training = self._plan, dict[str, Any]()
        block = plan.one_step(_SEED, plan.block_steps)
        for number, (name, step) in enumerate(self._steps.items()):
            state = plan.initial_state(seed=_SEED)
            state, norm = self._prepared(state, np.int32(step), np.int32(nudge))
            if number == 0:
                scores = self._evaluator.first_episode(
                    state.meta, "val", plan.experiment.eval_episodes
                )
            tallies = self._program(state, block, np.uint32(_SEED), np.int32(step + 1))[1]
            sums = jax.device_get(tallies[name].sums)
            own = sums.keys() - {"weight_norm", "learning_rate"}  # Those are the optimizer's.
            training |= {f"{name} {metric}": sums[metric] for metric in sorted(own)}
        parts = {START: {"norm": norm}, TRAINING: training, EVALUATION: final(scores)}
        return {part: _numbers(values) for part, values in parts.items()}

    @functools.cached_property
    def _prepared(self) -> Any:
        def prepared(state: State, step: jax.Array, nudge: jax.Array) -> tuple[State, jax.Array]:
            params, size = state.meta.params, jnp.where(nudge > 0, NUDGE, 0)
            moved = jax.tree.map(
                lambda x, by: (x + size * by * x).astype(x.dtype), params, patterned(params, nudge)
            )
            return state._replace(step=step, meta=state.meta._replace(params=moved)), _norm(params)

        return jax.jit(prepared, donate_argnums=0, out_shardings=(self._plan.shardings, None))

    @functools.cached_property
    def _steps(self) -> dict[str, int]:
        """For each objective, a step that takes it."""
        names, learner = list(self._plan.slots), self._plan.experiment.learner
        if len(names) == 1:
            return {names[0]: 0}
        steps = np.union1d(np.arange(1000), np.geomspace(1000, 10**7, 1000).astype(int))

        def choice(step: jax.Array) -> jax.Array:
            return jnp.int32(learner.choose(addressed_key(np.uint32(_SEED), "choice", step), step))

        chosen = np.asarray(jax.jit(jax.vmap(choice))(steps.astype(np.int32)))
        return {name: int(steps[chosen == i][0]) for i, name in enumerate(names) if i in chosen}


def _data(plan: Plan) -> dict[str, float | None]:
    """The probe of a source with no digest: some tasks of each split, and all that they share."""
    data, arrays = plan.experiment.data, {}
    if data.digest is not None:
        return {}
    for name, slots in plan.slots.items():
        size = sum(np.asarray(x).nbytes for x in jax.tree.leaves(plan.examples[name]))
        steps, indices = np.divmod(
            np.arange(min(_TASKS, 1 + _TASK_BYTES // (1 + size))), slots.tasks
        )
        arrays[name] = data.sample(Addresses(_SEED, name, steps, indices, training=True))
    for split in ("val", "test"):
        numbers = np.arange(min(_HELD_OUT_TASKS, plan.experiment.eval_episodes))[:, None]
        arrays[split] = [data.sample(first_step(data.seed, split, number)) for number in numbers]
    arrays["resident"] = {split: data.resident(split) for split in ("train", "val", "test")}

    def summary(x: np.ndarray) -> float:
        """A number that moves with any one value and with their order, but hardly with rounding."""
        x = np.nan_to_num(np.ravel(x).astype(float))
        return 3 * np.linalg.norm(x) + x @ np.cos(np.arange(len(x)) ** 2 % 65521)

    return _numbers({name: summary(x) for name, x in named_arrays(arrays).items()})


def _optimizers(plan: Plan) -> Probe:
    """Made-up gradients, as Adam would turn a real one's rounding errors into whole steps."""
    counts = np.linspace(0, plan.experiment.steps - 1, _POINTS).astype(np.int32)
    schedule = counts.repeat(3), np.tile(_IS_FRESH, _POINTS), np.tile(_GRADIENT_SIZES, _POINTS)

    def norms(name: str, schedule: tuple) -> jax.Array:
        optimizer = plan.experiment.per_objective("optimizer")[name]
        like = only_marked(plan.trained[name], plan.abstract_state.meta.params)
        params = jax.tree.map(
            lambda x, y: jax.lax.with_sharding_constraint(x, y.sharding), patterned(like), like
        )

        def update(state: PyTree, inputs: tuple) -> tuple[PyTree, jax.Array]:
            count, is_fresh, size = inputs
            state = _at(count, jax.tree.map(functools.partial(jnp.where, is_fresh), first, state))
            gradient = jax.tree.map(
                lambda x: (size * x).astype(x.dtype), patterned(like, 1 + is_fresh)
            )
            updates, state = optimizer.update(gradient, state, params)
            return jax.tree.map(lambda x, y: x.astype(y.dtype), state, first), _norm(updates)

        first = jax.tree.map(jnp.asarray, optimizer.init(params))
        return jax.lax.scan(update, first, schedule)[1]

    with plan.tracing():
        found = jax.jit(lambda schedule: {name: norms(name, schedule) for name in plan.slots})(
            schedule
        )
    probe: Probe = {UPDATE: {}, SCHEDULE: {}}
    for name, sizes in jax.device_get(found).items():
        for count, gradient, size in zip(schedule[0], schedule[2], sizes, strict=True):
            where = f"{name} update for a gradient of {gradient:g} at step {count}"
            probe[SCHEDULE if count else UPDATE] |= _numbers({where: size})
    return probe


def _at(count: jax.Array, state: PyTree) -> PyTree:
    def moved(path: tuple, x: jax.Array) -> jax.Array:
        is_counter = jax.tree_util.keystr(path[-1:], simple=True) in _COUNTERS and x.ndim == 0
        return count.astype(x.dtype) if is_counter else x

    return jax.tree.map_with_path(moved, state)


def _norm(tree: PyTree) -> jax.Array:
    return optax.tree.norm(jax.tree.map(lambda x: abs(x).astype(jnp.float32), tree))


def _numbers(values: dict[str, Any]) -> dict[str, float | None]:
    numbers = {name: float(np.asarray(x, float).sum()) for name, x in values.items()}
    return {name: x if math.isfinite(x) else None for name, x in numbers.items()}
