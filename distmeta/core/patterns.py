"""Numbers that look random, and are the same under every version of JAX and on every device."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.trees import PyTree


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


def made_up_inputs(like: PyTree) -> PyTree:
    """Eight examples like those: floats both small and large, and the lowest whole numbers."""

    def made_up(like: jax.Array) -> jax.Array:
        x = pattern((8, *like.shape[1:]))
        if like.dtype.kind == "f":
            return (x.T * jnp.array([1, 5]).repeat(4)).T.astype(like.dtype)
        if like.dtype.kind == "b":  # Most likely a mask, which must not be empty.
            return jnp.ones(x.shape, bool)
        return (x > 0).astype(like.dtype) * (255 if like.dtype == np.uint8 else 1)

    return jax.tree.map(made_up, like)
