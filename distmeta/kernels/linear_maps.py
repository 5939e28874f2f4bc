"""Linear maps whose derivatives of every order keep to hand-picked kernels, on a CPU.

Such a map is a primitive whose transpose is that primitive again. It then serves forward mode,
reverse mode and any mixture of them, which neither `custom_vjp` nor `custom_jvp` can offer.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from distmeta import target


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
    primitive = Primitive(name)

    def derivative(arrays: list[jax.Array], tangents: list[Any], **options: Any) -> tuple:
        tangent = ad.instantiate_zeros(tangents[0])
        return primitive.bind(*arrays, **options), primitive.bind(tangent, *arrays[1:], **options)

    def transposed(cotangent: Any, x: Any, *fixed: jax.Array, **options: Any) -> list:
        is_zero = isinstance(cotangent, ad.Zero)
        return [None if is_zero else transpose(cotangent, *fixed, **options), *[None] * len(fixed)]

    def batched(arrays: list[jax.Array], axes: list[int | None], **options: Any) -> tuple:
        size = next(x.shape[i] for x, i in zip(arrays, axes, strict=True) if i is not None)
        stacked = [batching.bdim_at_front(x, i, size) for x, i in zip(arrays, axes, strict=True)]
        return batch(*stacked, **options), 0

    primitive.def_impl(compute)
    primitive.def_abstract_eval(lambda x, *_, **options: x.update(shape=shape(x.shape, **options)))
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=False))
    ad.primitive_jvps[primitive] = derivative
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = batched
    return primitive.bind


def apart(jitted: Callable[..., jax.Array], *arrays: jax.Array, **options: Any) -> jax.Array:
    """Calls a jitted function that a CPU must not fuse with what it reads, or what reads it.

    A fused value is computed again for each use. `jax.lax.optimization_barrier` is no help, as the
    CPU's compiler drops it before fusion.
    """
    result = jitted(*arrays, **options)
    return set_xla_metadata(result, inlineable="false") if target.is_cpu() else result


def settled(x: jax.Array) -> jax.Array:
    """A copy of a small array, so that it and its derivatives are computed just once."""
    return _settle(x) if target.is_cpu() else x


_settle = linear_map(
    "settle", functools.partial(apart, jax.jit(lambda x: x + 0)), tuple, settled, settled
)
