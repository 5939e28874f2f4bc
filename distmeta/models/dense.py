"""A matrix product on a few rows, whose gradient is quick for many small kernels on a CPU.

When tasks are vectorised, each has a kernel gradient of its own, which XLA would compute by one
slow library call for each. As a sum of outer products it fuses with the update that reads it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

MAX_ROWS = 16  # The gain is a tenth by then, and each row adds to the program.


def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`."""
    return _product.bind(x, kernel, outer=False)


def _compute(a: jax.Array, b: jax.Array, *, outer: bool) -> jax.Array:
    """With `outer`, it is `a.mT @ b`. Both have the same leading axes, if any."""
    if not outer:
        return a @ b
    if a.ndim == 2:
        return a.T @ b
    rows = range(a.shape[-2])
    return functools.reduce(jnp.add, (a[..., i, :, None] * b[..., i, None, :] for i in rows))


def _shape(a: Any, b: Any, *, outer: bool) -> Any:
    return a.update(shape=(*a.shape[:-2], a.shape[-1 if outer else -2], b.shape[-1]))


def _transpose(cotangent: Any, a: Any, b: Any, *, outer: bool) -> tuple:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(a):
        return (b @ cotangent.mT if outer else cotangent @ b.mT), None
    return None, a @ cotangent if outer else _product.bind(a, cotangent, outer=True)


def _batch(arrays: Sequence[jax.Array], axes: Sequence[Any], *, outer: bool) -> tuple:
    if None in axes:  # What the tasks share makes one large product.
        plain = (lambda a, b: a.mT @ b) if outer else jnp.matmul
        return jax.vmap(plain, tuple(axes))(*arrays), 0
    return _product.bind(*map(jnp.moveaxis, arrays, axes, (0, 0)), outer=outer), 0


_product = Primitive("product")
_product.def_impl(_compute)
_product.def_abstract_eval(_shape)
mlir.register_lowering(_product, mlir.lower_fun(_compute, multiple_results=False))
ad.defjvp(
    _product,
    lambda tangent, a, b, outer: _product.bind(tangent, b, outer=outer),
    lambda tangent, a, b, outer: _product.bind(a, tangent, outer=outer),
)
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
