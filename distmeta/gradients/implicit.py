"""The gradient through the minimum of a proximal problem, from its optimality condition."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.scipy.sparse.linalg import cg

from distmeta.learner import PyTree


def implicit_gradient(
    loss: Callable[[PyTree], jax.Array],
    minimum: PyTree,
    outer_gradient: PyTree,
    strength: float,
    damping: float,
    steps: int,
) -> PyTree:
    """Solves `((1 + damping) I + H / strength) g = outer_gradient` by conjugate gradients.

    H is the Hessian of `loss` at `minimum`. The solve stops at the first direction whose curvature
    is not positive. If that is the very first, the answer is the first-order one.
    """
    _, hessian_times = jax.vjp(jax.grad(loss), minimum)

    def product(direction: PyTree) -> PyTree:
        (curved,) = hessian_times(direction)
        image = jax.tree.map(lambda d, h: (1 + damping) * d + h / strength, direction, curved)
        positive = optax.tree.vdot(direction, image) > 0
        # JAX's solver has no test of curvature. Told that it is infinite, the solver takes a step
        # of zero, finds a residual that is not a number, and returns what it has.
        return jax.tree.map(
            lambda d, x: jnp.where(positive | (d == 0), x, d * jnp.inf), direction, image
        )

    solution, _ = cg(product, outer_gradient, maxiter=steps)
    stuck = optax.tree.norm(solution) == 0
    return optax.tree.where(stuck, outer_gradient, solution)
