"""Ridge regression in closed form, which can be differentiated like any other layer."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike


def ridge(x: jax.Array, y: jax.Array, penalty: ArrayLike) -> jax.Array:
    """The `[d, k]` weights that minimise `|x w - y|^2 + penalty |w|^2`, for `[n, d]` and `[n, k]`.

    It solves the smaller of the two equivalent systems, by Cholesky factorisation.
    """
    rows, features = x.shape
    if rows <= features:
        return x.T @ solve(x @ x.T + penalty * jnp.eye(rows), y)
    return solve(x.T @ x + penalty * jnp.eye(features), x.T @ y)


def solve(matrix: jax.Array, y: jax.Array) -> jax.Array:
    """`matrix^-1 y`, for a positive definite matrix."""
    factor = unbatched(jnp.linalg.cholesky)(jax.lax.stop_gradient(matrix))
    substitute = unbatched(lambda factor, y: cho_solve((factor, True), y))
    return jax.lax.custom_linear_solve(
        lambda x: matrix @ x, y, lambda _, y: substitute(factor, y), symmetric=True
    )


def unbatched(function: Callable) -> Callable:
    """On a CPU, `vmap` will loop over this function, which must not be differentiated.

    A batched LAPACK call waits for other threads of XLA's pool. When every core is a device and
    all make such a call at once, no thread is left, and the run hangs.
    """
    # By the real device and not the target, as any target's path may run on a CPU.
    return functools.partial(
        jax.lax.platform_dependent, cpu=sequential_vmap(function), default=function
    )
