"""Losses and scores for labelled examples: whole-number targets are classes, others are values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from distmeta.errors import InputError
from distmeta.learner import Metrics


def scores(outputs: jax.Array, y: jax.Array) -> Metrics:
    """The mean `loss`, with `accuracy` or `mse`."""
    if jnp.issubdtype(y.dtype, jnp.integer):
        loss = optax.softmax_cross_entropy(outputs, jax.nn.one_hot(y, outputs.shape[-1])).mean()
        return {"loss": loss, "accuracy": jnp.mean(outputs.argmax(-1) == y)}
    mse = jnp.mean(jnp.square(outputs.reshape(y.shape) - y))
    return {"loss": mse, "mse": mse}


def check_support(shape: tuple[int, ...], y: np.ndarray) -> None:
    """Refuses targets, given for adaptation, that a model with outputs of this shape cannot fit."""
    is_class = np.issubdtype(y.dtype, np.integer)
    if not (y.shape == shape[:-1] if is_class else y.size == np.prod(shape)):
        raise InputError(
            f"Targets of type {y.dtype} and shape {list(y.shape)} do not fit outputs of shape "
            f"{list(shape)}. Give one target for each example, with classes as whole numbers."
        )
    if is_class and not 0 <= y.min() <= y.max() < shape[-1]:
        raise InputError(
            f"Labels must run from 0 to {shape[-1] - 1}, but these run from {y.min()} to {y.max()}."
        )


def check_outputs(shape: tuple[int, ...], y: np.ndarray) -> None:
    """Refuses a model whose outputs, of this shape, do not fit the targets."""
    if np.issubdtype(y.dtype, np.integer):
        wanted = (*y.shape, int(y.max()) + 1)
        fits, reason = shape == wanted, f"the episodes have {wanted[-1]} classes"
    else:
        fits = np.prod(shape) == y.size
        reason = f"each target has shape {list(y.shape[1:])}"
    if not fits:
        raise InputError(
            f"The model's output has shape {list(shape[1:])} for each example, but {reason}. "
            "Change the size of its last layer."
        )
