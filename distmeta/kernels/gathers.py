"""Convolutions whose derivatives of every order are fast on a CPU.

XLA's own are fast only in one layout, and autodiff writes their gradients in others, which take up
to 100 times as long. Here a convolution is gathers around a matrix product, as its derivatives are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from scipy import sparse

from distmeta.kernels import winograd
from distmeta.kernels.geometry import Geometry, Padding, reach
from distmeta.kernels.mixing import Mixer

# Images go in groups whose largest arrays have about this many values in all, to stay in cache.
_GROUP_VALUES = 2**20
_KEPT = "convolved"


def convolve(x: jax.Array, kernel: jax.Array, geometry: Geometry, then: Callable) -> Any:
    strides, padding, dilation = geometry
    window, (channels, filters) = kernel.shape[:-2], kernel.shape[-2:]
    patches, size = _patches(x.shape[1:-1], window, strides, padding, dilation)
    taps = math.prod(window)
    is_pointwise = {taps, *strides} == {1} and not np.any(padding)

    # Winograd's rounding is too coarse for 16 bits.
    if window == (3, 3) and {*strides, *dilation} == {1} and x.dtype.itemsize >= 4:
        group = _group_size(len(x), 2 * math.prod(size) * (channels + filters))
        if side := winograd.best_tile(group, size, channels, filters):
            transformed = winograd.transformed(kernel, side)

            def by_tiles(x: jax.Array) -> Any:
                return then(
                    checkpoint_name(winograd.convolve(x, transformed, side, padding), _KEPT)
                )

            return _in_groups(by_tiles, x, group)

    def by_patches(x: jax.Array) -> Any:
        rows = x if is_pointwise else patches(x.reshape(len(x), -1, channels))
        y = (rows.reshape(-1, taps * channels) @ kernel.reshape(-1, filters)).reshape(
            len(x), *size, filters
        )
        # A first layer's large output is quicker to compute again than to fetch.
        return then(checkpoint_name(y, _KEPT) if taps * channels > filters else y)

    return _in_groups(
        by_patches, x, _group_size(len(x), math.prod(size) * (taps * channels + filters))
    )


@functools.cache
def _patches(
    size: tuple[int, ...],
    window: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Padding,
    dilation: tuple[int, ...],
) -> tuple[Mixer, tuple[int, ...]]:
    """From an image's pixels to `[outputs, taps]`, and the size of the output."""
    pixels = np.pad(np.arange(math.prod(size)).reshape(size), padding, constant_values=-1)
    read = np.lib.stride_tricks.sliding_window_view(pixels, reach(window, dilation))
    read = read[tuple(slice(None, None, step) for step in strides + dilation)]
    inside = np.flatnonzero(read >= 0)
    entries = np.ones(len(inside)), (inside, read.ravel()[inside])
    return Mixer(sparse.csr_array(entries, (read.size, math.prod(size)))), read.shape[: len(size)]


def _group_size(images: int, values_each: int) -> int:
    """The largest that divides the images and is not tiny, or else the one that wastes least."""
    if images * values_each <= 2 * _GROUP_VALUES:  # A loop has its own costs.
        return images
    most = max(1, _GROUP_VALUES // values_each)
    exact = [size for size in range(most, most // 4, -1) if images % size == 0]
    return exact[0] if exact else min(range(most, most // 2, -1), key=lambda size: -images % size)


def _in_groups(function: Callable, x: jax.Array, size: int) -> Any:
    if size >= len(x):
        return function(x)
    groups = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
    # The backward pass gathers again, which is quicker than fetching what was gathered.
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
    function = jax.checkpoint(function, prevent_cse=False, policy=policy)
    results = jax.lax.map(function, groups.reshape(-1, size, *x.shape[1:]))
    return jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2)[: len(x)], results)
