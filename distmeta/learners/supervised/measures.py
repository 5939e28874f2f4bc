"""Losses and metrics, averaged over the real examples and never over padding."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from distmeta.core.episode import (
    is_mask,
    masked_mean,
    may_be_padded,
    real_rows,
    take,
    where,
    with_harmless_padding,
)
from distmeta.core.errors import InputError
from distmeta.core.scoring import Metrics
from distmeta.core.targets import kind_of, pairs
from distmeta.core.trees import PyTree

# `(outputs, targets) ->` a number, or one for each example, token or pixel. It may take `mask` too.
Measure = Callable[..., jax.Array]


def default_scores(outputs: PyTree, y: PyTree, mask: Any) -> Metrics:
    """The `loss`, summed over the arrays of targets, and each one's `accuracy` or `mse`."""
    scores: dict[str, Any] = {}
    for name, pair in pairs(outputs, y).items():
        if kind_of(*pair):
            loss, metric, value = _scores_of_array(*pair, mask)
            scores[name + metric] = value
            scores["loss"] = scores["loss"] + loss if "loss" in scores else loss
    return scores


def _scores_of_array(
    outputs: jax.Array, y: jax.Array, mask: Any
) -> tuple[jax.Array, str, jax.Array]:
    if (kind := kind_of(outputs, y)) == "values":
        error = masked_mean(jnp.square(outputs.reshape(y.shape) - y), mask)
        return error, "mse", error
    if kind == "classes":
        classes, guesses = outputs.shape[-1], outputs.argmax(-1)
        losses = optax.softmax_cross_entropy(outputs, jax.nn.one_hot(y, classes))
    else:
        classes, guesses = 2, outputs.reshape(y.shape) > 0
        losses = optax.sigmoid_binary_cross_entropy(outputs.reshape(y.shape), y == 1)
    if may_be_padded(mask):
        is_label = (y >= 0) & (y.astype(jnp.int32) < classes)
        mask = is_label if mask is None else where(mask, is_label, False)
    return masked_mean(losses, mask), "accuracy", masked_mean(guesses == y, mask)


def mean_of(measure: Measure, outputs: PyTree, y: PyTree, mask: Any) -> jax.Array:
    """The mean of a user's function over the real targets, however finely it reports."""
    real, valid = mask if is_mask(mask) else None, y
    if may_be_padded(mask) and kind_of(outputs, y) == "classes":
        real, valid = y >= 0, jnp.maximum(y, 0)
    if _takes_mask(measure):
        whole = jnp.ones(jnp.shape(jax.tree.leaves(y)[0])[:1], bool)
        values = measure(outputs, valid, mask=whole if real is None else real)
    else:
        values = measure(outputs, valid)
    _check_not_crossed(measure, values, outputs, y)
    shape = jnp.shape(values)
    if real is None or (_takes_mask(measure) and not shape):
        return jnp.mean(values)
    if shape[: real.ndim] == real.shape:
        return masked_mean(values, real)
    # It has averaged over some of the padding, so it gets the labels as they are, to skip itself.
    rows = real_rows(real)
    if shape[:1] == rows.shape:
        if not _takes_mask(measure):
            values = measure(outputs, with_harmless_padding(y, rows))
        return masked_mean(values, rows)
    if is_mask(mask) and mask.ndim == 1:
        examples = outputs, with_harmless_padding(y, rows)
        return masked_mean(jax.vmap(lambda one: measure(*take(one, None)))(examples), rows)
    return jnp.mean(measure(outputs, y))


def _takes_mask(measure: Measure) -> bool:
    return inspect.isfunction(inspect.unwrap(getattr(measure, "func", measure))) and (
        "mask" in inspect.signature(measure).parameters
    )


def _check_not_crossed(measure: Measure, values: jax.Array, outputs: PyTree, y: PyTree) -> None:
    size = getattr(y, "size", 0)
    if getattr(outputs, "size", None) == size < jnp.size(values) == size**2:
        raise InputError(
            f"{getattr(measure, '__name__', measure)} compares every output with every target, as "
            f"their shapes are {list(outputs.shape)} and {list(y.shape)}. Reshape one to the other."
        )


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
        "penalty",
        "step",
        "split",
        "grad_norm",
        "weight_norm",
        "learning_rate",
        "flops_per_second",
        "peak_memory_bytes",
    }
)
