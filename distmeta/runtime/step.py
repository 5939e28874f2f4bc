"""The compiled outer step: the one place where tasks are sharded and their gradients averaged."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

from distmeta.core import trees
from distmeta.core.errors import gradient_only
from distmeta.core.learner import Outcome
from distmeta.core.meta import Meta
from distmeta.core.scoring import Metrics
from distmeta.core.source import with_resident
from distmeta.core.trees import PyTree, is_finite, only_marked
from distmeta.runtime import costs
from distmeta.runtime.feed import Resident
from distmeta.runtime.mesh import TASKS, WITHIN, weight_sharding
from distmeta.runtime.plan import Block, Plan
from distmeta.runtime.slots import Slots
from distmeta.runtime.state import State, addressed_key


class Tally(NamedTuple):
    """One objective's metrics over some steps."""

    steps: Any  # How many steps it took.
    updates: Any  # How many of those were finite, and are in `sums`.
    sums: Metrics


def lower_steps(plan: Plan, platform: str | None = None) -> jax.stages.Lowered:
    """`(state, block, seed, end) -> (state, tallies)`: takes outer steps until step `end`.

    The steps must lie within `block`. The state is donated. `end` is traced, so one program
    serves dispatches of any length, and how a run is cut into them cannot change its bits.
    `platform` is what to lower for, if not the plan's devices.
    """
    learner = plan.experiment.learner

    def run(state: State, block: Block, seed: jax.Array, end: jax.Array) -> tuple[State, PyTree]:
        def take(name: str, state: State) -> tuple[State, Tally]:
            tasks = jax.tree.map(lambda x: x[state.step % plan.block_steps], block.tasks[name])
            return _outer_step(plan, name, state, tasks, block.resident, seed)

        def branch(name: str, state: State, tallies: dict[str, Tally]) -> tuple[State, PyTree]:
            state, tally = takes[name](state)
            return state, {**tallies, name: jax.tree.map(jnp.add, tallies[name], tally)}

        def body(loop: tuple[State, PyTree]) -> tuple[State, PyTree]:
            choice = learner.choose(addressed_key(seed, "choice", loop[0].step), loop[0].step)
            return jax.lax.switch(choice, [functools.partial(branch, n) for n in takes], *loop)

        def unfinished(loop: tuple[State, PyTree]) -> jax.Array:
            healthy = loop[0].skipped_in_a_row < plan.experiment.max_skipped_steps
            return healthy & (loop[0].step < end)

        # Under `jit`, finding the shapes and building the loop share one trace.
        takes = {
            name: jax.jit(_named(_function_name(plan, name), functools.partial(take, name)))
            for name in learner.objectives
        }
        tallies = {name: _zeros(take.eval_shape(state)[1]) for name, take in takes.items()}
        return jax.lax.while_loop(unfinished, body, (state, tallies))

    replicated = NamedSharding(plan.mesh, PartitionSpec())
    jitted = jax.jit(
        run,
        donate_argnums=0,
        out_shardings=(plan.shardings, replicated),
        compiler_options=plan.compiler_options,
    )
    arguments = plan.abstract_state, plan.abstract_block(plan.block_steps), plan.seed, np.int32(0)
    with plan.tracing():
        return jitted.trace(*arguments).lower(lowering_platforms=(platform,) if platform else None)


def arithmetic(plan: Plan, lowered: jax.stages.Lowered) -> dict[str, Counter[str]]:
    """By objective, `costs.arithmetic` of one outer step on one row of the mesh."""
    return {name: costs.arithmetic(lowered, _function_name(plan, name)) for name in plan.slots}


def over_slots(slots: Slots, function: Callable, out_specs: PyTree) -> Callable:
    """Runs `function(shared, chunks)` on each row of the mesh, given `(shared, per_slot)`.

    Arrays `[slots, ...]` arrive as `[chunks, width, ...]`. Within a row, XLA divides the work.
    """

    def on_row(shared: PyTree, per_slot: PyTree) -> PyTree:
        shape = (slots.chunks, slots.width)
        return function(shared, jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), per_slot))

    if slots.mesh.shape[TASKS] == 1 < slots.mesh.shape[WITHIN]:
        return on_row  # XLA cannot partition a `shard_map` whose only manual axis has size 1.
    return jax.shard_map(
        on_row,
        mesh=slots.mesh,
        in_specs=(PartitionSpec(), PartitionSpec(TASKS)),
        out_specs=out_specs,
        axis_names={TASKS} if slots.mesh.shape[WITHIN] > 1 else {TASKS, WITHIN},
        # With checking on, each task's inner gradient would silently be summed over devices.
        check_vma=False,
    )


def over_chunk(slots: Slots, function: Callable, tasks: PyTree, *others: PyTree) -> PyTree:
    """Vectorises `function(task, *others)` over a chunk, with each task's examples sharded."""

    def shard(x: jax.Array) -> jax.Array:
        return _constrain(slots, x, PartitionSpec(None, WITHIN)) if x.ndim > 1 else x

    arguments = (jax.tree.map(shard, tasks), *others)
    if slots.width > 1:
        return jax.vmap(function)(*arguments)
    # Even a vmap of one would turn convolutions into batched ones, which are slower.
    result = function(*jax.tree.map(lambda x: x[0], arguments))
    return jax.tree.map(lambda x: jnp.asarray(x)[None], result)


def _outer_step(
    plan: Plan, name: str, state: State, tasks: PyTree, resident: Resident, seed: jax.Array
) -> tuple[State, Tally]:
    objective, slots = plan.experiment.learner.objectives[name], plan.slots[name]
    optimizer = plan.experiment.per_objective("optimizer")[name]
    average = over_slots(
        slots,
        functools.partial(_average, plan, name),
        out_specs=(PartitionSpec(), PartitionSpec(TASKS)),
    )
    key = addressed_key(seed, name, state.step)
    (gradient, metrics, statistics, successes), carry = average(
        (state.meta, resident, key), (tasks, state.carries[name], jnp.arange(slots.total))
    )

    params = state.meta.params
    trained = only_marked(plan.trained[name], params)
    gradient = jax.tree.map(lambda g, p: g.astype(p.dtype), gradient, trained)
    with gradient_only("outer"), jax.named_scope("outer_update"):
        updates, optimizer_state = optimizer.update(gradient, state.optimizers[name], trained)
    trained = optax.apply_updates(trained, updates)
    meta = Meta(
        trees.updated(params, trained),
        objective.update_shared(state.meta.shared, statistics),
    )
    updated = state._replace(
        meta=meta,
        optimizers={**state.optimizers, name: optimizer_state},
        carries={**state.carries, name: carry},
    )

    grad_norm, weight_norm = _norm(gradient), _norm(trained)
    finite = jnp.isfinite(grad_norm + weight_norm) & is_finite(meta.shared)
    state = jax.tree.map(functools.partial(jnp.where, finite), updated, state)
    state = state._replace(
        step=state.step + 1,
        skipped=state.skipped + ~finite,
        skipped_in_a_row=jnp.where(finite & (successes > 0), 0, state.skipped_in_a_row + 1),
    )
    metrics = {**metrics, "grad_norm": grad_norm, "weight_norm": weight_norm}
    # Optax keeps the rate in the state only under `inject_hyperparams`.
    for _, rate in optax.tree.get_all_with_path(optimizer_state, "learning_rate", _is_array)[:1]:
        metrics["learning_rate"] = _widened(rate)
    sums = jax.tree.map(lambda x: jnp.where(finite, x, 0), metrics)
    return state, Tally(jnp.int32(1), finite.astype(jnp.int32), sums)


def _average(plan: Plan, name: str, shared: PyTree, chunks: PyTree) -> tuple:
    """The mean (gradient, metrics, statistics, success) over devices, and this row's carries."""
    objective, slots = plan.experiment.learner.objectives[name], plan.slots[name]
    meta, resident, key = shared

    @jax.jit
    def add_up(chunk: tuple) -> tuple[PyTree, PyTree]:
        sent, carries, numbers = chunk
        tasks = plan.feed.build(sent, resident)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.minimum(numbers, slots.tasks - 1))

        def total(x: jax.Array) -> jax.Array:
            x = _widened(jnp.asarray(x))
            if slots.total > slots.tasks:
                x = jnp.where(numbers.reshape(-1, *[1] * (x.ndim - 1)) < slots.tasks, x, 0)
            return x.sum(0)

        def contributions(params: PyTree) -> tuple[PyTree, Outcome]:
            def one(task: PyTree, carry: PyTree, key: jax.Array) -> tuple[PyTree, Outcome]:
                task = with_resident(task, resident.shared)
                return objective.contribute(meta._replace(params=params), carry, task, key)

            values, outcome = over_chunk(slots, one, tasks, carries, keys)
            return jax.tree.map(total, values), outcome

        differentiate = jax.grad(contributions, has_aux=True)
        with jax.named_scope("outer_gradient"):
            find = differentiate if objective.returns_loss else contributions
            gradient, outcome = find(meta.params)
        gradient = jax.tree.map(
            lambda g: _constrain(slots, _widened(g), weight_sharding(slots.mesh, g.shape).spec),
            gradient,
        )
        gradient = only_marked(plan.trained[name], gradient)
        return (
            gradient,
            *jax.tree.map(
                total, (outcome.metrics, outcome.statistics, jnp.logical_not(outcome.failed))
            ),
        ), outcome.carry

    def accumulate(sums: PyTree, chunk: tuple) -> tuple[PyTree, PyTree]:
        new, carry = add_up(chunk)
        return jax.tree.map(jnp.add, sums, new), carry

    start = _zeros(add_up.eval_shape(jax.tree.map(lambda x: x[0], chunks))[0])
    sums, carries = jax.lax.scan(accumulate, start, chunks)
    means = jax.tree.map(lambda x: x / slots.tasks, _over_rows(slots, sums))
    return means, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), carries)


@jax.named_scope("all_reduce")
def _over_rows(slots: Slots, sums: PyTree) -> PyTree:
    if slots.mesh.shape[TASKS] == 1:
        return sums
    if slots.mesh.shape[WITHIN] > 1:
        return jax.lax.psum(sums, TASKS)
    flat, unravel = ravel_pytree(sums)  # So that a step holds a single all-reduce.
    return unravel(jax.lax.psum(flat, TASKS))


def _function_name(plan: Plan, objective: str) -> str:
    return f"objective_{list(plan.slots).index(objective)}"


def _named(name: str, function: Any) -> Callable:
    function.__name__ = name
    return function


def _constrain(slots: Slots, x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Tells XLA how the devices of a row share an array."""
    rows, per_task = slots.mesh.devices.shape
    if per_task == 1:
        return x
    # Inside a `shard_map`, the mesh is implied.
    return jax.lax.with_sharding_constraint(
        x, spec if rows > 1 else NamedSharding(slots.mesh, spec)
    )


def _widened(x: jax.Array) -> jax.Array:
    """Sums are taken in float32 at least."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _norm(tree: PyTree) -> jax.Array:
    return optax.tree.norm(jax.tree.map(_widened, tree))


def _is_array(path: tuple, value: Any) -> bool:
    return isinstance(value, jax.Array)


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
