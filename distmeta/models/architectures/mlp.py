"""A multilayer perceptron."""

from collections.abc import Sequence

import jax
from flax import linen as nn

from distmeta.core.checks import Count


class MLP(nn.Module):
    """ReLU layers of the `hidden` widths on the flattened input, then a linear head."""

    outputs: Count
    hidden: Sequence[Count] = (40, 40)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for i, width in enumerate(self.hidden):
            x = nn.relu(nn.Dense(width, name=f"dense_{i}")(x))
        return nn.Dense(self.outputs, name="head")(x)
