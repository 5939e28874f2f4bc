"""Makes any optax optimizer safe to differentiate through."""

import jax
import jax.numpy as jnp
import optax

from distmeta.core.trees import PyTree

# Small beside Adam's epsilon, yet float32 holds its square, and the reciprocal of its cube.
_NEARLY_ZERO = 1e-10


def differentiable(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """The same updates, with derivatives that stay finite where a gradient is exactly zero.

    There, as behind a dead ReLU, the root of a second moment has an infinite slope, and the
    meta-gradient would be NaN. So derivatives are taken just beside zero.
    """

    def update(gradient: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        nudged = jax.tree.map(_nudged, gradient)
        exact = optimizer.update(*jax.lax.stop_gradient((gradient, state, params)))
        return jax.tree.map(_with_derivative_of, exact, optimizer.update(nudged, state, params))

    return optax.GradientTransformation(optimizer.init, update)


def _with_derivative_of(value: jax.Array, nearby: jax.Array) -> jax.Array:
    if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return value
    return jax.lax.stop_gradient(value) + (nearby - jax.lax.stop_gradient(nearby))


def _nudged(g: jax.Array) -> jax.Array:
    return g + jax.lax.stop_gradient(jnp.where(abs(g) < _NEARLY_ZERO, _NEARLY_ZERO - g, 0))
