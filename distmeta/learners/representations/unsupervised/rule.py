"""From the hidden states of two layers to the change of the weights between them."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.core.checks import Count, Positive
from distmeta.learners.representations.unsupervised.backward import BackwardPass
from distmeta.learners.representations.unsupervised.base import Layer, activations, standardised

_PLANES = 12
# How many projections the planes take of the upper layer's state, and of the lower one's.
_OF_UPPER, _OF_LOWER = 8, 7


class Direction(nn.Module):
    """What is subtracted from a matrix, before the rate."""

    readout: int
    merge_gain: float

    @nn.compact
    def __call__(
        self, w: jax.Array, xs: Sequence[jax.Array], states: Sequence[jax.Array]
    ) -> jax.Array:
        w *= jax.lax.rsqrt(jnp.mean(w**2, 0) + 1e-6)
        lower = self._projections(states[0], _OF_LOWER, "lower")
        upper = self._projections(states[1], _OF_UPPER, "upper")
        below, above = (standardised(x, 0, 1e-6) for x in xs)
        soft, sign = jnp.sqrt(1 + w**2) - 1, jnp.sign(w)
        decorrelating = w @ (above.T @ above) / (len(above) * math.sqrt(w.shape[1]))
        planes = jnp.stack([
            w,
            w**2 * sign,
            decorrelating * jax.lax.rsqrt(jnp.mean(decorrelating**2) + 1e-8),
            -below.T @ above / len(above),
            _low_rank(lower[0], upper[0]),
            jnp.exp(-(w**2)) * _low_rank(lower[1], upper[1]),
            w * _low_rank(lower[2], upper[2]),
            w @ _symmetric(upper[3], upper[4]),
            w @ _low_rank(upper[5], upper[5]) / math.sqrt(w.shape[1]),
            _symmetric(lower[3], lower[4]) @ w,
            soft @ _symmetric(upper[6], upper[7]) * sign,
            _symmetric(lower[5], lower[6]) @ soft * sign,
        ])  # fmt: skip
        first = jnp.full(1 + _PLANES, 0.1 / self.merge_gain).at[0].set(0)
        merge = self.merge_gain * self.param("merge", lambda key: first)
        merged = (merge[0] + jnp.tensordot(merge[1:], _capped(planes), 1)) / _PLANES
        merged -= w * nn.relu(jnp.mean(merged * w))
        return _capped(merged / math.sqrt(_PLANES)) - w / 7

    def _projections(self, state: jax.Array, count: int, name: str) -> jax.Array:
        """`[count, units, examples x readout]`."""
        projected = nn.Dense(count * self.readout, name=name)(state)
        return jax.lax.collapse(
            projected.reshape(*state.shape[:2], count, -1).transpose(2, 1, 0, 3), 2
        )


class UnsupervisedRule(nn.Module):
    """One step on a batch without labels. It serves any depth and any widths but the output's.

    Attributes:
      hidden: The channels of each unit's hidden state.
      signal: Those of the signal that goes down the layers.
      readout: Those of a projection, from which a plane of the update is made.
      rate: Both the step size and the weight decay.
      own_backward: The backward weights get an update of their own, and not the forward ones'.
      merge_gain: The planes' weights are stored divided by this, so they learn that much faster.
    """

    outputs: Count = 32
    hidden: Count = 64
    signal: Count = 32
    readout: Count = 4
    rate: Positive = 1e-4
    own_backward: bool = False
    merge_gain: Positive = 1.0

    @nn.compact
    def __call__(self, network: Sequence[Layer], x: jax.Array) -> list[Layer]:
        xs, zs = activations(network, x)
        states = BackwardPass(self.hidden, self.signal, name="signals")(network, xs, zs)
        forward = Direction(self.readout, self.merge_gain, name="forward")
        backward = Direction(self.readout, self.merge_gain, name="backward")
        to_bias, changes = nn.Dense(1, name="bias"), []
        for i, layer in enumerate(network):
            around = xs[i : i + 2], states[i : i + 2]
            change = forward(layer.forward, *around)
            bias = to_bias(states[i + 1].mean(0))[:, 0]
            bias += nn.relu(-bias.mean())
            bias *= jax.lax.rsqrt(0.5 + jnp.mean(bias**2))
            other = backward(layer.backward, *around) if self.own_backward else change
            changes.append(Layer(change, other, bias))
        return jax.tree.map(
            lambda old, d: (1 - self.rate) * old - self.rate * d, list(network), changes
        )


def _low_rank(rows: jax.Array, columns: jax.Array) -> jax.Array:
    return rows @ columns.T / rows.shape[1]


def _symmetric(a: jax.Array, b: jax.Array) -> jax.Array:
    product = _low_rank(a, b)
    return (product + product.T) * (1 - jnp.eye(len(a))) / math.sqrt(2 * len(a))


def _capped(plane: jax.Array) -> jax.Array:
    return plane * jax.lax.rsqrt(1 + jnp.mean(plane**2, -2, keepdims=True))
