"""Bilinear operations whose derivatives of every order keep to hand-picked kernels.

The three partial derivatives of a trilinear form are bilinear maps, and each one's transposes are
the other two. So three kernels serve forward mode, reverse mode and any mixture of them, which
neither `custom_vjp` nor `custom_jvp` can offer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Shape = tuple[int, ...]


def trilinear(name: str, kernels: Sequence[Callable[..., jax.Array] | None]) -> Primitive:
    """Builds a primitive, to be called as `bind(a, b, result=i, shapes=shapes, **options)`.

    `kernels[i](a, b, shapes[i], **options)` computes operand `i` of the form from the other two,
    given in order. An operand that is never differentiated needs no kernel.
    """
    primitive = Primitive(name)

    def compute(
        a: jax.Array, b: jax.Array, *, result: int, shapes: Sequence[Shape], **options: Any
    ) -> jax.Array:
        kernel = kernels[result]
        assert kernel is not None
        return kernel(a, b, shapes[result], **options)

    def transpose(cotangent: Any, a: Any, b: Any, *, result: int, **options: Any) -> tuple:
        if isinstance(cotangent, ad.Zero):
            return None, None
        operands = [a, b]
        operands.insert(result, cotangent)
        unknown = [ad.is_undefined_primal(x) for x in operands].index(True)
        del operands[unknown]
        solved = primitive.bind(*operands, result=unknown, **options)
        return (solved, None) if ad.is_undefined_primal(a) else (None, solved)

    def batch(operands: Sequence[jax.Array], axes: Sequence[Any], **options: Any) -> tuple:
        # A loop, because the batched form of a kernel is not one of those that were picked.
        pairs = list(zip(operands, axes, strict=True))

        def one(rows: Sequence[jax.Array | None]) -> jax.Array:
            filled = [x if row is None else row for x, row in zip(operands, rows, strict=True)]
            return primitive.bind(*filled, **options)

        stacked = [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        return jax.lax.map(one, stacked), 0

    primitive.def_impl(compute)
    primitive.def_abstract_eval(lambda a, b, result, shapes, **_: a.update(shape=shapes[result]))
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=False))
    ad.defjvp(
        primitive,
        lambda tangent, a, b, **options: primitive.bind(tangent, b, **options),
        lambda tangent, a, b, **options: primitive.bind(a, tangent, **options),
    )
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    return primitive
