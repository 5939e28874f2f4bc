"""A random intercept: each task of a regression has a level that no input explains.

A prediction is `f(x) + share * mean(support_y - f(support_x))`. With K support rows, the best
share is `K / (K + ratio)`, where the ratio is of the noise's variance to the levels'.
"""

import jax
import jax.numpy as jnp

from distmeta.core.episode import masked_mean
from distmeta.core.trees import PyTree

_FIRST_RATIO = 0.01
_PACE = 10  # The ratio may have to move by orders of magnitude in a short run.


def first_params() -> dict[str, jax.Array]:
    return {"offset_ratio": jnp.zeros(1)}


def share(params: PyTree, rows: jax.Array | int) -> jax.Array:
    log_factor = params["offset_ratio"][0] if "offset_ratio" in params else 0.0
    return rows / (rows + _FIRST_RATIO * jnp.exp(_PACE * log_factor))


def offset(share: jax.Array, outputs: jax.Array, y: jax.Array, real: jax.Array | None) -> jax.Array:
    return share * masked_mean(y.reshape(outputs.shape) - outputs, real, 0)
