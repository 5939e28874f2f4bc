"""Changes to an optax optimizer for use in the inner loop."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from distmeta.learner import PyTree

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


def scale_by_rates(rates: Callable[[jax.Array], PyTree]) -> optax.GradientTransformation:
    """Multiplies the updates of step `i` by `rates(i)`, a tree like the weights."""

    def update(updates: PyTree, step: jax.Array, params: PyTree = None) -> tuple[PyTree, jax.Array]:
        return jax.tree.map(jnp.multiply, updates, rates(step)), step + 1

    return optax.GradientTransformation(lambda params: jnp.zeros((), jnp.int32), update)


def pull_towards(centre: PyTree, strength: float) -> optax.GradientTransformation:
    """Adds the gradient of `strength / 2 * |weights - centre|^2`."""
    return optax.stateless(
        lambda gradient, params: jax.tree.map(
            lambda g, p, c: g + strength * (p - c), gradient, params, centre
        )
    )


def _with_derivative_of(value: jax.Array, nearby: jax.Array) -> jax.Array:
    if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return value
    return jax.lax.stop_gradient(value) + (nearby - jax.lax.stop_gradient(nearby))


def _nudged(g: jax.Array) -> jax.Array:
    return g + jax.lax.stop_gradient(jnp.where(abs(g) < _NEARLY_ZERO, _NEARLY_ZERO - g, 0))
