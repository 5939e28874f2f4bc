"""A convolutional network for signals."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.core.checks import Count
from distmeta.core.episode import masked_mean, where
from distmeta.core.errors import InputError


class Adaptor(nn.Module):
    """Three convolutions, each of which halves the length, then the mean over time."""

    filters: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        for i, size in enumerate((7, 5, 3)):
            if mask is not None:  # A window that has ended looks like the edge of a shorter one.
                x, mask = where(mask, x, 0), mask[:, 1::2]
            # As a matrix product, since a convolution's gradients are slow on a CPU.
            length, padded = x.shape[1] // 2 * 2, jnp.pad(x, ((0, 0), (size // 2,) * 2, (0, 0)))
            x = jnp.concatenate([padded[:, j : j + length] for j in range(size)], axis=-1)
            x = nn.Dense(self.filters << i, name=f"conv_{i}")(x)
            x = nn.elu(x.reshape(len(x), length // 2, 2, x.shape[-1]).max(2))
        return masked_mean(x, mask, 1)


class Conv1D(nn.Module):
    """Maps windows `[n, time, channels]` to `[n, outputs]`. No weight depends on their length."""

    outputs: Count
    filters: Count = 32
    hidden: Count = 256

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        if x.ndim != 3 or x.shape[1] < 8:
            raise InputError(
                f"Conv1D takes windows [time, channels] of 8 samples or more, not {x.shape[1:]}."
            )
        x = Adaptor(self.filters, name="adaptor")(x, mask)
        x = nn.elu(nn.Dense(self.hidden, name="classifier")(x))
        return nn.Dense(self.outputs, name="head")(x)
