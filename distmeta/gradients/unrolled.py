"""The inner loop, written so that it can be differentiated through."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from distmeta.core import target
from distmeta.core.checks import Count, InnerSteps, check
from distmeta.core.errors import gradient_only
from distmeta.core.trees import PyTree, check_real
from distmeta.gradients.differentiable import differentiable
from distmeta.gradients.mixed_mode import Loss, closure_free, mixed_mode_grad

Mode = Literal["mixed", "reverse", "first_order"]

# Up to this many steps, storing them all costs little and saves running them twice.
_SHORT = 100
_MAX_WRITTEN_OUT = 10  # Steps. Each adds to the time to compile.
_CPU_KEPT_VALUES = 2**24


class Unrolled(NamedTuple):
    params: PyTree  # After the last step.
    state: PyTree  # The optimizer's.
    seen: PyTree  # What was observed after each step, stacked.


def unroll(
    loss: Loss,
    params: PyTree,
    inputs: Callable[[PyTree, jax.Array], PyTree] | PyTree,
    optimizer: optax.GradientTransformation,
    steps: int,
    *,
    state: PyTree | None = None,
    mode: Mode = "mixed",
    store_every: int | None = None,
    observe: Callable[[PyTree, jax.Array], PyTree] = lambda params, step: None,
    finite_at_zero: bool = True,
) -> Unrolled:
    """Takes `steps` optimizer steps on `loss(params, batch)`, in a way that `jax.grad` can follow.

    The gradient is exact, and reaches the first weights and all that `loss`, `inputs` and the
    optimizer close over. The memory of a long loop grows with the square root of its length.

    Args:
      inputs: The batch of every step, or a function `(params, step) -> batch`. A step descends as
        if its batch were fixed, but the outer gradient follows the batch back to the weights.
      state: The optimizer's first state, if not its usual one.
      mode: "reverse" gives the gradient of "mixed", and allows `jax.jvp` too, but keeps the
        activations. "first_order" treats each step's gradient as a constant.
      store_every: The backward pass keeps the weights of one step in so many, and recomputes the
        rest. For a long unroll the default is the square root of `steps`, which keeps fewest.
      observe: `(params, step) ->` what to record after each step.
      finite_at_zero: Guard against the NaN that the root of a second moment gives where a gradient
        is zero. Plain descent has no root, and is a little quicker without the guard.
    """
    check("unroll.steps", steps, InnerSteps)
    check("unroll.mode", mode, Mode)
    check("unroll.store_every", store_every, Count | None)
    check_real("The weights of an inner loop", params)
    batch_at = inputs if callable(inputs) else lambda params, step: inputs
    if finite_at_zero and mode != "first_order":
        optimizer = differentiable(optimizer)
    length = store_every or (1 if steps <= _SHORT else math.isqrt(steps))
    written_out = steps if steps == 1 else 0
    if target.current().forms.unroll and length == 1 < steps:
        written_out = _to_write_out(loss, params, batch_at, steps, mode)
    # Recomputing so few steps' activations would save little memory.
    gradient = _GRADIENTS["reverse" if (mode, written_out) == ("mixed", steps) else mode](loss)

    @jax.named_scope("inner_loop")
    def step(carry: tuple[PyTree, PyTree], index: jax.Array) -> tuple[tuple, PyTree]:
        params, state = carry
        slope = gradient(params, batch_at(params, index))
        with gradient_only("inner"):
            updates, state = optimizer.update(slope, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), observe(params, index)

    def stretch(carry: tuple[PyTree, PyTree], indices: jax.Array) -> tuple[tuple, PyTree]:
        return jax.lax.scan(step, carry, indices)

    carry, parts, done = (params, optimizer.init(params) if state is None else state), [], 0
    traced_once = jax.jit(step, inline=True) if written_out > 1 else step
    while done < written_out:
        carry, seen = traced_once(carry, jnp.asarray(done))
        parts.append(jax.tree.map(lambda x: x[None], seen))
        done += 1
    if 1 < length < steps:
        done = steps - steps % length
        recomputed = jax.checkpoint(stretch, prevent_cse=False)
        carry, seen = jax.lax.scan(recomputed, carry, jnp.arange(done).reshape(-1, length))
        parts.append(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), seen))
    if done < steps or not parts:
        carry, seen = stretch(carry, jnp.arange(done, steps))
        parts.append(seen)
    return Unrolled(*carry, jax.tree.map(lambda *x: jnp.concatenate(x), *parts))


def _to_write_out(loss: Loss, params: PyTree, batch_at: Callable, steps: int, mode: Mode) -> int:
    """How many of the first steps to take outside the scan.

    There, vectorised tasks share the first weights, and a CUDA graph can hold the steps. A CPU
    only gains by not recomputing the activations, and only while they are few.
    """
    if not target.is_cpu():
        return steps if steps <= _MAX_WRITTEN_OUT else 1
    if steps > _MAX_WRITTEN_OUT or mode != "mixed":
        return 0
    kept = jax.eval_shape(
        lambda: jax.vjp(lambda w: loss(w, batch_at(params, jnp.asarray(0))), params)[1]
    )
    return steps if steps * sum(x.size for x in jax.tree.leaves(kept)) <= _CPU_KEPT_VALUES else 0


def _constant_grad(loss: Loss) -> Callable[[PyTree, PyTree], PyTree]:
    def gradient(params: PyTree, inputs: PyTree) -> PyTree:
        pure, rest, _ = closure_free(loss, params, inputs)
        return jax.grad(pure)(*jax.lax.stop_gradient((params, rest)))

    return gradient


_GRADIENTS: dict[str, Callable[[Loss], Callable[[PyTree, PyTree], PyTree]]] = {
    "mixed": mixed_mode_grad,
    "reverse": jax.grad,
    "first_order": _constant_grad,
}
