"""Defines a JAX primitive from its rules. Nothing else touches JAX's tables of them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def multilinear(
    name: str,
    compute: Callable,
    result: Callable,
    transpose: Callable,
    batch: Callable,
    linear: int,
) -> Callable:
    """An operation that is linear in each of its first `linear` arrays. The rest get no gradient.

    Args:
      result: Gives the type of the result from those of the arrays.
      transpose: From a cotangent and the arrays, with None for the one that is sought, to a list
        with that one's cotangent in its place.
      batch: From the arrays and their batch axes, to the result and its batch axis.
    """
    primitive = Primitive(name)

    def derivative(arrays: list, tangents: list, **options: object) -> tuple:
        terms = [
            primitive.bind(*arrays[:i], tangent, *arrays[i + 1 :], **options)
            for i, tangent in enumerate(tangents[:linear])
            if not isinstance(tangent, ad.Zero)
        ]
        value = primitive.bind(*arrays, **options)
        return value, sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(value))

    def transposed(cotangent: object, *arrays: object, **options: object) -> list:
        if isinstance(cotangent, ad.Zero):
            return [None] * len(arrays)
        known = [None if ad.is_undefined_primal(x) else x for x in arrays]
        return transpose(cotangent, *known, **options)

    primitive.def_impl(compute)
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=False))
    ad.primitive_jvps[primitive] = derivative
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = batch
    return primitive.bind


def with_axis_first(x: jax.Array, axis: int | None, size: int) -> jax.Array:
    """Moves the batch axis to the front. An array without one gets one."""
    return jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
