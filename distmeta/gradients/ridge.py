"""Ridge regression in closed form, which can be differentiated like any other layer."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve
from jax.typing import ArrayLike


def ridge(x: jax.Array, y: jax.Array, penalty: ArrayLike) -> jax.Array:
    """The `[d, k]` weights that minimise `|x w - y|^2 + penalty |w|^2`, for `[n, d]` and `[n, k]`.

    It solves the smaller of the two equivalent systems, by Cholesky factorisation.
    """
    rows, features = x.shape
    if rows <= features:
        return x.T @ solve(x @ x.T + penalty * jnp.eye(rows), y, assume_a="pos")
    return solve(x.T @ x + penalty * jnp.eye(features), x.T @ y, assume_a="pos")
