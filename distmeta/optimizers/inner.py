"""Changes to an optax optimizer for use in the inner loop."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from distmeta.core.trees import PyTree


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
