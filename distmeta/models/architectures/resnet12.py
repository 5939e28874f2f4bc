"""The twelve-layer residual network of few-shot classification."""

from collections.abc import Sequence

import jax
from flax import linen as nn

from distmeta.core.checks import Count
from distmeta.kernels.pooling import max_pool
from distmeta.models.architectures.conv_block import ConvBlock, check_images


class ResidualBlock(nn.Module):
    """Three 3x3 convolutions beside a 1x1 shortcut, then a max-pool."""

    filters: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shortcut = ConvBlock(self.filters, size=1, name="shortcut")(x)
        for i in range(2):
            x = nn.leaky_relu(ConvBlock(self.filters, name=f"conv_{i}")(x), 0.1)
        x = ConvBlock(self.filters, name="conv_2")(x) + shortcut
        # The two commute, and pooling first leaves a quarter of the values to rectify.
        return nn.leaky_relu(max_pool(x), 0.1)


class ResNet12(nn.Module):
    """Maps images `[n, h, w, c]` to `[n, outputs]`, by a linear head on the last map's mean.

    The four blocks have `filters` times `widths` channels: by default 64, 160, 320 and 640.
    """

    outputs: Count
    filters: Count = 64
    widths: Sequence[float] = (1, 2.5, 5, 10)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        check_images(self, x, "max")
        for i, width in enumerate(self.widths):
            x = ResidualBlock(round(self.filters * width), name=f"block_{i}")(x)
        return nn.Dense(self.outputs, name="head")(x.mean((1, 2)))
