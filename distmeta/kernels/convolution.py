"""A convolution, in the form that the target asks for."""

from collections.abc import Callable
from typing import Any

import jax

from distmeta.core import target
from distmeta.kernels import gathers, long_windows, slices
from distmeta.kernels.geometry import Geometry


def centred(size: int, stride: int = 1) -> Geometry:
    """The geometry of an odd, square kernel on images that are padded by `size // 2` all round."""
    return Geometry((stride,) * 2, ((size // 2,) * 2,) * 2, (1, 1))


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    geometry: Geometry,
    then: Callable = lambda y: y,
    precision: Any = None,
) -> Any:
    """Convolves `[n, ..., c]` with `[..., c, f]`.

    `then` gets the result while it is in cache, perhaps a few images at a time, and returns arrays
    with a row for each image.
    """
    form = target.current().forms.convolution
    if form == "native":
        return then(geometry.native(x, kernel, precision))
    if form == "products" and target.is_cpu():
        if long_windows.suits(kernel, geometry):
            return then(long_windows.convolve(x, kernel, geometry))
        return gathers.convolve(x, kernel, geometry, then)
    return then(slices.convolve(x, kernel, geometry, precision, form == "per_task"))
