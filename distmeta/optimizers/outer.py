"""Puts an outer optimizer together from optax's parts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from distmeta.core.checks import Positive, Rate, check, checked
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree

# An optax alias such as `optax.adam`, not yet called: it takes the rate.
Alias = Callable[[Any], optax.GradientTransformation]


@checked
def outer_optimizer(
    method: Alias = optax.adam,
    rate: Rate | optax.Schedule = 1e-3,
    clip_norm: Positive | None = None,
) -> optax.GradientTransformation:
    """`method(rate)` after clipping the gradient's global norm, with the rate kept for the log.

    A schedule works with every method, even one like `optax.sm3` that takes only a number.
    """

    def at(learning_rate: jax.Array) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()
        return optax.chain(clip, method(learning_rate))

    def check_schedule() -> None:
        if callable(rate) and callable(rate(0)):
            raise InputError(
                "SCHEDULE names a function that makes a schedule. Call it, by adding ()."
            )

    # To compute anything would start JAX before the number of CPU devices is chosen.
    jax.eval_shape(check_schedule)
    check("What OPTIMIZER returns", method(1.0), optax.GradientTransformation)
    return optax.inject_hyperparams(at, hyperparam_dtype=jnp.float32)(rate)


@checked
def chain(transformations: Sequence[optax.GradientTransformation]) -> optax.GradientTransformation:
    """`optax.chain` of a list, since gin cannot bind positional arguments."""
    return optax.chain(*transformations)


def kernel_axes(params: PyTree) -> PyTree:
    """Has Muon treat every kernel as a matrix. By itself it would leave convolutions to Adam."""

    def axes(path: tuple, x: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        if x.ndim < 2 or not jax.tree_util.keystr(path, simple=True).endswith("kernel"):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    return jax.tree.map_with_path(axes, params)
