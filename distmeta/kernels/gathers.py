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

from distmeta.kernels import dense, winograd
from distmeta.kernels.geometry import Geometry, reach
from distmeta.kernels.mixing import Mixer

# Images go in groups whose largest arrays have about this many values in all, to stay in cache.
_GROUP_VALUES = 2**20
# Outputs that share a patch add a sixth to its length at most, and stop at a product this wide.
_TAPS_A_SHIFT, _MAX_COLUMNS = 6, 256
_KEPT = "convolved"


def convolve(
    x: jax.Array, kernel: jax.Array, geometry: Geometry, then: Callable | None = None
) -> Any:
    """Without `then` this is linear, and can be transposed."""

    def finished(y: jax.Array, is_dear: bool = True) -> Any:
        return then(checkpoint_name(y, _KEPT) if is_dear else y) if then else y

    strides, padding, dilation = geometry
    window, (channels, filters) = kernel.shape[:-2], kernel.shape[-2:]
    if (run := run_length(kernel, geometry)) > 1:
        return finished(_in_runs(x, kernel, geometry, run), is_dear=False)
    size, taps = geometry.output_size(x.shape[1:-1], window), math.prod(window)

    # Winograd's rounding is too coarse for 16 bits.
    if window == (3, 3) and {*strides, *dilation} == {1} and x.dtype.itemsize >= 4:
        group = _group_size(len(x), 2 * math.prod(size) * (channels + filters))
        if side := winograd.best_tile(group, size, channels, filters):
            transformed = winograd.transformed(kernel, side)

            def by_tiles(x: jax.Array) -> Any:
                return finished(winograd.convolve(x, transformed, side, padding))

            return _in_groups(by_tiles, x, group)

    def by_patches(x: jax.Array) -> Any:
        rows = _patches(x, window, geometry)
        y = dense.product(rows.reshape(-1, taps * channels), kernel.reshape(-1, filters))
        y = y.reshape(len(x), *size, filters)
        # A first layer's large output is quicker to compute again than to fetch.
        return finished(y, is_dear=taps * channels > filters)

    group = _group_size(len(x), math.prod(size) * (taps * channels + filters))
    return _in_groups(by_patches, x, group)


def run_length(kernel: jax.Array, geometry: Geometry) -> int:
    """How many neighbouring outputs should share a patch."""
    *_, taps, _, filters = kernel.shape
    most = min(taps // (_TAPS_A_SHIFT * geometry.strides[-1]), _MAX_COLUMNS // filters)
    return most if geometry.dilation[-1] == 1 else 1


def _in_runs(x: jax.Array, kernel: jax.Array, geometry: Geometry, run: int) -> jax.Array:
    """Neighbouring outputs of a wide kernel read nearly the same patch, so a run of them share one.

    That is a convolution with a longer stride, whose filters are shifted copies of the kernel.
    """
    (*strides, stride), (*padding, (before, after)) = geometry.strides, geometry.padding
    *size, length = geometry.output_size(x.shape[1:-1], kernel.shape[:-2])
    others = [(0, 0)] * len(size)
    shifts = [(i * stride, (run - 1 - i) * stride) for i in range(run)]
    copies = jnp.concatenate([jnp.pad(kernel, [*others, s, (0, 0), (0, 0)]) for s in shifts], -1)
    longer = geometry._replace(
        strides=(*strides, run * stride),
        padding=(*padding, (before, after + -length % run * stride)),
    )
    return convolve(x, copies, longer).reshape(len(x), *size, -1, kernel.shape[-1])[..., :length, :]


def _patches(x: jax.Array, window: tuple[int, ...], geometry: Geometry) -> jax.Array:
    """`[n, ..., c]` to `[n, ..., taps * c]`."""
    if {*window, *geometry.strides} == {1} and not np.any(geometry.padding):
        return x
    rows = _mixer(x.shape[1:-1], window, geometry)(x.reshape(len(x), -1, x.shape[-1]))
    return rows.reshape(len(x), *geometry.output_size(x.shape[1:-1], window), -1)


@functools.cache
def _mixer(size: tuple[int, ...], window: tuple[int, ...], geometry: Geometry) -> Mixer:
    """From an image's pixels to `[outputs, taps]`."""
    strides, padding, dilation = geometry
    pixels = np.pad(np.arange(math.prod(size)).reshape(size), padding, constant_values=-1)
    read = np.lib.stride_tricks.sliding_window_view(pixels, reach(window, dilation))
    read = read[tuple(slice(None, None, step) for step in strides + dilation)]
    inside = np.flatnonzero(read >= 0)
    entries = np.ones(len(inside)), (inside, read.ravel()[inside])
    return Mixer(sparse.csr_array(entries, (read.size, math.prod(size))))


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
