"""The inner loop, written so that it can be differentiated through."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from distmeta.errors import gradient_only
from distmeta.gradients.mixed_mode import Loss, mixed_mode_grad
from distmeta.learner import PyTree

Mode = Literal["mixed", "reverse", "first_order"]

# Up to this many steps, storing them all costs little and saves running them twice.
_SHORT = 100


class Unrolled(NamedTuple):
    params: PyTree
    state: PyTree  # The optimizer's.
    seen: PyTree  # What was observed after each step, stacked.


def unroll(
    loss: Loss,
    params: PyTree,
    inputs: Callable[[jax.Array], PyTree],
    optimizer: optax.GradientTransformation,
    steps: int,
    *,
    state: PyTree | None = None,
    mode: Mode = "mixed",
    store_every: int | None = None,
    observe: Callable[[PyTree, jax.Array], PyTree] = lambda params, step: None,
) -> Unrolled:
    """Takes `steps` optimizer steps, step `i` on `loss(params, inputs(i))`.

    Args:
      loss: In mixed mode, it must get all traced values through its two arguments.
      state: The optimizer's first state, if not its usual one.
      store_every: The backward pass keeps the weights of one step in so many, and recomputes the
        rest. For a long unroll the default is the square root of `steps`, which keeps fewest.
    """
    # One step has no activations of other steps to drop, and vectorised tasks then share products.
    gradient = _GRADIENTS["reverse" if (mode, steps) == ("mixed", 1) else mode](loss)

    def step(carry: tuple[PyTree, PyTree], index: jax.Array) -> tuple[tuple, PyTree]:
        params, state = carry
        slope = gradient(params, inputs(index))
        with gradient_only("inner"):
            updates, state = optimizer.update(slope, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), observe(params, index)

    def stretch(carry: tuple[PyTree, PyTree], indices: jax.Array) -> tuple[tuple, PyTree]:
        if len(indices) != 1:
            return jax.lax.scan(step, carry, indices)
        # Outside a scan, tasks that are vectorised together share one copy of the first weights.
        carry, seen = step(carry, indices[0])
        return carry, jax.tree.map(lambda value: value[None], seen)

    carry = (params, optimizer.init(params) if state is None else state)
    length = store_every or (1 if steps <= _SHORT else math.isqrt(steps))
    if not 1 < length < steps:
        (params, state), seen = stretch(carry, jnp.arange(steps))
        return Unrolled(params, state, seen)

    whole = steps - steps % length
    recomputed = jax.checkpoint(stretch, prevent_cse=False)
    carry, seen = jax.lax.scan(recomputed, carry, jnp.arange(whole).reshape(-1, length))
    seen = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), seen)
    if whole < steps:
        carry, rest = stretch(carry, jnp.arange(whole, steps))
        seen = jax.tree.map(lambda *parts: jnp.concatenate(parts), seen, rest)
    return Unrolled(carry[0], carry[1], seen)


def _constant_grad(loss: Loss) -> Callable[[PyTree, PyTree], PyTree]:
    return lambda *arguments: jax.grad(loss)(*jax.lax.stop_gradient(arguments))


_GRADIENTS: dict[str, Callable[[Loss], Callable[[PyTree, PyTree], PyTree]]] = {
    "mixed": mixed_mode_grad,
    "reverse": jax.grad,
    "first_order": _constant_grad,
}
