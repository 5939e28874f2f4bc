"""A convolution with its batch norm, as one layer so that the two can be reordered for speed."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.core.episode import masked_mean
from distmeta.core.errors import InputError
from distmeta.kernels.convolution import centred, convolve
from distmeta.kernels.geometry import Geometry
from distmeta.kernels.linear_maps import computed_once
from distmeta.kernels.pooling import max_pool
from distmeta.models.model import Running, Statistics

Pool = Literal["max", "stride"]

_MOMENTUM = 0.95
_NARROW = 3  # A patch with this many times fewer values than there are filters is cheap to sum.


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
        geometry = centred(self.size, 2 if self.pool == "stride" else 1)
        pooled = max_pool if self.pool == "max" else lambda y: y

        real = None if statistics.real is None else statistics.real[: statistics.rows]
        if _NARROW * kernel[..., 0].size <= self.filters:
            # As in a first layer. The norm folds into the kernel, and never reads the outputs.
            moments = _from_patches(x[: statistics.rows], kernel, geometry, real)
            scale, bias = self._affine(scale, bias, *moments, statistics.running)
            y = convolve(x, (kernel * scale).astype(x.dtype), geometry, then=pooled)
            return (y + bias).astype(y.dtype)

        # Pooling first leaves a quarter of the values to normalise. That is exact if the scale is
        # not negative, so its sign moves into the kernel.
        sign = jnp.where(scale < 0, -1, 1).astype(scale.dtype) if self.pool == "max" else 1
        y, sums = convolve(x, kernel * sign, geometry, then=lambda y: (pooled(y), _sums(y)))
        mean, squares = masked_mean(sums[: statistics.rows], real, 0)
        variance = squares - jnp.square(mean)
        scale, bias = self._affine(scale, bias, sign * mean, variance, statistics.running)
        return (y * (sign * scale) + bias).astype(y.dtype)

    def _affine(
        self,
        scale: jax.Array,
        bias: jax.Array,
        mean: jax.Array,
        variance: jax.Array,
        running: Running,
    ) -> tuple[jax.Array, jax.Array]:
        """What the norm multiplies by, and then adds."""
        variance = jnp.maximum(variance, 0)
        if running != "ignore":
            kept_mean = self.variable("batch_stats", "mean", jnp.zeros_like, mean)
            kept_variance = self.variable("batch_stats", "var", jnp.ones_like, variance)
            if running == "read":
                mean, variance = kept_mean.value, kept_variance.value
            else:
                for kept, new in ((kept_mean, mean), (kept_variance, variance)):
                    kept.value = _MOMENTUM * kept.value + (1 - _MOMENTUM) * new
        scale *= jax.lax.rsqrt(variance + 1e-5)
        return computed_once(scale), computed_once(bias - mean * scale)


def _sums(y: jax.Array) -> jax.Array:
    """Each image's means of `y` and of its square, as `[n, 2, filters]`."""
    values = _widened(y).reshape(len(y), -1, y.shape[-1])
    return computed_once(jnp.stack([values.sum(1), jnp.square(values).sum(1)], 1)) / values.shape[1]


def _from_patches(
    x: jax.Array, kernel: jax.Array, geometry: Geometry, real: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of a convolution, from the covariance of what it reads."""
    weights = _widened(kernel).reshape(-1, kernel.shape[-1])
    copying = jnp.eye(len(weights), dtype=weights.dtype).reshape(*kernel.shape[:-1], -1)
    with jax.default_matmul_precision("highest"):
        patches = convolve(_widened(x), copying, geometry).reshape(-1, len(weights))
        real = None if real is None else real.repeat(len(patches) // len(x))
        patches -= (mean := masked_mean(patches, real, 0))
        patches = patches if real is None else jnp.where(real[:, None], patches, 0)
        covariance = patches.T @ patches / (len(patches) if real is None else real.sum().clip(1))
    # As sums, these fuse with what reads them.
    pairs = covariance[..., None] * weights * weights[:, None]
    return (mean[:, None] * weights).sum(0), pairs.sum((0, 1))


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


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
