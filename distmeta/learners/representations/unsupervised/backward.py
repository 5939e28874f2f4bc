"""The rule's backward pass. Its arrays are `[examples, units, channels]`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.learners.representations.unsupervised.base import Layer, standardised

EXAMPLES, UNITS = 0, 1


class Convolution(nn.Module):
    """Along one axis, as a matrix product, whose gradients are fast on any device."""

    axis: int
    channels: int
    width: int = 3
    rectified: bool = True  # After batch norm, whose offset then serves as the bias.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        padding = [(self.width // 2,) * 2 if axis == self.axis else (0, 0) for axis in range(3)]
        padded, length = jnp.pad(x, padding), x.shape[self.axis]
        taps = [
            jax.lax.slice_in_dim(padded, i, i + length, axis=self.axis) for i in range(self.width)
        ]
        y = nn.Dense(self.channels, use_bias=False, name="taps")(jnp.concatenate(taps, -1))
        bias = self.param("bias", nn.initializers.zeros, (self.channels,))
        return nn.relu(_normalised(y) + bias) if self.rectified else y + bias


class TopSignal(nn.Module):
    hidden: int
    signal: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        a = Convolution(EXAMPLES, self.hidden, width=5)(x[..., None]).mT
        for _ in range(2):  # Here the units are the channels, which ties the rule to their number.
            a = Convolution(EXAMPLES, x.shape[1])(a)
        a = a.mT
        for _ in range(2):
            a = Convolution(EXAMPLES, self.hidden)(a)
        return Convolution(EXAMPLES, self.signal, rectified=False)(a)


class HiddenState(nn.Module):
    hidden: int

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        z: jax.Array,
        signal: jax.Array,
        below: Layer | None,
        above: Layer | None,
    ) -> jax.Array:
        sides = [below.forward] if below else []
        sides += [above.forward.T] if above else []
        weights = jnp.hstack([_statistics(w) for w in (sides[0], sides[-1])])
        weights *= jax.lax.rsqrt(jnp.mean(weights**2) + 1e-6)
        by_unit = jnp.column_stack([weights, below.bias if below else jnp.zeros(len(weights))])
        angles = jnp.broadcast_to(jnp.linspace(0, 4 * jnp.pi, x.shape[1]), x.shape)
        seen = jnp.dstack([x, z, jnp.sin(angles), jnp.cos(angles), signal])
        seen = _normalised(seen) + self.param("bias", nn.initializers.zeros, seen.shape[2:])
        a = jnp.dstack([jnp.broadcast_to(by_unit, (len(x), *by_unit.shape)), seen])
        for _ in range(2):
            a = Convolution(EXAMPLES, self.hidden)(a)
            first, second = (Convolution(UNITS, self.hidden) for _ in range(2))
            a += second(first(a))
        return a


class BackwardPass(nn.Module):
    hidden: int
    signal: int

    @nn.compact
    def __call__(self, network: Sequence[Layer], xs: list, zs: list) -> list[jax.Array]:
        """The hidden state of each layer, from the input on."""
        state, to_signal = (
            HiddenState(self.hidden, name="state"),
            nn.Dense(self.signal, name="down"),
        )
        signal, states = TopSignal(self.hidden, self.signal, name="top")(xs[-1]), []
        layers = [None, *network, None]
        for i in reversed(range(len(xs))):
            states.append(state(xs[i], zs[i], signal, layers[i], layers[i + 1]))
            if layer := layers[i]:
                delta = signal * jax.nn.sigmoid(zs[i])[..., None] + to_signal(states[-1])
                signal = jnp.einsum("ij,bjc->bic", layer.backward, delta)
                signal *= jax.lax.rsqrt(jnp.mean(signal**2, -1, keepdims=True) + 1e-6)
        return states[::-1]


def _normalised(x: jax.Array) -> jax.Array:
    return standardised(jax.lax.collapse(x, 0, 2), 0, 1e-3).reshape(x.shape)


def _statistics(w: jax.Array) -> jax.Array:
    """Four summary statistics of each column."""
    root_square, deviation = jnp.sqrt(jnp.mean(w**2, 0) + 1e-6), jnp.sqrt(w.var(0) + 1e-8)
    return jnp.column_stack([abs(w).mean(0), root_square, w.mean(0), deviation])
