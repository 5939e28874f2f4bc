"""A matrix product on a few rows, whose gradient is quick for many small kernels on a CPU.

When tasks are vectorised, each has a kernel gradient of its own, which XLA would compute by one
slow library call for each. As a sum of outer products it fuses with the update that reads it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from distmeta.kernels import bilinear
from distmeta.kernels.bilinear import INPUT, OUTPUT, Shape

MAX_ROWS = 16  # The gain is a tenth by then, and each row adds to the program.


def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`."""
    return bilinear.apply(_Layer((x.shape[1:], kernel.shape, kernel.shape[1:])), x, kernel)


class _Layer(NamedTuple):
    shapes: tuple[Shape, Shape, Shape]

    def compute(self, wanted: int, a: jax.Array, b: jax.Array) -> jax.Array:
        if wanted == OUTPUT:
            return a @ b
        if wanted == INPUT:
            return b @ a.mT
        if len(a) == 1:
            return a.mT @ b
        rows = range(a.shape[1])
        return functools.reduce(jnp.add, (a[:, i, :, None] * b[:, i, None, :] for i in rows))
