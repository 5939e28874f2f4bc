"""Losses and scores for labelled examples: whole-number targets are classes, others are values."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from distmeta.data.source import Episode
from distmeta.errors import InputError

# `(outputs, targets) ->` a number, or one for each example.
Measure = Callable[[jax.Array, jax.Array], jax.Array]


def is_class(y: jax.Array | np.ndarray) -> bool:
    return bool(jnp.issubdtype(y.dtype, jnp.integer))


def default_loss(outputs: jax.Array, y: jax.Array) -> jax.Array:
    if is_class(y):
        return optax.softmax_cross_entropy(outputs, jax.nn.one_hot(y, outputs.shape[-1]))
    return jnp.square(outputs.reshape(y.shape) - y)


def default_metrics(outputs: jax.Array, y: jax.Array) -> dict[str, Measure]:
    """Under a user's loss the outputs may be anything, such as a mean and a variance."""
    if not is_class(y):
        return {"mse": default_loss} if outputs.size == y.size else {}
    are_logits = outputs.shape[:-1] == y.shape and outputs.shape[-1] > 1
    return {"accuracy": lambda outputs, y: outputs.argmax(-1) == y} if are_logits else {}


def named(metrics: Sequence[Measure] | Mapping[str, Measure]) -> dict[str, Measure]:
    if isinstance(metrics, Mapping):
        names, metrics = list(metrics), list(metrics.values())
    else:
        names = [getattr(metric, "__name__", "") for metric in metrics]
        if not all(map(str.isidentifier, names)) or len(set(names)) < len(names):
            raise InputError(
                f"Each metric needs a name of its own, but these are called {names}. Give them as "
                "a dict from name to function."
            )
    if taken := sorted(_RESERVED.intersection(names)):
        raise InputError(f"The log already has a field called {taken[0]!r}. Rename that metric.")
    return dict(zip(names, metrics, strict=True))


_RESERVED = frozenset(
    {
        "loss",
        "step",
        "split",
        "grad_norm",
        "weight_norm",
        "learning_rate",
        "flops_per_second",
        "peak_memory_bytes",
    }
)


def mean_of(measure: Measure, outputs: jax.Array, y: jax.Array) -> jax.Array:
    values = measure(outputs, y)
    if outputs.size == y.size < jnp.size(values) == y.size**2:
        raise InputError(
            f"{getattr(measure, '__name__', measure)} compares every output with every target, as "
            f"their shapes are {list(outputs.shape)} and {list(y.shape)}. Reshape one to the other."
        )
    return jnp.mean(values)


def check_labels(learner: str, task: Episode) -> None:
    """Refuses an episode for which no head can be built."""
    if task.classes is None:
        raise InputError(
            f"{learner} builds a head with an output for each class, so the source must give "
            "`Episode.classes`, of shape [tasks, ways]."
        )
    if (largest := max(task.support_y.max(), task.query_y.max())) >= len(task.classes):
        raise InputError(
            f"An episode of {len(task.classes)} classes has the label {largest}. Number each "
            "episode's classes from 0."
        )


def check_outputs(shape: tuple[int, ...], task: Episode, own_loss: bool) -> None:
    """Refuses a fixed head whose outputs, of this shape, do not fit an episode's targets."""
    y = task.support_y
    if is_class(y) and shape[:-1] == y.shape and (shape[-1] > 1 or not own_loss):
        if shape[-1] != (ways := y.max() + 1 if task.classes is None else len(task.classes)):
            raise InputError(
                f"The model's head has {shape[-1]} outputs, but the episodes have {ways} "
                "classes. This learner's head is fixed, so it must have WAYS outputs in training "
                "and in evaluation. protonet, r2d2, proto_maml and finetune take any WAYS."
            )
    elif not own_loss and (is_class(y) or np.prod(shape) != y.size):
        raise InputError(
            f"The model's output has shape {list(shape[1:])} for each example, but each target has "
            f"shape {list(y.shape[1:])}. Change the size of its last layer."
        )


def check_support(shape: tuple[int, ...], y: np.ndarray, own_loss: bool) -> None:
    """Refuses targets, given for adaptation, that a model with outputs of this shape cannot fit."""
    are_logits = is_class(y) and y.shape == shape[:-1] and shape[-1] > 1
    if not (are_logits or own_loss or (not is_class(y) and y.size == np.prod(shape))):
        raise InputError(
            f"Targets of type {y.dtype} and shape {list(y.shape)} do not fit outputs of shape "
            f"{list(shape)}. Give one target for each example, with classes as whole numbers."
        )
    if are_logits and not 0 <= y.min() <= y.max() < shape[-1]:
        raise InputError(
            f"Labels must run from 0 to {shape[-1] - 1}, but run from {y.min()} to {y.max()}. "
            f"This learner's head is fixed at {shape[-1]} classes. For more, train with more WAYS, "
            "or use protonet, r2d2, proto_maml or finetune."
        )
