"""LiSSA: an inverse covariance times a vector, from samples and with nothing inverted."""

import jax
import jax.numpy as jnp


def lissa(samples: jax.Array, b: jax.Array, kappa: jax.Array) -> jax.Array:
    """Over `[count, d]` samples with the second moment C, its mean is
    `C^-1 (I - (I - kappa C)^(count + 1)) b`."""

    def step(v: jax.Array, sample: jax.Array) -> tuple[jax.Array, None]:
        return v + kappa * (b - sample * jnp.sum(sample * v)), None

    return jax.lax.scan(step, kappa * b, samples)[0]
