"""Makes an episode's padding harmless, and checks that a user's code then ignores it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.episode import (
    UNPADDED,
    Episode,
    Examples,
    count,
    is_mask,
    may_be_padded,
    queries_of,
    real_rows,
    support_of,
    take,
    where,
    with_examples,
    with_harmless_padding,
)
from distmeta.core.errors import InputError
from distmeta.core.meta import Meta
from distmeta.core.scoring import Evaluate
from distmeta.core.targets import is_whole
from distmeta.core.trees import PyTree


def without_void(task: Episode, void_label: int | None) -> Episode:
    """The task with -1 in place of that label. It keeps NumPy arrays in NumPy."""

    def relabelled(y: Any) -> Any:
        if not is_whole(y):
            return y
        return y.__array_namespace__().where(y == void_label, -1, y.astype(np.int32))

    def part(examples: Examples) -> Examples:
        mask = examples.mask if is_mask(examples.mask) else None  # It may now be padded.
        return Examples(examples.x, jax.tree.map(relabelled, examples.y), mask)

    if void_label is None:
        return task
    return with_examples(task, part(support_of(task)), part(queries_of(task)))


def harmless(examples: Examples, has_labels: bool) -> Examples:
    """Whatever the padding held, its inputs become a real example's, and its labels negative."""
    x, y, mask = examples
    if not may_be_padded(mask) or (mask is None and not has_labels):
        return examples
    if has_labels:
        y = (
            y
            if mask is None
            else where(mask, y.astype(jnp.int32), jnp.minimum(y.astype(jnp.int32), -1))
        )
        return Examples(with_harmless_padding(x, real_rows(y >= 0)), y, mask)
    y = y if mask.ndim == 1 else jax.tree.map(lambda y: where(mask, y, jnp.zeros_like(y)), y)
    x, y = with_harmless_padding((x, y), real_rows(mask))
    return Examples(x, y, mask)


def real_targets(examples: Examples, has_labels: bool) -> np.ndarray:
    """False for the examples, tokens or pixels that are padding or void. Of NumPy arrays."""
    real = examples.mask if is_mask(examples.mask) else np.ones(count(examples.y), bool)
    return (real.T & (examples.y >= 0).T).T if has_labels else real


def check_ignores_padding(
    evaluate: Evaluate, meta: Meta, task: Episode, has_labels: bool, tolerance: float
) -> None:
    """Scores a task without its padded rows, and with as many more as it has real ones."""

    def variant(is_padded: bool, examples: Examples) -> Examples:
        real = real_targets(examples, has_labels)
        rows = np.flatnonzero(real_rows(real))
        x, y, mask = take(examples, np.tile(rows, 1 + is_padded))
        if not is_padded:
            return Examples(x, y, UNPADDED if real.ndim == 1 else mask)
        if is_mask(mask):
            mask[len(rows) :] = False
        elif has_labels and mask is None:
            y = y.astype(np.int32)
            y[len(rows) :] = min(examples.y.min(), -1)  # The user's own mark, if there is one.
        else:  # Only the other set can be padded.
            x, y = take(examples[:2], rows)
        return Examples(x, y, mask)

    def scores(is_padded: bool, *seeds: int) -> list[PyTree]:
        parts = (variant(is_padded, part) for part in (support_of(task), queries_of(task)))
        score = functools.partial(jax.jit(evaluate), meta, with_examples(task, *parts))
        # Later inner steps may be chaotic.
        return [
            {name: np.ravel(x)[:2] for name, x in score(jax.random.key(seed)).items()}
            for seed in seeds
        ]

    task = task._replace(classes=jax.tree.map(abs, task.classes))  # Both must use the same ways.
    with jax.default_matmul_precision("highest"):
        (padded,), bare = scores(True, 0), scores(False, *range(8))
    for name, found in padded.items():
        expected = np.array([each[name] for each in bare])
        slack = 3 * np.ptp(expected, axis=0) + tolerance * (abs(expected[0]) + 1e-3)
        if np.isfinite(expected).all() and not (abs(found - expected[0]) <= slack).all():
            raise InputError(
                f"Padding changes a task's {name} from {expected[0, -1]:.4g} to {found[-1]:.4g}. "
                "Have a loss, metric or penalty give one value for each example. A model that "
                "averages over its batch can take an argument `example_mask`, and a method's fit "
                "can ask `problem.real(problem.support)`."
            )
