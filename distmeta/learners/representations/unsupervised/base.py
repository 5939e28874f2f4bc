"""The network that the rule trains."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

EPSILON = 1e-6  # Of batch norm.


class Layer(NamedTuple):
    forward: jax.Array  # [inputs, units]
    backward: jax.Array  # The same shape. It carries the rule's signal down.
    bias: jax.Array


def new_network(key: jax.Array, widths: Sequence[int]) -> list[Layer]:
    def layer(key: jax.Array, inputs: int, units: int) -> Layer:
        normal = jax.random.truncated_normal(key, -2, 2, (2 * inputs + 1, units))
        return Layer(0.01 * normal[:inputs], 0.01 * normal[inputs:-1], 0.1 * normal[-1])

    pairs = enumerate(itertools.pairwise(widths))
    return [layer(jax.random.fold_in(key, i), *pair) for i, pair in pairs]


def standardised(x: jax.Array, axis: int | tuple[int, ...], epsilon: float) -> jax.Array:
    centred = x - x.mean(axis, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.mean(centred**2, axis, keepdims=True) + epsilon)


def activations(network: Sequence[Layer], x: jax.Array) -> tuple[list, list]:
    """Each layer's values after and before its ReLU, from the input on, under batch statistics."""
    xs, zs = [x], [x]
    for layer in network:
        zs.append(standardised(xs[-1] @ layer.forward, 0, EPSILON) + layer.bias)
        xs.append(jax.nn.relu(zs[-1]))
    return xs, zs


def represented(network: Sequence[Layer], x: jax.Array) -> jax.Array:
    return activations(network, x)[0][-1]
