"""Stacked LSTM layers for very many coordinates, as `[features, coordinates]`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.trees import PyTree
from distmeta.learners.optimizers.networks.network import new_layer


class Memory(NamedTuple):
    hidden: jax.Array
    cell: jax.Array


def new_layers(key: jax.Array, inputs: int, widths: Sequence[int], outputs: int) -> PyTree:
    """`lstm_i`, which maps its input and hidden state to the gates i, f, g and o, and `head`."""
    sizes, keys = [inputs, *widths], jax.random.split(key, len(widths) + 1)
    layers = {
        f"lstm_{i}": new_layer(keys[i], sizes[i] + width, 4 * width)
        for i, width in enumerate(widths)
    }
    return layers | {"head": new_layer(keys[-1], sizes[-1], outputs)}


def blank(widths: Sequence[int], coordinates: int, *leading: int) -> tuple[Memory, ...]:
    return tuple(Memory(*jnp.zeros((2, *leading, width, coordinates))) for width in widths)


def fused(weights: PyTree, layers: int) -> list[jax.Array]:
    """Each layer as one matrix, whose product needs only a tanh to give all four gates.

    The forget gate's bias starts at 1, and sigmoid(z) is (1 + tanh(z / 2)) / 2.
    """

    def matrix(kernel: jax.Array, bias: jax.Array) -> jax.Array:
        offset, factor = np.repeat([[0, 1, 0, 0], [0.5, 0.5, 1, 0.5]], len(bias) // 4, axis=1)
        return (jnp.vstack([kernel, bias + offset]) * factor).T

    return [matrix(**weights[f"lstm_{i}"]) for i in range(layers)]


def step(
    matrices: Sequence[jax.Array], x: jax.Array, memories: Sequence[Memory]
) -> tuple[jax.Array, tuple[Memory, ...]]:
    new = []
    for matrix, memory in zip(matrices, memories, strict=True):
        new.append(_layer(matrix, x, memory))
        x = new[-1].hidden
    return x, tuple(new)


# Autodiff would keep every intermediate, and put the gates' gradient together by padding.
@jax.custom_vjp
def _layer(matrix: jax.Array, x: jax.Array, memory: Memory) -> Memory:
    return _forward(matrix, x, memory)[0]


def _forward(matrix: jax.Array, x: jax.Array, memory: Memory) -> tuple[Memory, tuple]:
    inputs = jnp.concatenate([x, memory.hidden, jnp.ones_like(x[:1])])
    gates = jnp.tanh(matrix @ inputs).reshape(4, *memory.cell.shape)
    i, f, g, o = gates
    cell = 0.5 * ((1 + f) * memory.cell + (1 + i) * g)
    squashed = jnp.tanh(cell)
    return Memory(0.5 * (1 + o) * squashed, cell), (matrix, inputs, gates, memory.cell, squashed)


def _backward(saved: tuple, d: Memory) -> tuple[jax.Array, jax.Array, Memory]:
    matrix, inputs, gates, old_cell, squashed = saved
    i, f, g, o = gates
    # The barriers stop XLA from redoing this for each gate, and from picking slow transposes.
    d_cell, d_o = jax.lax.optimization_barrier(
        (d.cell + 0.5 * d.hidden * (1 + o) * (1 - squashed**2), d.hidden * squashed)
    )
    which = jnp.arange(4)[:, None, None]
    partner = jnp.where(which == 0, g, jnp.where(which == 1, old_cell, 1 + i))
    d_gates = 0.5 * jnp.where(which == 3, d_o, d_cell * partner) * (1 - gates**2)
    d_gates = jax.lax.collapse(d_gates, 0, 2)
    d_inputs = jax.lax.optimization_barrier(matrix.T[:-1]) @ d_gates
    d_matrix = jax.lax.optimization_barrier(inputs @ d_gates.T).T
    d_x, d_hidden = jnp.split(d_inputs, [len(d_inputs) - len(old_cell)])
    return d_matrix, d_x, Memory(d_hidden, 0.5 * d_cell * (1 + f))


_layer.defvjp(_forward, _backward)
