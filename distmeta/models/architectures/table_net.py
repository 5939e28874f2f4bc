"""A network for the rows of a table."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.core.checks import Count

# The gains must be able to move by orders of magnitude before the other weights overfit.
_PACE = 10


class TableNet(nn.Module):
    """A linear head on the inputs and on a perceptron's features of them.

    Each input has a learned relevance, so that a few tasks can teach it which columns matter.
    """

    outputs: Count
    hidden: Count = 64

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        width = x.shape[1]

        def gain(name: str, size: int) -> jax.Array:
            return jnp.exp(_PACE * self.param(name, nn.initializers.zeros, (size,)))

        y = x * gain("relevance", width)
        for i in range(2):
            y = nn.gelu(nn.Dense(self.hidden, name=f"dense_{i}")(y))
        x = x * gain("linear", width) / width**0.5
        y = y * gain("nonlinear", 1) / self.hidden**0.5
        head = nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="head")
        return head(jnp.concatenate([x, y], axis=1))
