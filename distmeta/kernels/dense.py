"""A matrix product whose kernel gradient is quick on a CPU.

That gradient sums over the first axis of both its operands, which XLA's fast library cannot do.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from distmeta.kernels import bilinear
from distmeta.kernels.bilinear import INPUT, OUTPUT, Shape
from distmeta.kernels.linear_maps import unfused

_FEW_ROWS = 16  # The gain is gone by then, and each row adds to the program.


def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`."""
    return bilinear.apply(_Layer((x.shape[1:], kernel.shape, kernel.shape[1:])), x, kernel)


class _Layer(NamedTuple):
    shapes: tuple[Shape, Shape, Shape]

    def compute(self, wanted: int, a: jax.Array, b: jax.Array) -> jax.Array:
        if len(a) == 1:
            return _of_tasks(wanted, a[0], b[0])[None]
        return _of_tasks(wanted, a, b)


def _of_tasks(wanted: int, a: jax.Array, b: jax.Array) -> jax.Array:
    if wanted == OUTPUT:
        return a @ b
    if wanted == INPUT:
        return b @ a.mT
    rows, channels, filters = *a.shape[-2:], b.shape[-1]
    if a.ndim == 3 and rows <= _FEW_ROWS:
        # As a sum of outer products, it fuses with the update that reads it.
        return functools.reduce(jnp.add, (a[:, i, :, None] * b[:, i, None, :] for i in range(rows)))
    if min(channels, filters) == 1:
        return a.mT @ b
    # Flip whichever is smaller: the input, or the other operand and the result.
    if rows * channels <= (rows + channels) * filters:
        return _flipped(a) @ b
    return _flipped(_flipped(b) @ a)


_flipped = functools.partial(unfused, jax.jit(lambda x: x.mT))
