"""2x2 max-pooling whose derivatives are plain selections, with no scatter."""

import jax
import jax.numpy as jnp

from distmeta.core import target
from distmeta.kernels.linear_maps import linear_map, unfused


def max_pool(x: jax.Array) -> jax.Array:
    """Halves the height and width of `[n, h, w, c]`, dropping an odd last row or column."""
    if target.current().forms.pooling == "native":
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return _select(x, unfused(_winner, jax.lax.stop_gradient(x)), size=x.shape[1:3], back=False)


def _corners(x: jax.Array) -> list[jax.Array]:
    n, height, width, channels = x.shape
    windows = x[:, : height // 2 * 2, : width // 2 * 2]
    windows = windows.reshape(n, height // 2, 2, width // 2, 2, channels)
    return [windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1)]


@jax.jit
def _winner(x: jax.Array) -> jax.Array:
    a, b, c, d = _corners(x)
    right_above, right_below = _beats(b, a), _beats(d, c)
    below = _beats(jnp.where(right_below, d, c), jnp.where(right_above, b, a))
    return jnp.where(below, 2 + right_below.astype(x.dtype), right_above.astype(x.dtype))


def _beats(later: jax.Array, earlier: jax.Array) -> jax.Array:
    """A tie goes to the earlier, and NaN is not hidden."""
    return (later > earlier) | jnp.isnan(later)


@jax.jit
def _pick(x: jax.Array, winner: jax.Array) -> jax.Array:
    a, b, c, d = _corners(x)
    return jnp.where(winner < 2, jnp.where(winner == 0, a, b), jnp.where(winner == 2, c, d))


def _spread(dy: jax.Array, winner: jax.Array, height: int, width: int) -> jax.Array:
    corner = jnp.arange(4, dtype=winner.dtype).reshape(2, 1, 2, 1)
    windows = jnp.where(winner[:, :, None, :, None] == corner, dy[:, :, None, :, None], 0)
    dx = windows.reshape(len(dy), height // 2 * 2, width // 2 * 2, dy.shape[3])
    return jnp.pad(dx, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)))


def _compute(x: jax.Array, winner: jax.Array, *, size: tuple[int, int], back: bool) -> jax.Array:
    return _spread(x, winner, *size) if back else unfused(_pick, x, winner)


def _shape(given: tuple[int, ...], *, size: tuple[int, int], back: bool) -> tuple[int, ...]:
    return given[0], *(size if back else (size[0] // 2, size[1] // 2)), given[3]


def _transpose(x: jax.Array, winner: jax.Array, *, size: tuple[int, int], back: bool) -> jax.Array:
    return _select(x, winner, size=size, back=not back)


def _batch(x: jax.Array, winner: jax.Array, **options: object) -> jax.Array:
    y = _select(jax.lax.collapse(x, 0, 2), jax.lax.collapse(winner, 0, 2), **options)
    return y.reshape(*x.shape[:2], *y.shape[1:])


_select = linear_map("select", _compute, _shape, _transpose, _batch)
