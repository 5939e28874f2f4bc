"""Refuses targets that a model and its loss would score wrongly. All of it sees NumPy arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from distmeta.core.episode import Examples, count, is_mask
from distmeta.core.errors import InputError, some
from distmeta.core.patterns import patterned
from distmeta.core.targets import kind_of, pairs
from distmeta.core.trees import PyTree, described_shapes

_ANY_WAYS = "protonet, r2d2, proto_maml and finetune take any WAYS."


def check_targets(outputs: PyTree, examples: Examples, classes: Any, own_loss: bool) -> None:
    """`outputs` need only have shapes. `classes` are the episode's, or None."""
    found = pairs(outputs, examples.y)
    if not own_loss and not (found and all(kind_of(*pair) for pair in found.values())):
        rows = count(examples.y)
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), outputs)
        raise InputError(
            f"The model's outputs, {described_shapes(like)}, do not fit the targets, "
            f"{described_shapes(examples.y)}. Give it a logit for each class, or a real output for "
            "each value, by changing its last layer. Or say how to score them, with "
            "Network(model, loss=...)."
        )
    for array, y in found.values():
        labels = np.asarray(y)[examples.mask] if is_mask(examples.mask) else np.ravel(y)
        if (kind := kind_of(array, y)) == "classes":
            _check_labels(array.shape[-1], labels, y.ndim == 1, classes)
        if kind == "binary" and not own_loss and labels.max(initial=0) > 1:
            raise InputError(
                f"The model has one output for each target, so whole numbers must be 0 or 1, but "
                f"one is {labels.max()}. For classes, give it a logit for each. For regression, "
                "make the targets floats."
            )
        if kind == "binary" and not own_loss:
            check_numbered_from_zero(labels, None)


def _check_labels(width: int, labels: np.ndarray, is_by_example: bool, classes: Any) -> None:
    """For a head that is fixed at so many outputs."""
    classes = classes if is_by_example and classes is not None else np.arange(width)
    if (ways := len(classes)) != width:
        raise InputError(
            f"The model's head has {width} outputs, but the episodes have {ways} classes. This "
            f"learner's head is fixed, so it must have WAYS outputs in training and in evaluation. "
            f"{_ANY_WAYS}"
        )
    if (largest := labels.max(initial=0)) >= width:
        raise InputError(
            f"Labels must run from 0 to {width - 1}, as this learner's head is fixed at {width} "
            f"classes, but one is {largest}. If that marks void, set Network.void_label={largest}. "
            f"Otherwise train with more outputs. {_ANY_WAYS}"
        )
    check_numbered_from_zero(labels, np.sum(classes >= 0) if is_by_example else None)


def check_numbered_from_zero(labels: np.ndarray, ways: int | None) -> None:
    """Refuses a -1 that looks like a class, and not like padding."""
    found = np.unique(labels).tolist()
    if found == [-1, 1] or (ways and found == list(range(-1, ways - 1))):
        raise InputError(
            f"The labels are {some(found, 5)}, but a negative label marks padding. Number the "
            "classes from 0. If it is padding, give the episode masks."
        )


def check_ways(learner: str, labels: np.ndarray, classes: Any) -> None:
    """Refuses an episode for which no head can be built."""
    if classes is None:
        raise InputError(
            f"{learner} builds a head with an output for each class, so the source must give "
            "`Episode.classes`, of shape [tasks, ways]."
        )
    if (largest := labels.max()) >= len(classes):
        raise InputError(
            f"An episode of {len(classes)} classes has the label {largest}. Number each "
            "episode's classes from 0."
        )
    check_numbered_from_zero(labels, np.sum(classes >= 0))


def check_skips_void(
    loss: Callable[[PyTree], jax.Array], outputs: PyTree, void: np.ndarray
) -> None:
    """Refuses a user's loss that reads the outputs everywhere, though some targets are void."""
    like = jax.tree.map(lambda x: np.zeros((len(void), *x.shape[1:]), x.dtype), outputs)
    value, slopes = jax.jit(lambda: jax.value_and_grad(loss, allow_int=True)(patterned(like)))()
    aligned = [x for x in jax.tree.leaves(slopes) if x.shape[: void.ndim] == void.shape]
    reads_all = all(np.any(x.reshape(*void.shape, -1) != 0, -1).all() for x in aligned)
    if not np.isfinite(value) or (aligned and reads_all):
        raise InputError(
            "Some targets are padding or void, but the loss scores them too. Have it return a "
            "value for each example, token or pixel, and distmeta takes the mean of the real "
            "ones. Or give it an argument `mask`."
        )
