"""Layers that are linear in their input and in their kernel, with a say in every derivative.

Of a layer's input, kernel and output, any two give the gradient of the third. So one primitive that
finds any of the three is closed under derivatives of every order. It also sees `vmap`, and so knows
whether tasks share a kernel, which a plain function cannot.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from distmeta.kernels.primitives import multilinear, with_axis_first

INPUT, KERNEL, OUTPUT = range(3)
Shape = tuple[int, ...]


class Layer(Protocol):
    """A layer that is linear in its input and in its kernel. It must be hashable."""

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """The shapes of one example's input, of the kernel, and of one example's output."""

    def compute(self, wanted: int, a: jax.Array, b: jax.Array) -> jax.Array:
        """One of the three from the others, in their order.

        Kernels are `[tasks, ...]` and the rest `[tasks, examples, ...]`. Tasks that share a kernel
        arrive as one task.
        """


def apply(layer: Layer, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The output for `[examples, ...]`."""
    return jax.lax.squeeze(_find(layer, OUTPUT, {INPUT: x[None], KERNEL: kernel[None]}), [0])


def by_transposing(
    forward: Callable, layer: Layer, wanted: int, a: jax.Array, b: jax.Array
) -> jax.Array:
    """`Layer.compute`, given `forward(x, kernel)` for one task."""
    if wanted == OUTPUT:
        return jax.vmap(forward)(a, b)
    like = jax.ShapeDtypeStruct(_result(a, b, layer=layer, wanted=wanted).shape, a.dtype)

    def linear(value: jax.Array) -> jax.Array:
        return jax.vmap(forward)(*((value, a) if wanted == INPUT else (a, value)))

    return jax.linear_transpose(linear, like)(b)[0]


def _find(layer: Layer, wanted: int, given: dict[int, jax.Array]) -> jax.Array:
    return _bind(*(given[role] for role in _others(wanted)), layer=layer, wanted=wanted)


def _others(wanted: int) -> list[int]:
    return [role for role in (INPUT, KERNEL, OUTPUT) if role != wanted]


def _compute(a: jax.Array, b: jax.Array, *, layer: Layer, wanted: int) -> jax.Array:
    return layer.compute(wanted, a, b)


def _result(a: Any, b: Any, *, layer: Layer, wanted: int) -> Any:
    leading = {INPUT: b.shape[:2], KERNEL: a.shape[:1], OUTPUT: a.shape[:2]}[wanted]
    like = jax.typeof(a) if isinstance(a, jax.Array) else a
    return like.update(shape=(*leading, *layer.shapes[wanted]))


def _transpose(cotangent: Any, *arrays: Any, layer: Layer, wanted: int) -> list:
    given = dict(zip(_others(wanted), arrays, strict=True))
    given[wanted] = cotangent
    return [_find(layer, role, given) if given[role] is None else None for role in _others(wanted)]


def _batch(arrays: Sequence[Any], axes: Sequence[Any], *, layer: Layer, wanted: int) -> tuple:
    size = next(x.shape[i] for x, i in zip(arrays, axes, strict=True) if i is not None)
    roles = _others(wanted)
    # With one kernel for all, the new axis joins the examples. Otherwise it joins the tasks.
    is_shared = KERNEL in roles and axes[roles.index(KERNEL)] is None
    at, given = int(is_shared), dict(zip(roles, arrays, strict=True))
    for role, axis in zip(roles, axes, strict=True):
        if not (is_shared and role == KERNEL):
            x = jnp.moveaxis(with_axis_first(given[role], axis, size), 0, at)
            given[role], length = jax.lax.collapse(x, at, at + 2), x.shape[at + 1]
    y = _find(layer, wanted, given)
    return y.reshape(*y.shape[:at], size, length, *y.shape[at + 1 :]), at


_bind = multilinear("bilinear", _compute, _result, _transpose, _batch, linear=2)
