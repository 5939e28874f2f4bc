"""A task's labelled examples, and ways to handle them when they are pytrees or hold padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.trees import PyTree

# In place of a mask, this promises that nothing is padding, so no step spends time on it.
UNPADDED = ()


class Episode(NamedTuple):
    """Inputs and targets are arrays or pytrees of arrays, with the examples on the first axis.

    Attributes:
      support_x: The inputs to adapt to. Those of type uint8 are images, and are scaled to [0, 1].
      query_x: The inputs on which the adapted model is scored.
      classes: `[ways]`, a number for each label's class that is the same in every episode. It is
        -1 for a label that this episode does not use.
      class_count: How many such numbers there are in the split.
      units: `[2]`, the offset and the factor that turn scaled targets back into their own units.
      support_mask: False for padding. It is `[examples]`, or has further axes of the targets, as
        in `[examples, tokens]`. A negative class label marks padding too, with or without a mask.
    """

    support_x: Any
    support_y: Any
    query_x: Any
    query_y: Any
    classes: Any = None
    class_count: Any = None
    units: Any = None
    support_mask: Any = None
    query_mask: Any = None


class Examples(NamedTuple):
    """The support set, the queries, or a minibatch."""

    x: PyTree
    y: PyTree
    mask: Any = None


class Sequences(NamedTuple):
    """Inputs of unequal length. A model gets the values, and the mask as its argument `mask`."""

    values: Any  # [examples, time, ...]
    mask: Any  # [examples, time]: False after a sequence has ended.


def support_of(task: Episode) -> Examples:
    return Examples(task.support_x, task.support_y, task.support_mask)


def queries_of(task: Episode) -> Examples:
    return Examples(task.query_x, task.query_y, task.query_mask)


def with_examples(task: Episode, support: Examples, queries: Examples) -> Episode:
    return Episode(*support[:2], *queries[:2], *task[4:7], support.mask, queries.mask)


def is_mask(mask: Any) -> bool:
    """False for None and for `UNPADDED`."""
    return bool(jax.tree.leaves(mask))


def may_be_padded(mask: Any) -> bool:
    """False only for `UNPADDED`. Without a mask, negative labels can still mark padding."""
    return mask is None or is_mask(mask)


def real_rows(mask: Any) -> Any:
    """`[examples]`, True where any part of an example is real. It is None if all are."""
    return mask.any(tuple(range(1, mask.ndim))) if is_mask(mask) else None


def count(examples: PyTree) -> int:
    return jax.tree.leaves(examples)[0].shape[0]


def take(examples: PyTree, rows: Any) -> PyTree:
    is_traced = isinstance(rows, jax.Array)
    return jax.tree.map(lambda x: (jnp.asarray(x) if is_traced else x)[rows], examples)


def concatenate(parts: Sequence[PyTree]) -> PyTree:
    """The examples of each part in turn. Sequences are padded to the longest."""

    def join(*parts: Any) -> Any:
        if not any(isinstance(part, Sequences) for part in parts):
            return jnp.concatenate(parts)
        whole = [x if _is_sequences(x) else Sequences(x, np.ones(x.shape[:2], bool)) for x in parts]
        length = max(x.mask.shape[1] for x in whole)

        def padded(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])

        return jax.tree.map(lambda *x: jnp.concatenate(list(map(padded, x))), *whole)

    return jax.tree.map(join, *parts, is_leaf=_is_sequences)


def where(mask: Any, real: Any, padding: Any) -> jax.Array:
    """`jnp.where` for a mask that covers the leading axes."""
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, real.ndim)), real, padding)


def masked_mean(values: jax.Array, mask: Any, axis: int | None = None) -> jax.Array:
    """The mean of the real values, over all axes or over one. It is 0 if none is real."""
    if not is_mask(mask):
        return jnp.mean(values, axis)
    counts = where(mask, jnp.ones(values.shape, jnp.int32), 0).sum(axis)
    return where(mask, values, 0).sum(axis) / jnp.maximum(counts, 1)


def with_harmless_padding(examples: PyTree, rows: Any) -> PyTree:
    """Each padded row becomes a copy of a real one, as NaN or even zeros can spoil a gradient."""
    if rows is None or not len(rows):
        return examples

    def filled(x: Any) -> jax.Array:
        x = jnp.asarray(x)
        return where(rows, x, jnp.where(rows.any(), x[rows.argmax()], jnp.zeros((), x.dtype)))

    return jax.tree.map(filled, examples)


def scaled(x: Any) -> Any:
    """Uint8 is taken for pixels, which travel as bytes, and is scaled to [0, 1]."""
    return jax.tree.map(lambda x: x / np.float32(255) if x.dtype == np.uint8 else x, x)


def _is_sequences(x: Any) -> bool:
    return isinstance(x, Sequences)
