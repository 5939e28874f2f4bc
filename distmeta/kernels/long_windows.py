"""A CPU's convolution for windows so long that their patches are dearer than XLA's own loop.

That loop is quick for the output and for the kernel's gradient, of one task at a time.
"""

import functools
import math
from typing import NamedTuple

import jax

from distmeta.kernels import bilinear, gathers
from distmeta.kernels.bilinear import INPUT, Shape
from distmeta.kernels.geometry import Geometry


def suits(kernel: jax.Array, geometry: Geometry) -> bool:
    """Fitted to timings. Outside these bounds XLA's loop is up to 16 times slower than patches."""
    *window, channels, filters = kernel.shape
    taps = math.prod(window)
    return (
        len(window) <= 2
        and kernel.dtype.itemsize >= 4
        and taps >= max(16, 4 * math.prod(geometry.strides))
        and 32 <= filters <= 2 * taps * channels
        and gathers.run_length(kernel, geometry) < 4
    )


def convolve(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    output = *geometry.output_size(x.shape[1:-1], kernel.shape[:-2]), kernel.shape[-1]
    return bilinear.apply(_Layer((x.shape[1:], kernel.shape, output), geometry), x, kernel)


class _Layer(NamedTuple):
    shapes: tuple[Shape, Shape, Shape]
    geometry: Geometry

    def compute(self, wanted: int, a: jax.Array, b: jax.Array) -> jax.Array:
        if wanted != INPUT and len(a) == 1:
            return bilinear.by_transposing(self.geometry.native, self, wanted, a, b)
        gathered = functools.partial(gathers.convolve, geometry=self.geometry)
        return bilinear.by_transposing(gathered, self, wanted, a, b)
