"""A convolution with its batch norm, as one layer so that the two can be reordered for speed."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.errors import InputError
from distmeta.kernels.convolution import centred, convolve
from distmeta.kernels.linear_maps import settled
from distmeta.kernels.pooling import max_pool

Pool = Literal["max", "stride"]
Running = Literal["ignore", "update", "read"]

_MOMENTUM = 0.95


class Statistics(NamedTuple):
    """Where batch norm finds its mean and variance."""

    rows: int | None = None  # In the first so many examples; by default, in all.
    running: Running = "ignore"  # Or in their running averages, if this is "read".


_OF_THE_BATCH = Statistics()


class ConvBlock(nn.Module):
    """Convolution and batch norm, halving the image if `pool` says how."""

    filters: int
    pool: Pool | None = None
    size: int = 3

    @nn.compact
    def __call__(self, x: jax.Array, statistics: Statistics = _OF_THE_BATCH) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.filters)
        kernel = self.param("kernel", nn.initializers.glorot_uniform(), shape)
        scale = self.param("scale", nn.initializers.ones, (self.filters,))
        bias = self.param("bias", nn.initializers.zeros, (self.filters,))
        x, kernel = nn.dtypes.promote_dtype(x, kernel)
        sign = jnp.ones_like(scale)
        if self.pool == "max":
            # Pooling first leaves a quarter of the values to normalise. That is exact if the scale
            # is not negative, so its sign moves into the kernel.
            sign = jnp.where(scale < 0, -sign, sign)
            kernel, scale = kernel * sign, scale * sign

        def summarised(y: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = y.reshape(len(y), -1, self.filters)
            values = values.astype(jnp.promote_types(y.dtype, jnp.float32))
            sums = settled(jnp.stack([values.sum(1), jnp.square(values).sum(1)], 1))
            return max_pool(y) if self.pool == "max" else y, sums / values.shape[1]

        geometry = centred(self.size, 2 if self.pool == "stride" else 1)
        y, moments = convolve(x, kernel, geometry, then=summarised)
        mean, variance = self._moments(moments, sign, statistics)
        scale *= jax.lax.rsqrt(variance + 1e-5)
        return (y * settled(scale) + settled(bias - mean * scale)).astype(y.dtype)

    def _moments(
        self, moments: jax.Array, sign: jax.Array, statistics: Statistics
    ) -> tuple[jax.Array, jax.Array]:
        mean, squares = moments[: statistics.rows].mean(0)
        variance = jnp.maximum(squares - jnp.square(mean), 0)
        if statistics.running == "ignore":
            return mean, variance
        kept_mean = self.variable("batch_stats", "mean", jnp.zeros_like, mean)
        kept_variance = self.variable("batch_stats", "var", jnp.ones_like, variance)
        if statistics.running == "read":
            return sign * kept_mean.value, kept_variance.value
        for kept, new in ((kept_mean, sign * mean), (kept_variance, variance)):
            kept.value = _MOMENTUM * kept.value + (1 - _MOMENTUM) * new
        return mean, variance


def check_images(model: nn.Module, x: jax.Array, pool: Pool) -> None:
    """Refuses inputs that a network of four halving stages cannot take."""
    if x.ndim != 4:
        raise InputError(
            f"{type(model).__name__} takes images of shape [height, width, channels], but got "
            f"{x.shape[1:]}."
        )
    if pool == "max" and min(x.shape[1:3]) < 16:
        raise InputError(
            f"Four max-pools need images of 16x16 or more, but these are {x.shape[1]}x"
            f'{x.shape[2]}. Raise IMAGE_SIZE, or use Conv4 with POOL="stride".'
        )
