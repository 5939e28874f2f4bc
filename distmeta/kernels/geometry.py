"""Where a convolution's taps fall, over any number of axes between the first and the channels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

Padding = tuple[tuple[int, int], ...]


class Geometry(NamedTuple):
    strides: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]

    def output_size(self, size: Sequence[int], window: Sequence[int]) -> tuple[int, ...]:
        axes = zip(size, self.padding, reach(window, self.dilation), self.strides, strict=True)
        return tuple((length + sum(pad) - span) // stride + 1 for length, pad, span, stride in axes)

    def native(self, x: jax.Array, kernel: jax.Array, precision: Any = None) -> jax.Array:
        """XLA's own convolution of `[n, ..., c]` with `[..., c, f]`."""
        axes = "XYZUVW"[: len(self.strides)]
        return jax.lax.conv_general_dilated(
            x,
            kernel,
            self.strides,
            self.padding,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            precision=precision,
        )


def reach(window: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(taps - 1) * step + 1 for taps, step in zip(window, dilation, strict=True)]
