"""An optimizer network at work on one problem."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from distmeta.core.errors import InputError
from distmeta.core.scoring import Metrics
from distmeta.core.trees import PyTree, by_path, check_real
from distmeta.learners.optimizers.networks.network import OptimizerNetwork, Seen
from distmeta.learners.optimizers.problems.problem import Problem

# A run has diverged once |its loss| reaches this multiple of 1 + |its first loss|.
_DIVERGED = 1e3
_LAST_DRAWS = 16  # The last loss is the score, so it is a mean over so many minibatches.


class Point(NamedTuple):
    params: PyTree
    gradient: PyTree
    parts: PyTree  # The problem's losses: each a scalar, or one for each particle.
    loss: jax.Array  # Their sum.


class Descent(NamedTuple):
    point: Point
    state: PyTree  # The network's.
    ceiling: jax.Array

    def seen(self, step: jax.Array) -> Seen:
        return Seen(self.point.gradient, self.point.params, step, self.point.loss)


class Taken(NamedTuple):
    point: Point  # Where a step led.
    updates: PyTree
    step_size: jax.Array  # The rate at which plain descent would go as far downhill.


def begin(network: OptimizerNetwork, problem: Problem, key: jax.Array) -> Descent:
    init_key, loss_key = jax.random.split(key)
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), problem.init(init_key))
    if whole := ["/".join(p) for p, x in by_path(params).items() if x.dtype.kind in "biu"]:
        raise InputError(f"A problem's parameters must be floats, but {whole[0]} is not.")
    check_real("A problem's parameters", params)
    point = _at(problem, params, loss_key)
    return Descent(point, network.start(params), _DIVERGED * (1 + abs(point.loss).max()))


def cap(run: Descent, multiple: float) -> jax.Array:
    """So many times |the first loss|."""
    return multiple * (run.ceiling / _DIVERGED - 1)


def advance(
    network: OptimizerNetwork,
    weights: PyTree,
    problem: Problem,
    run: Descent,
    steps: jax.Array,
    keys: jax.Array,
    observe: Callable[[Taken], PyTree],
    *,
    active: jax.Array | None = None,
    second_order: bool = False,
) -> tuple[Descent, PyTree]:
    """Takes the `steps`, and stacks `observe(what was taken)` for each.

    The parameters stand still at a step that is not `active`.
    """

    def step(run: Descent, inputs: tuple) -> tuple[Descent, PyTree]:
        number, key, moves = inputs
        updates, state = network.update(weights, run.state, run.seen(number))
        if moves is not None:
            updates = jax.tree.map(lambda u: jnp.where(moves, u, 0), updates)
        params = optax.apply_updates(run.point.params, updates)
        point = (_at if second_order else _linearised)(problem, params, key)
        gradient = run.point.gradient
        size = -optax.tree.vdot(updates, gradient) / (optax.tree.vdot(gradient, gradient) + 1e-30)
        return Descent(point, state, run.ceiling), observe(Taken(point, updates, size))

    return jax.lax.scan(step, run, (steps, keys, active))


def curves(
    network: OptimizerNetwork,
    weights: PyTree,
    problem: Problem,
    key: jax.Array,
    steps: int,
    best_so_far: bool,
) -> Metrics:
    """A whole run's loss at each step, that of the best particle if there are several.

    From where a run diverges, its loss counts as the ceiling.
    """
    first_key, key, last_key = jax.random.split(key, 3)
    run, numbers = begin(network, problem, first_key), jnp.arange(steps)
    # A longer run of the same problem begins with the same minibatches.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
    end, (parts, sizes) = advance(
        network, weights, problem, run, numbers, keys, lambda t: (t.point.parts, t.step_size)
    )
    last_loss = functools.partial(problem.loss, end.point.params)
    parts = jax.tree.map(
        lambda first, each, last: jnp.concatenate([first[None], each[:-1], last.mean(0)[None]]),
        run.point.parts,
        parts,
        jax.lax.map(last_loss, jax.random.split(last_key, _LAST_DRAWS)),
    )
    named = {"loss": jax.tree.reduce(jnp.add, parts)}
    if not isinstance(parts, jax.Array):
        named |= {"_".join(["loss", *path]): x for path, x in by_path(parts).items()}
    named = {name: x.reshape(steps + 1, -1) for name, x in named.items()}
    lost = jnp.cumsum(~(abs(named["loss"]) < run.ceiling), 0) > 0
    named = {name: jnp.where(lost, run.ceiling, x).min(1) for name, x in named.items()}
    if best_so_far:
        named = jax.tree.map(jax.lax.cummin, named)
    size = jnp.where(lost[1:].any(1), 0, sizes).mean()
    return {**named, "diverged": lost.any().astype(float), "step_size": size}


def _at(problem: Problem, params: PyTree, key: jax.Array) -> Point:
    def total(params: PyTree) -> tuple[jax.Array, tuple[PyTree, jax.Array]]:
        parts = problem.loss(params, key)
        loss = jax.tree.reduce(jnp.add, parts)
        return jnp.sum(loss), (parts, loss)

    gradient, losses = jax.grad(total, has_aux=True)(params)
    return Point(params, gradient, *losses)


def _linearised(problem: Problem, params: PyTree, key: jax.Array) -> Point:
    """The gradient is a constant, and serves as the loss's derivative without a second pass."""
    point = _at(problem, jax.lax.stop_gradient(params), key)
    return point._replace(params=params, loss=_with_slope(point.loss, point.gradient, params))


@jax.custom_jvp
def _with_slope(loss: jax.Array, gradient: PyTree, params: PyTree) -> jax.Array:
    return loss


@_with_slope.defjvp
def _slope(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    loss, gradient, _ = primals
    changes = jax.tree.leaves(optax.tree.mul(gradient, tangents[2]))
    total = sum(x.reshape(*loss.shape, -1).sum(-1) for x in changes)
    return loss, jnp.asarray(total, loss.dtype)
