"""2x2 max-pooling whose derivatives are plain selections, with no scatter."""

import jax
import jax.numpy as jnp

from distmeta.models.trilinear import Shape, trilinear


def max_pool(x: jax.Array) -> jax.Array:
    """Halves the height and width of `[n, h, w, c]`, dropping an odd last row or column."""
    a, b, c, d = _corners(jax.lax.stop_gradient(x))
    top, bottom = jnp.where(a >= b, 0, 1), jnp.where(c >= d, 2, 3)
    winner = jnp.where(jnp.maximum(a, b) >= jnp.maximum(c, d), top, bottom).astype(x.dtype)
    if jax.default_backend() != "cpu":
        return _pick(x, winner, winner.shape)
    return _selection.bind(x, winner, result=2, shapes=(x.shape, winner.shape, winner.shape))


def _corners(x: jax.Array) -> list[jax.Array]:
    n, height, width, channels = x.shape
    windows = x[:, : height // 2 * 2, : width // 2 * 2]
    windows = windows.reshape(n, height // 2, 2, width // 2, 2, channels)
    return [windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1)]


def _pick(x: jax.Array, winner: jax.Array, shape: Shape) -> jax.Array:
    a, b, c, d = _corners(x)
    return jnp.where(winner < 2, jnp.where(winner == 0, a, b), jnp.where(winner == 2, c, d))


def _spread(winner: jax.Array, dy: jax.Array, shape: Shape) -> jax.Array:
    n, height, width, channels = shape
    corner = jnp.arange(4, dtype=winner.dtype).reshape(2, 1, 2, 1)
    windows = jnp.where(winner[:, :, None, :, None] == corner, dy[:, :, None, :, None], 0)
    dx = windows.reshape(n, height // 2 * 2, width // 2 * 2, channels)
    return jnp.pad(dx, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)))


_selection = trilinear("selection", (_spread, None, _pick))
