"""A 3x3 convolution with a quarter to a half of the multiplications (Lavin and Gray 2016).

A tile's convolution is a product of polynomials, so it is taken at a few points and interpolated.
Autodiff shares each transformed array among all the products that need it, to any order.
"""

import functools
import math

import jax
import numpy as np
from scipy import sparse

from distmeta.kernels.geometry import Padding
from distmeta.kernels.mixing import Mixer

# By the outputs along a tile's side. Infinity is a point too. The choice sets the rounding.
_POINTS = {
    2: (0, 1, -1),
    3: (0, 1, -1, 2),
    4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
    5: (0, 1, -1, 2, -2, 1 / 2),
    6: (0, 1, -1, 2, -2, 1 / 2, -1 / 2),
}


def best_tile(images: int, size: tuple[int, ...], channels: int, filters: int) -> int | None:
    """The side of the tile that is quickest for outputs of this size, if any beats patches."""

    # In multiplications, fitted to timings. Moving a kernel costs as much as so many more tiles.
    weights = channels * filters
    moving = 16 if weights <= 2**15 else 48

    def cost(side: int) -> int:
        tiles = images * math.prod(-(-length // side) for length in size)
        return (side + 2) ** 2 * ((tiles + moving) * weights + 12 * tiles * (channels + filters))

    best = min(_POINTS, key=cost)
    return best if cost(best) < 9 * (images * math.prod(size) + 8) * weights else None


def transformed(kernel: jax.Array, side: int) -> jax.Array:
    """`[3, 3, c, f]` to `[points, c, f]`."""
    along = _evaluation(side, 3)
    both = np.kron(along, along).astype(kernel.dtype)
    return (both @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


def convolve(x: jax.Array, kernel: jax.Array, side: int, padding: Padding) -> jax.Array:
    """Takes `[n, h, w, c]` and a `transformed` kernel."""
    n, height, width, channels = x.shape
    points, _, filters = kernel.shape
    (down, across), (up, back) = _mixers(height, width, side, padding)
    x = across(down(x).reshape(n, -1, channels), target=0)
    y = (x.reshape(points, -1, channels) @ kernel).reshape(-1, n, filters)
    return up.T(back.T(y, source=0).reshape(n, up.matrix.shape[0], -1, filters))


def _evaluation(side: int, terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])


def _along(length: int, side: int, padding: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """From one axis of the input, and of the output, to `[points, tiles]`."""
    outputs, points = length + sum(padding) - 2, side + 2
    tiles = -(-outputs // side)
    reads, writes = np.zeros((2, points, tiles, tiles * side + 2))
    for tile, start in enumerate(range(0, outputs, side)):
        reads[:, tile, start : start + points] = np.linalg.inv(_evaluation(side, points)).T
        writes[:, tile, start : start + side] = _evaluation(side, side)
    reads[abs(reads) < 1e-9] = 0
    return reads[..., padding[0] : padding[0] + length], writes[..., :outputs]


@functools.cache
def _mixers(height: int, width: int, side: int, padding: Padding) -> list[tuple[Mixer, Mixer]]:
    """The input's and the output's transforms, each that of the rows and then of the columns."""

    def pair(rows: np.ndarray, columns: np.ndarray) -> tuple[Mixer, Mixer]:
        first, second = (sparse.csr_array(x.reshape(-1, x.shape[2])) for x in (rows, columns))
        second = sparse.kron(sparse.eye_array(first.shape[0]), second, "csr")
        order = np.arange(second.shape[0]).reshape(*rows.shape[:2], *columns.shape[:2])
        return Mixer(first), Mixer(second[order.swapaxes(1, 2).ravel()])

    return list(map(pair, _along(height, side, padding[0]), _along(width, side, padding[1])))
