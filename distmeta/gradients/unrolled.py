"""The inner loop, written so that it can be differentiated through."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from distmeta.gradients.mixed_mode import Loss, mixed_mode_grad
from distmeta.learner import PyTree

Mode = Literal["mixed", "reverse"]


def unroll(
    loss: Loss,
    params: PyTree,
    inputs: Callable[[jax.Array], PyTree],
    optimizer: optax.GradientTransformation,
    steps: int,
    mode: Mode = "mixed",
    observe: Callable[[PyTree], PyTree] = lambda params: None,
) -> tuple[PyTree, PyTree]:
    """Takes `steps` optimizer steps, step `i` on `loss(params, inputs(i))`.

    In mixed mode, `loss` must get all that is differentiated through its two arguments.

    Returns:
      The last parameters, and the stacked values of `observe(params)` before each step.
    """
    gradient = mixed_mode_grad(loss) if mode == "mixed" else jax.grad(loss)

    def step(carry: tuple[PyTree, PyTree], index: jax.Array) -> tuple[tuple, PyTree]:
        params, state = carry
        updates, state = optimizer.update(gradient(params, inputs(index)), state, params)
        return (optax.apply_updates(params, updates), state), observe(params)

    start = (params, optimizer.init(params))
    if steps == 1:
        # Outside a scan, tasks that are vectorised together share one copy of the first weights.
        (params, _), seen = step(start, jnp.zeros((), int))
        return params, jax.tree.map(lambda value: value[None], seen)
    (params, _), seen = jax.lax.scan(step, start, jnp.arange(steps))
    return params, seen
