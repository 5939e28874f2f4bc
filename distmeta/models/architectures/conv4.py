"""The four-block convolutional network of Vinyals et al. (2016)."""

import jax
from flax import linen as nn

from distmeta.core.checks import Count, check
from distmeta.models.architectures.conv_block import ConvBlock, Pool, check_images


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
        check_images(self, x, self.pool)
        for i in range(4):
            x = nn.relu(ConvBlock(self.filters, self.pool, name=f"block_{i}")(x))
        x = x.reshape(len(x), -1) if self.pool == "max" else x.mean((1, 2))
        return nn.Dense(self.outputs, name="head")(x)
