"""The four-block convolutional network of Vinyals et al. (2016)."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.checks import Count, check
from distmeta.errors import InputError
from distmeta.models.convolution import convolve
from distmeta.models.pooling import max_pool

Pool = Literal["max", "stride"]


class ConvBlock(nn.Module):
    """3x3 convolution, batch norm and ReLU, halving the image by a max-pool or a stride."""

    filters: int
    pool: Pool

    @nn.compact
    def __call__(self, x: jax.Array, reference: int | None = None) -> jax.Array:
        """Normalises by the statistics of the first `reference` examples; by default, of all."""
        shape = (3, 3, x.shape[-1], self.filters)
        kernel = self.param("kernel", nn.initializers.glorot_uniform(), shape)
        scale = self.param("scale", nn.initializers.ones, (self.filters,))
        bias = self.param("bias", nn.initializers.zeros, (self.filters,))
        x, kernel = nn.dtypes.promote_dtype(x, kernel)
        if self.pool == "max":
            # Pooling first leaves a quarter of the values to normalise. That is exact if the scale
            # is not negative, so its sign moves into the kernel.
            sign = jnp.where(scale < 0, -1, 1)
            kernel, scale = kernel * sign, scale * sign
        y = convolve(x, kernel, stride=1 if self.pool == "max" else 2)
        values = y[:reference].reshape(-1, self.filters)
        mean = values.mean(0)
        variance = jnp.maximum(jnp.square(values).mean(0) - jnp.square(mean), 0)
        if self.pool == "max":
            y = max_pool(y)
        return nn.relu((y - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + bias)


class Conv4(nn.Module):
    """Maps images `[n, h, w, c]` to `[n, outputs]`.

    The linear head sees the flattened last map with `pool="max"`, and its mean with "stride".
    """

    outputs: Count
    filters: Count = 64
    pool: Pool = "max"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        check("Conv4.pool", self.pool, Pool)
        if x.ndim != 4:
            raise InputError(
                f"Conv4 takes images of shape [height, width, channels], but got {x.shape[1:]}."
            )
        if self.pool == "max" and min(x.shape[1:3]) < 16:
            raise InputError(
                f"Four max-pools need images of 16x16 or more, but these are {x.shape[1]}x"
                f'{x.shape[2]}. Raise IMAGE_SIZE or set POOL="stride".'
            )
        for i in range(4):
            x = ConvBlock(self.filters, self.pool, name=f"block_{i}")(x)
        x = x.reshape(len(x), -1) if self.pool == "max" else x.mean((1, 2))
        return nn.Dense(self.outputs, name="head")(x)
