"""Conv4 as a user would write it, in flax's own layers."""

import gin
from flax import linen as nn


@gin.configurable
class StockConv4(nn.Module):
    outputs: int
    filters: int

    @nn.compact
    def __call__(self, x):
        for i in range(4):
            conv, norm = (
                nn.Conv(self.filters, (3, 3), use_bias=False, name=f"block_{i}"),
                nn.BatchNorm(),
            )
            nn.share_scope(
                norm, conv
            )  # So that the weights have the names that the peers give them.
            x = nn.max_pool(nn.relu(norm(conv(x))), (2, 2), (2, 2))
        return nn.Dense(self.outputs, name="head")(x.reshape(len(x), -1))
