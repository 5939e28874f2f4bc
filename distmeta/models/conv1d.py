"""A convolutional network for signals."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.checks import Count
from distmeta.errors import InputError


class Adaptor(nn.Module):
    """Three convolutions, each of which halves the length, then the mean over time."""

    filters: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i, size in enumerate((7, 5, 3)):
            x = nn.Conv(self.filters << i, (size,), name=f"conv_{i}")(x)
            end = x.shape[1] // 2 * 2
            x = nn.elu(jnp.maximum(x[:, 0:end:2], x[:, 1:end:2]))
        return x.mean(1)


class Conv1D(nn.Module):
    """Maps windows `[n, time, channels]` to `[n, outputs]`. No weight depends on their length."""

    outputs: Count
    filters: Count = 32
    hidden: Count = 256

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim != 3 or x.shape[1] < 8:
            raise InputError(
                f"Conv1D takes windows [time, channels] of 8 samples or more, not {x.shape[1:]}."
            )
        x = Adaptor(self.filters, name="adaptor")(x)
        x = nn.elu(nn.Dense(self.hidden, name="classifier")(x))
        return nn.Dense(self.outputs, name="head")(x)
