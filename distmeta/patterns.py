"""Numbers that look random, and are the same under every version of JAX and on every device."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.learner import PyTree


def pattern(shape: tuple[int, ...], number: jax.typing.ArrayLike = 0) -> jax.Array:
    """Float32 between -1 and 1. Each `number` gives another."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32) + 7919 * jnp.uint32(number)
    for factor in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 16)) * np.uint32(factor)
    return ((bits >> 8).astype(jnp.float32) / 2**23 - 1).reshape(shape)


def patterned(like: PyTree, number: jax.typing.ArrayLike = 0) -> PyTree:
    """Arrays like those, each with a pattern of its own."""
    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(
        structure,
        [pattern(x.shape, number + 100 * i).astype(x.dtype) for i, x in enumerate(leaves)],
    )
