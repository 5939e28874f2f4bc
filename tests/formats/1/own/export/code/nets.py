import gin
from flax import linen as nn


@gin.configurable
class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="head")(nn.relu(nn.Dense(4)(x)))
