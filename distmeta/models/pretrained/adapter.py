"""A pretrained backbone under a small adapter and a head."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.core.checks import Count


class Adapter(nn.Module):
    """Shifts and mixes the features, and gives them one length. At first it only does the last."""

    rank: int = 32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def unit(x: jax.Array) -> jax.Array:
            return x * jax.lax.rsqrt(jnp.square(x).sum(1, keepdims=True) + 1e-12)

        x, width = unit(x), x.shape[1]
        x *= 1 + self.param("gain", nn.initializers.zeros, (width,))
        mixed = nn.Dense(self.rank, use_bias=False, name="down")(x)
        x += nn.Dense(width, kernel_init=nn.initializers.zeros, name="up")(mixed)
        return unit(x) * 4 * jnp.exp(self.param("log_length", nn.initializers.zeros, (1,)))


class Pretrained(nn.Module):
    """Takes images, or the features of a wholly frozen `distmeta.Backbone`."""

    outputs: Count
    backbone: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim == 4:
            module, params = self.backbone.network
            if self.is_initializing():
                self.put_variable("params", "backbone", jax.tree.map(jnp.asarray, params))
            x = module.copy(name="backbone")(self.backbone.normalised(x))
        return nn.Dense(self.outputs, name="head")(Adapter(name="adapter")(x))
