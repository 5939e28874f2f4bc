"""The gradient through the minimum of a proximal problem, from its optimality condition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from optax import tree

from distmeta.core.trees import PyTree

_TOLERANCE = 1e-5


class _Solver(NamedTuple):
    """The state of conjugate gradients. JAX's own solver has no test of curvature."""

    solution: PyTree
    residual: PyTree
    direction: PyTree
    done: Any  # Iterations.
    goes_on: jax.Array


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

    def iterate(solver: _Solver) -> _Solver:
        solution, residual, direction, done, _ = solver
        (curved,) = hessian_times(direction)
        image = jax.tree.map(lambda d, h: (1 + damping) * d + h / strength, direction, curved)
        size, curvature = tree.vdot(residual, residual), tree.vdot(direction, image)
        length = jnp.where(curvature > 0, size / curvature, 0)
        residual = tree.add_scale(residual, -length, image)
        left = tree.vdot(residual, residual)
        return _Solver(
            tree.add_scale(solution, length, direction),
            residual,
            tree.add_scale(residual, left / size, direction),
            done + 1,
            (curvature > 0) & (left > _TOLERANCE**2 * tree.vdot(outer_gradient, outer_gradient)),
        )

    first = _Solver(tree.zeros_like(minimum), outer_gradient, outer_gradient, 0, jnp.bool(True))
    solution = jax.lax.while_loop(lambda s: s.goes_on & (s.done < steps), iterate, first).solution
    return tree.where(tree.norm(solution) == 0, outer_gradient, solution)
