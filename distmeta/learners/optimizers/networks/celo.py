"""Celo2 (Moudgil et al. 2026): learns a direction for each matrix, and orthogonalises it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from distmeta.core.checks import Positive
from distmeta.core.trees import Path, PyTree, map_by_path
from distmeta.learners.optimizers.networks.features import (
    Features,
    averaged,
    factored_inverse,
    first_layer,
)
from distmeta.learners.optimizers.networks.network import (
    OptimizerNetwork,
    Seen,
    by_leaf,
    new_layer,
)
from distmeta.optimizers.matrices import EMBEDDINGS, orthogonalised, row_axes

_PAIRS = 4  # Of hidden units.
# By feature, -1 if it changes sign with the gradient and the parameter.
_SIGNS = np.repeat([-1, 1, -1, 1, -1, 1, -1], [6, 1, 3, 1, 4, 12, 3])
_MOMENTUM = 3  # The feature that is the quickest momentum.
_RATES, _SQUARE_RATE = 1 - np.array([0.9, 0.99, 0.999]), 1 - np.array([0.95])
_ADAM = optax.scale_by_adam(0.9, 0.95)


class Averages(NamedTuple):
    """Of a matrix's gradient. Each has a first axis of rates."""

    momenta: jax.Array  # These two are shaped and sharded like the parameter.
    square: jax.Array
    rows: jax.Array  # Of the mean squares, with the shorter side as the rows.
    columns: jax.Array


@dataclasses.dataclass(frozen=True)
class Celo2(OptimizerNetwork):
    """It learns a direction, and leaves the size of the step to a rate. Untrained, it is Muon.

    Attributes:
      rate: The root mean square of a matrix's step.
      adam_factor: Vectors and embeddings take Adam's step, at so many times the rate.
      embeddings: Patterns of the names of tables, whose rows are looked up and not multiplied.
      scale_free: Measures a gradient against its own recent size, so that the rule cannot tell a
        loss from a multiple of it. The published rule does not.
      mirrored: Half of the units are tied to the others, so that the opposite gradients give the
        opposite step, and nothing drifts. The published rule has no such tie.
    """

    rate: Positive = 1e-3
    adam_factor: Positive = 5.0
    embeddings: Sequence[str] = EMBEDDINGS
    scale_free: bool = True
    mirrored: bool = True

    def init(self, key: jax.Array) -> PyTree:
        """One unit and its mirror image carry the momentum through. The rest add nothing yet."""
        first, second = jax.random.split(key)
        half = {
            "dense_0": new_layer(first, len(_SIGNS), _PAIRS),
            "dense_1": new_layer(second, 2 * _PAIRS, _PAIRS),
            "head": {"kernel": jnp.eye(_PAIRS, 1)},
        }
        for name, source in (("dense_0", _MOMENTUM), ("dense_1", 0)):
            half[name]["kernel"] = half[name]["kernel"].at[:, 0].set(0).at[source, 0].set(1)
        return half if self.mirrored else _with_mirror_images(half)

    def start(self, params: PyTree) -> PyTree:
        def blank(path: Path, x: jax.Array) -> PyTree:
            x = jnp.zeros_like(x, float)
            if not (cut := row_axes(path, x.shape, self.embeddings)):
                return _ADAM.init(x)
            short, long = sorted([math.prod(x.shape[:cut]), math.prod(x.shape[cut:])])
            sides = jnp.zeros((3, short, 1)), jnp.zeros((3, 1, long))
            return Averages(jnp.stack([x] * 3), x[None], *sides)

        return map_by_path(blank, params)

    def update(self, weights: PyTree, state: PyTree, seen: Seen) -> tuple[PyTree, PyTree]:
        weights = _with_mirror_images(weights) if self.mirrored else weights

        def one(path: Path, gradient: jax.Array, x: jax.Array, state: PyTree) -> tuple:
            if not (cut := row_axes(path, x.shape, self.embeddings)):
                direction, state = _ADAM.update(gradient, state)
                return -self.adam_factor * self.rate * direction, state
            gradient = gradient.clip(-1e3, 1e3)[None]
            state = _with(state, gradient, cut)
            momenta, square, *now = (_wide(a, cut) for a in (*state[:2], gradient, x[None]))
            step = self._direction(weights, Averages(momenta, square, *state[2:]), *now)
            step = step if len(step) == math.prod(x.shape[:cut]) else step.T
            return -self.rate * step.reshape(x.shape), state

        return by_leaf(one, seen, state)

    def _direction(
        self, weights: PyTree, state: Averages, gradient: jax.Array, x: jax.Array
    ) -> jax.Array:
        # The result has a fixed size however small the gradient, so it would move frozen weights.
        moves = (state.square[0] > 0) & jnp.any(gradient)
        unit = 0.1 * jax.lax.rsqrt(state.rows[0].mean() + 1e-32) if self.scale_free else 1.0
        state = Averages(unit * state.momenta, *(unit**2 * each for each in state[1:]))
        features = _features(state, unit * gradient, x)
        h = first_layer(weights["dense_0"]["kernel"], weights["dense_0"]["bias"], features, 1e-9)
        for layer in (weights["dense_1"], weights["head"]):
            h = jnp.tensordot(layer["kernel"].T, jax.nn.relu(h), 1) + layer["bias"][:, None, None]
        direction = moves * orthogonalised(moves * h[0])
        return direction * jax.lax.rsqrt(jnp.mean(direction**2) + 1e-9)


def _with_mirror_images(half: PyTree) -> PyTree:
    def layer(name: str, image: jax.Array) -> PyTree:
        kernel, bias = half[name]["kernel"], half[name]["bias"]
        return {"kernel": jnp.hstack([kernel, image]), "bias": jnp.tile(bias, 2)}

    head = half["head"]["kernel"]
    return {
        "dense_0": layer("dense_0", _SIGNS[:, None] * half["dense_0"]["kernel"]),
        "dense_1": layer("dense_1", jnp.roll(half["dense_1"]["kernel"], _PAIRS, 0)),
        "head": {"kernel": jnp.vstack([head, -head]), "bias": jnp.zeros(1)},
    }


def _wide(x: jax.Array, cut: int) -> jax.Array:
    """A stack of arrays as matrices, with the shorter side as their rows."""
    x = x.reshape(len(x), math.prod(x.shape[1 : 1 + cut]), -1)
    return x if x.shape[1] <= x.shape[2] else x.mT


def _with(old: Averages, gradient: jax.Array, cut: int) -> Averages:
    square = _wide(gradient**2, cut)
    return Averages(
        averaged(old.momenta, gradient, _RATES),
        averaged(old.square, gradient**2, _SQUARE_RATE),
        averaged(old.rows, square.mean(2, keepdims=True) + 1e-30, _RATES),
        averaged(old.columns, square.mean(1, keepdims=True) + 1e-30, _RATES),
    )


def _features(state: Averages, gradient: jax.Array, x: jax.Array) -> Features:
    """In the order of the published weights."""
    momenta, square, rows, columns = state
    inverse, by_row, by_column = (jax.lax.rsqrt(each + 1e-8) for each in (square, rows, columns))
    factored = factored_inverse(rows, columns)
    features = [gradient, gradient.clip(-0.1, 0.1), x, momenta, square, momenta * inverse, inverse]
    features += [gradient * factored, gradient * inverse, rows, columns, by_row, by_column]
    return [*features, momenta * factored]
