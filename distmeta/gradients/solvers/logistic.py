"""Logistic regression on a few examples, to probe features with."""

import jax
import jax.numpy as jnp
import optax

from distmeta.gradients.solvers.ridge import solve

_NEWTON_STEPS = 12
_LENGTHS = (1, 0.5, 0.25, 0.1, 0.01)  # Each step is the best of these.


def logistic(
    x: jax.Array, y: jax.Array, queries: jax.Array, classes: int, c: float = 1.0
) -> jax.Array:
    """The queries' logits, from weights that minimise `c * summed cross-entropy + |w|^2 / 2`.

    The intercept is free. Two classes have one weight vector between them, as in scikit-learn.
    """
    x, queries = (jnp.pad(a - x.mean(0), ((0, 0), (0, 1)), constant_values=1) for a in (x, queries))
    outputs = 1 if classes == 2 else classes
    # All classes' intercepts could move together for nothing, unless they paid a little.
    penalties = jnp.ones(x.shape[1]).at[-1].set(1e-3).repeat(outputs) / c

    def logits(w: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.pad(x @ w.reshape(-1, outputs), ((0, 0), (classes - outputs, 0)))

    def loss(w: jax.Array) -> jax.Array:
        fit = optax.softmax_cross_entropy_with_integer_labels(logits(w, x), y).sum()
        return fit + penalties @ w**2 / 2

    def newton(_: int, w: jax.Array) -> jax.Array:
        tries = w - jnp.outer(jnp.array(_LENGTHS), solve(jax.hessian(loss)(w), jax.grad(loss)(w)))
        tries = jnp.vstack([w, tries])
        return tries[jnp.nanargmin(jax.vmap(loss)(tries))]

    return logits(jax.lax.fori_loop(0, _NEWTON_STEPS, newton, jnp.zeros(len(penalties))), queries)
