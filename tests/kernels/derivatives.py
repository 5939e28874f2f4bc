"""What the tests of the fast forms compare."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from distmeta.core import target


def stock_convolve(x, kernel, stride=1):
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layout)


def stock_pool(x):
    return nn.max_pool(x, (2, 2), (2, 2))


def derivatives(layer, *arrays):
    """The output, a gradient, and its derivative by forward mode and by reverse mode."""
    gradient = jax.grad(lambda arrays: jnp.sin(layer(*arrays)).sum())

    def everything(arrays):
        forward = jax.jvp(gradient, (arrays,), (arrays,))
        return layer(*arrays), forward, jax.vjp(gradient, arrays)[1](arrays)

    return jax.device_get(jax.jit(everything)(arrays))


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def path(platform, **forms):
    """Within this, layers take that kind of device's path."""
    return target.using(
        target.Target(platform, target.usual(platform).forms | target.Forms(**forms))
    )
