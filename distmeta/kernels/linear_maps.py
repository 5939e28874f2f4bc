"""Linear maps whose derivatives of every order keep to hand-picked kernels, on a CPU.

Such a map is a primitive whose transpose is that primitive again. It then serves forward mode,
reverse mode and any mixture of them, which neither `custom_vjp` nor `custom_jvp` can offer.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from distmeta.core import target
from distmeta.kernels.primitives import multilinear, with_axis_first


def linear_map(
    name: str, compute: Callable, shape: Callable, transpose: Callable, batch: Callable
) -> Callable:
    """Gives `map(x, *fixed, **options)`, which is linear in `x`. No gradient reaches `fixed`.

    Args:
      compute: Takes those arguments.
      shape: Of the result, from that of `x` and the options.
      transpose: Takes the arguments with a cotangent in the place of `x`.
      batch: Takes them with one more leading axis on each array.
    """

    def result(x: Any, *fixed: Any, **options: Any) -> Any:
        return x.update(shape=shape(x.shape, **options))

    def transposed(cotangent: jax.Array, x: None, *fixed: jax.Array, **options: Any) -> list:
        return [transpose(cotangent, *fixed, **options), *[None] * len(fixed)]

    def batched(arrays: list[jax.Array], axes: list[int | None], **options: Any) -> tuple:
        size = next(x.shape[i] for x, i in zip(arrays, axes, strict=True) if i is not None)
        stacked = [with_axis_first(x, i, size) for x, i in zip(arrays, axes, strict=True)]
        return batch(*stacked, **options), 0

    return multilinear(name, compute, result, transposed, batched, linear=1)


def unfused(jitted: Callable[..., jax.Array], *arrays: jax.Array, **options: Any) -> jax.Array:
    """Calls a jitted function that a CPU must not fuse with what it reads, or what reads it.

    A fused value is computed again for each use. `jax.lax.optimization_barrier` is no help, as the
    CPU's compiler drops it before fusion.
    """
    result = jitted(*arrays, **options)
    return set_xla_metadata(result, inlineable="false") if target.is_cpu() else result


def computed_once(x: jax.Array) -> jax.Array:
    """A copy of a small array, so that it and its derivatives are computed just once."""
    return _copy(x) if target.is_cpu() else x


_copy = linear_map(
    "copy_once",
    functools.partial(unfused, jax.jit(lambda x: x + 0)),
    tuple,
    computed_once,
    computed_once,
)
