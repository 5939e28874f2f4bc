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
from distmeta.learners.supervised.measures import may_be_padded


def without_void(examples: Examples, void_label: int | None) -> Examples:
    """With -1 in place of that label. It keeps NumPy arrays in NumPy."""
    if void_label is None:
        return examples

    def relabelled(y: Any) -> Any:
        if not is_whole(y):
            return y
        return y.__array_namespace__().where(y == void_label, -1, y.astype(np.int32))

    mask = examples.mask if is_mask(examples.mask) else None
    return Examples(examples.x, jax.tree.map(relabelled, examples.y), mask)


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
        rows = np.flatnonzero(real_rows(real_targets(examples, has_labels)))
        x, y, mask = take(examples, np.tile(rows, 1 + is_padded))
        if not is_padded:
            is_whole = not is_mask(mask) or mask.all()
            return Examples(x, y, UNPADDED if is_whole and np.ndim(real) == 1 else mask)
        (mask if is_mask(mask) else y)[len(rows) :] = False if is_mask(mask) else void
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
    real = real_targets(support_of(task), has_labels)
    void = min(task.support_y.min(), task.query_y.min(), -1) if has_labels else None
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
