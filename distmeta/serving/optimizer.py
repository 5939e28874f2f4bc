"""Puts a meta-trained optimizer to work outside distmeta."""

import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from distmeta.core.checks import Count, checked
from distmeta.core.errors import InputError
from distmeta.core.named_arrays import named_arrays, sha256, unflatten
from distmeta.core.trees import PyTree, check_real
from distmeta.learners.optimizers import descent
from distmeta.learners.optimizers.networks.described import rebuilt
from distmeta.learners.optimizers.networks.network import OptimizerNetwork, Seen
from distmeta.learners.optimizers.problems.problem import Problem
from distmeta.storage import stored


class LearnedState(NamedTuple):
    step: jax.Array
    memory: PyTree


class Minimum(NamedTuple):
    x: PyTree
    value: jax.Array
    best_so_far: jax.Array  # [steps + 1]


class _Loaded(optax.GradientTransformation):
    """Says which weights it holds, so that a run can refuse to go on with others."""

    sha256: str


@checked
def load_optimizer(
    model: str | os.PathLike, network: OptimizerNetwork | None = None
) -> optax.GradientTransformation:
    """The optimizer in an export, or in a run directory's best checkpoint, for any pytree.

    Args:
      network: Needed only if its class is your own.
    """
    network, weights = read_optimizer(model, network)
    loaded = _Loaded(*transformation(network, weights))
    loaded.sha256 = sha256(named_arrays(weights))
    return loaded


def transformation(network: OptimizerNetwork, weights: PyTree) -> optax.GradientTransformation:
    def init(params: PyTree) -> LearnedState:
        check_real("A learned optimizer's parameters", params)
        return LearnedState(jnp.zeros((), jnp.int32), network.start(params))

    def update(gradient: PyTree, state: LearnedState, params: PyTree) -> tuple:
        updates, memory = network.update(weights, state.memory, Seen(gradient, params, state.step))
        updates = jax.tree.map(lambda u, g: u.astype(jnp.result_type(g)), updates, gradient)
        return updates, LearnedState(optax.safe_increment(state.step), memory)

    def on_any_mesh(gradient: PyTree, state: LearnedState, params: PyTree = None) -> tuple:
        """On explicit axes, a product of sharded matrices would have to say how it is sharded."""
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, (gradient, state))
        if not (meshes := [x.mesh for x in jax.tree.leaves(shardings) if x.mesh.explicit_axes]):
            return update(gradient, state, params)
        specs = jax.tree.map(lambda x: x.spec, shardings)
        with jax.sharding.use_abstract_mesh(meshes[0]):
            return jax.sharding.auto_axes(update, out_sharding=specs)(gradient, state, params)

    return optax.GradientTransformation(init, jax.jit(on_any_mesh))


@checked
def minimise(
    objective: Callable[[PyTree], jax.Array],
    starts: PyTree,
    model: str | os.PathLike,
    steps: Count = 100,
    network: OptimizerNetwork | None = None,
) -> Minimum:
    """The best point that a trained swarm, or any other learned optimizer, finds.

    Args:
      objective: A differentiable function from one point to a scalar.
      starts: A point for each particle, stacked on the first axis of every array.
    """
    network, weights = read_optimizer(model, network)
    check_real("The starts", jax.tree.map(np.asarray, starts))
    starts = jax.tree.map(lambda x: jnp.asarray(x, float), starts)
    if len(counts := {x.shape[:1] for x in jax.tree.leaves(starts)}) != 1 or counts & {(), (0,)}:
        raise InputError("Every array of `starts` needs a row for each particle.")
    if shape := jax.eval_shape(jax.vmap(objective), starts).shape[1:]:
        raise InputError(f"The objective must return a scalar, but has shape {list(shape)}.")

    def best_of(point: descent.Point) -> tuple[PyTree, jax.Array]:
        loss = jnp.nan_to_num(point.loss, nan=jnp.inf, posinf=jnp.inf)
        return jax.tree.map(lambda x: x[loss.argmin()], point.params), loss.min()

    @jax.jit
    def search(starts: PyTree) -> Minimum:
        problem = Problem(lambda key: starts, lambda x, key: jax.vmap(objective)(x))
        keys = jax.random.split(jax.random.key(0), steps)
        run = descent.begin(network, problem, keys[0])
        _, later = descent.advance(
            network, weights, problem, run, jnp.arange(steps), keys, lambda t: best_of(t.point)
        )
        points, values = jax.tree.map(
            lambda a, b: jnp.concatenate([a[None], b]), best_of(run.point), later
        )
        x = jax.tree.map(lambda x: x[values.argmin()], points)
        return Minimum(x, values.min(), jax.lax.cummin(values))

    return search(starts)


def read_optimizer(
    model: str | os.PathLike, network: OptimizerNetwork | None = None
) -> tuple[OptimizerNetwork, PyTree]:
    found = stored.read(model)
    if found.kind != "optimizer":
        raise InputError(f"{found.path} does not hold a learned optimizer.")
    try:
        network = network or rebuilt(found.record["optimizer"])
    except KeyError as kind:
        raise InputError(f"{found.path} holds a {kind}. Pass that as `network`.") from None
    return network, unflatten(found.arrays, network.weight_shapes(), "meta.params.")
