"""An accelerator's convolution: shifted slices around one matrix product.

Over vectorised tasks, XLA's own becomes a grouped convolution, which is slow and splits a CUDA
graph. This one becomes a batched product, and so does each of its derivatives.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.kernels import bilinear
from distmeta.kernels.bilinear import KERNEL, Shape
from distmeta.kernels.geometry import Geometry


def convolve(
    x: jax.Array, kernel: jax.Array, geometry: Geometry, precision: Any, native_if_shared: bool
) -> jax.Array:
    output = *geometry.output_size(x.shape[1:-1], kernel.shape[:-2]), kernel.shape[-1]
    precision = precision or jax.config.values["jax_default_matmul_precision"]
    layer = _Layer((x.shape[1:], kernel.shape, output), geometry, precision, native_if_shared)
    return bilinear.apply(layer, x, kernel)


class _Layer(NamedTuple):
    shapes: tuple[Shape, Shape, Shape]
    geometry: Geometry
    precision: Any
    native_if_shared: bool

    def compute(self, wanted: int, a: jax.Array, b: jax.Array) -> jax.Array:
        if self.native_if_shared and len(a) == 1:
            native = functools.partial(self.geometry.native, precision=self.precision)
            return bilinear.by_transposing(native, self, wanted, a, b)
        *size, filters = self.shapes[-1]
        if wanted == KERNEL and math.prod(size) >= 8 * filters:
            # A long sum into a small kernel would occupy few cores, so each image gets its own.
            images = (jax.lax.collapse(x, 0, 2)[:, None] for x in (a, b))
            each = bilinear.by_transposing(self.forward, self, wanted, *images)
            return each.reshape(*a.shape[:2], *each.shape[1:]).sum(1)
        return bilinear.by_transposing(self.forward, self, wanted, a, b)

    def forward(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """The first axis's taps go in `runs`. Each run has its own columns of the product, and
        those are shifted and added afterwards. So a 3x3 kernel needs 3 copies of the image, not 9.
        """
        strides, padding, dilation = self.geometry
        (taps, *window, _, filters), (length, *size, _) = kernel.shape, self.shapes[-1]
        runs = self.runs()
        run = -(-taps // runs)
        spare, shift = runs * run - taps, run * dilation[0]

        kernel = jnp.pad(kernel, [(0, spare)] + [(0, 0)] * (kernel.ndim - 1))
        matrix = kernel.reshape(runs, -1, filters).swapaxes(0, 1).reshape(-1, runs * filters)
        first = padding[0][0], padding[0][1] + spare * dilation[0]
        x = jnp.pad(x, [(0, 0), first, *padding[1:], (0, 0)])
        spans = (np.array([length + (runs - 1) * shift, *size]) - 1) * strides + 1
        starts = np.array(list(itertools.product(*map(range, (run, *window))))) * dilation
        patches = [
            jax.lax.slice(x, (0, *at, 0), (len(x), *(at + spans), x.shape[-1]), (1, *strides, 1))
            for at in starts
        ]
        rows = jnp.concatenate(patches, -1).reshape(-1, len(matrix))
        # XLA would fuse the joins into a Triton product, and then fail to tile it.
        rows, matrix = map(jax.lax.optimization_barrier, (rows, matrix))
        y = jax.lax.optimization_barrier(jnp.matmul(rows, matrix, precision=self.precision))
        y = y.reshape(*patches[0].shape[:-1], -1)
        parts = (
            y[:, i * shift : i * shift + length, ..., i * filters : (i + 1) * filters]
            for i in range(runs)
        )
        return functools.reduce(jnp.add, parts)

    def runs(self) -> int:
        """The count that writes fewest values. With a stride, later runs would read other rows."""
        taps, *rest, filters = self.shapes[KERNEL]
        counts = range(1, taps + 1 if self.geometry.strides[0] == 1 else 2)
        return min(counts, key=lambda runs: -(-taps // runs) * math.prod(rest) + runs * filters)
