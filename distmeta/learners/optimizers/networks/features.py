"""Running averages of a gradient, and a layer on the features that are made of them."""

import jax
import jax.numpy as jnp
import numpy as np

# Each is `[n, *shape]`, for n features. It may have size 1 on the axes that it is constant along.
Features = list[jax.Array]


def averaged(old: jax.Array, new: jax.Array, rates: jax.Array | np.ndarray) -> jax.Array:
    return old + rates.reshape(-1, *[1] * (old.ndim - 1)) * (new - old)


def factored_inverse(rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Adafactor's stand-in for Adam's divisor, from the mean squares of rows and of columns."""
    shares = rows / (rows.mean(-2, keepdims=True) + 1e-9)
    return jax.lax.rsqrt(jnp.maximum(shares, 1e-9)) * jax.lax.rsqrt(jnp.maximum(columns, 1e-9))


def first_layer(kernel: jax.Array, bias: jax.Array, features: Features, floor: float) -> jax.Array:
    """A layer on the features, each divided by the root of `floor` + its mean square.

    The divisors go into the kernel, and a feature of rows or columns is never spread out.
    """
    starts = np.cumsum([0, *map(len, features)])
    total = bias.reshape(-1, *[1] * (features[0].ndim - 1))
    for shape in sorted({feature.shape[1:] for feature in features}, key=np.prod):
        alike = [i for i, feature in enumerate(features) if feature.shape[1:] == shape]
        x = jnp.concatenate([features[i] for i in alike])
        rows = jnp.concatenate([kernel[starts[i] : starts[i + 1]] for i in alike])
        scaled = rows.T * jax.lax.rsqrt(floor + jnp.mean(x**2, range(1, x.ndim)))
        total = total + jnp.tensordot(scaled, x, 1)
    return total
