"""The learned particle swarm of Cao, Chen, Wang and Shen (2019)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from distmeta.core.checks import Count, Positive, Rate
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree
from distmeta.gradients.solvers.ridge import solve
from distmeta.learners.optimizers.networks import lstm_layers
from distmeta.learners.optimizers.networks.network import OptimizerNetwork, Seen, dense, new_layer

_FEATURES = 4
_MOMENTUM = 0.9
_NOISE = 2.1  # The variance that the belief about the loss allows each value.
_DRAWS = 1000
_NO_PARTICLES = (
    "A swarm needs the losses of several particles. Train it with PARTICLES above 1, and use it "
    "through distmeta.minimise."
)


class SwarmState(NamedTuple):
    momentum: jax.Array  # [particles, coordinates]
    best_point: jax.Array
    best_loss: jax.Array  # [particles]
    memories: tuple[lstm_layers.Memory, ...]


@dataclasses.dataclass(frozen=True)
class Swarm(OptimizerNetwork):
    """Particles, on the first axis of every parameter, that share a coordinatewise LSTM.

    Attributes:
      attention: The width of the attention over a particle's four features.
      entropy: The weight, against the sum of a window's losses, of the entropy of a belief about
        where the minimum is.
      box: The lowest and highest value of a coordinate, between which that belief is taken.
      weight_penalty: The weight of the sum of the network's squared weights, likewise.
    """

    hidden: Sequence[Count] = (20, 20)
    scale: Positive = 1.0
    attention: Count = 10
    entropy: Rate = 1e-3
    box: tuple[float, float] = (-3.0, 3.0)
    weight_penalty: Rate = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden:
            raise InputError("Swarm.hidden is empty. Give it the width of one layer at least.")

    def init(self, key: jax.Array) -> PyTree:
        keys = jax.random.split(key, 4)
        attention = {
            "feature": jax.random.normal(keys[0], (self.attention,)),
            # Without a bias for each, it could not tell which feature a value belongs to.
            "kind": jnp.zeros((_FEATURES, self.attention)),
            "memory": new_layer(keys[1], self.hidden[-1], self.attention)["kernel"],
            "score": new_layer(keys[2], self.attention, 1)["kernel"][:, 0],
        }
        return lstm_layers.new_layers(keys[3], 1, self.hidden, 1) | {"attention": attention}

    def start(self, params: PyTree) -> SwarmState:
        if len({jnp.shape(x)[:1] for x in jax.tree.leaves(params)}) > 1:
            raise InputError(_NO_PARTICLES)
        x = _rows(params)
        memories = lstm_layers.blank(self.hidden, x.size)
        return SwarmState(jnp.zeros_like(x), x, jnp.zeros(len(x)), memories)

    def update(self, weights: PyTree, state: SwarmState, seen: Seen) -> tuple[PyTree, SwarmState]:
        if seen.loss is None or seen.loss.ndim != 1:
            raise InputError(_NO_PARTICLES)
        x, gradient, loss = _rows(seen.params), _rows(seen.gradient), seen.loss
        improved = (loss < state.best_loss) | (seen.step == 0)
        best = jnp.where(improved[:, None], x, state.best_point)
        momentum = _MOMENTUM * state.momentum + (1 - _MOMENTUM) * gradient
        features = jnp.stack([gradient, momentum, x - best, attraction(x, loss)])
        own = attend(weights["attention"], features, state.memories[-1].hidden)
        matrices = lstm_layers.fused(weights, len(self.hidden))
        hidden, memories = lstm_layers.step(matrices, mixed(own, x).reshape(1, -1), state.memories)
        updates = self.scale * dense(weights["head"], hidden).reshape(x.shape)
        _, unravel = ravel_pytree(jax.tree.map(lambda a: a[0].astype(float), seen.params))
        state = SwarmState(momentum, best, jnp.where(improved, loss, state.best_loss), memories)
        return jax.vmap(unravel)(updates), state

    def penalty(
        self, weights: PyTree, params: PyTree, losses: jax.Array, key: jax.Array
    ) -> jax.Array:
        total = self.weight_penalty * optax.tree.norm(weights, squared=True)
        if self.entropy:
            points = jax.lax.collapse(jax.vmap(_rows)(params), 0, 2)
            draws = jax.random.uniform(key, (_DRAWS, points.shape[1]), float, *self.box)
            total += self.entropy * entropy_of_minimum(points, losses.ravel(), draws)
        return total / losses.size


def attraction(x: jax.Array, loss: jax.Array) -> jax.Array:
    """Each particle less a mean of the better ones, near ones counting most. The best gets 0."""
    better = loss < loss[:, None]
    weights = jax.nn.softmax(jnp.where(better, -_squared_distances(x, x), -1e30), axis=1)
    return jnp.where(better.any(1, keepdims=True), x - weights @ x, 0)


def attend(weights: PyTree, features: jax.Array, hidden: jax.Array) -> jax.Array:
    """A weighted mean of the four features, with weights for each coordinate."""
    flat = features.reshape(_FEATURES, 1, -1)
    keys = weights["feature"][:, None] * flat + weights["kind"][..., None]
    scores = (weights["score"][:, None] * jnp.tanh(keys + weights["memory"].T @ hidden)).sum(1)
    return (jax.nn.softmax(scores, axis=0).reshape(features.shape) * features).sum(0)


def mixed(own: jax.Array, x: jax.Array) -> jax.Array:
    """Adds to each particle's signal those of the particles that are near it and agree with it."""
    near = jax.nn.softmax(-_squared_distances(x, x) / 2, axis=1)
    agreeing = jax.nn.softmax(own @ own.T, axis=1)
    return own + (near * agreeing) @ own / len(x)


def entropy_of_minimum(points: jax.Array, losses: jax.Array, draws: jax.Array) -> jax.Array:
    """The entropy of a Boltzmann distribution over draws, under a kernel regression of losses."""
    count, dimensions = points.shape
    gram = jnp.exp(-_squared_distances(points, points) / 2) + _NOISE * jnp.eye(count)
    believed = jnp.exp(-_squared_distances(draws, points) / 2) @ solve(gram, losses)

    def entropy(earlier: jax.Array | float) -> jax.Array:
        # An entropy near zero would make the inverse temperature overflow.
        energy = -jnp.exp(jnp.minimum(math.sqrt(count) / earlier, 20)) * believed
        odds = jnp.exp(energy - energy.max()) + 1e-4
        return jax.scipy.special.entr(odds / odds.sum()).sum()

    return entropy(entropy(dimensions * math.log(5)))


def _squared_distances(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T


def _rows(tree: PyTree) -> jax.Array:
    """`[particles, coordinates]`."""
    return jnp.hstack([x.reshape(*x.shape[:1], -1) for x in jax.tree.leaves(tree)], dtype=float)
