"""The fast forms, as stand-ins for what flax's convolution, dense layer and max-pool call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from distmeta.core import target
from distmeta.kernels import dense
from distmeta.kernels.convolution import convolve
from distmeta.kernels.geometry import Geometry, reach
from distmeta.kernels.pooling import max_pool


def convolve_like_lax(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any
) -> jax.Array:
    """`lax.conv_general_dilated` as `nn.Conv` calls it, with the channels last."""

    def stock(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

    dilation, pads = tuple(options["rhs_dilation"]), padding
    is_empty = 0 in (*x.shape, *jax.eval_shape(stock, x, kernel).shape)
    if isinstance(padding, str):
        window = reach(kernel.shape[:-2], dilation)
        pads = jax.lax.padtype_to_pads(x.shape[1:-1], window, strides, padding)
    is_plain = {options["feature_group_count"], *options["lhs_dilation"]} == {1}
    is_plain &= "preferred_element_type" not in options
    if is_empty or not is_plain or np.min(pads) < 0:
        return stock(x, kernel)
    geometry = Geometry(tuple(strides), tuple(map(tuple, pads)), dilation)
    return convolve(x, kernel, geometry, precision=options["precision"])


def multiply_like_lax(x: jax.Array, kernel: jax.Array, axes: Any, **options: Any) -> jax.Array:
    """`lax.dot_general` as `nn.Dense` calls it."""
    is_wide = x.dtype.itemsize >= 4  # The library adds 16-bit products in 32 bits.
    is_small = x.ndim == 2 and len(x) > 0 and min(kernel.shape) > 1
    if target.is_cpu() and is_small and is_wide:
        return dense.product(x, kernel)
    return jax.lax.dot_general(x, kernel, axes, **options)


def pool_like_flax(
    stock: Callable,
    x: jax.Array,
    first: Any,
    reduce: Callable,
    window: Any,
    strides: Any,
    padding: Any,
) -> jax.Array:
    """Flax's `pool`, which is `stock`, as `nn.max_pool` calls it."""
    halves = reduce is jax.lax.max and tuple(window) == tuple(strides or ()) == (2, 2)
    if halves and x.ndim == 4 and x.size:
        is_even = x.shape[1] % 2 == x.shape[2] % 2 == 0
        if min(x.shape[1:3]) > 1 and (padding == "VALID" or (padding == "SAME" and is_even)):
            return max_pool(x)
    return stock(x, first, reduce, window, strides, padding)
