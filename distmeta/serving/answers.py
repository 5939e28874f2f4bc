"""Answers queries in blocks whose shape no query decides, so that none affects another."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import polars as pl

from distmeta.core.episode import count, take
from distmeta.core.errors import InputError, some
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.core.trees import PyTree
from distmeta.data.episodes.rows import blocks, grouped
from distmeta.data.episodes.tasks import numbered

_BLOCK_VALUES = 2**19
_BLOCK_ROWS = 256
_FEWEST_ROWS = 16  # Of a padded support set.


def one_task(
    learner: Learner, meta: Meta, x: PyTree, y: PyTree, *more: Any
) -> Callable[[PyTree], PyTree]:
    """Adapts at once, and returns a function from queries to the model's outputs."""
    with jax.default_matmul_precision("highest"):
        adapted = learner.adapt(meta, x, y, *more)
    # A block carries the support set along, which must not be most of the work.
    values = sum(array[0].size for array in jax.tree.leaves(x))
    size = max(count(x), min(_BLOCK_VALUES // values, _BLOCK_ROWS))

    def answer(queries: PyTree) -> PyTree:
        total = count(queries)
        with jax.default_matmul_precision("highest"):
            parts = [learner.predict(adapted, take(queries, rows)) for rows in blocks(total, size)]
        return jax.tree.map(lambda *x: np.concatenate(x)[:total], *jax.device_get(parts))

    return answer


def by_task(
    learner: Learner, meta: Meta, x: np.ndarray, y: np.ndarray, ways: int | None, tasks: pl.Series
) -> Callable[[np.ndarray, pl.Series | None], np.ndarray]:
    """Each query is answered from its own task's support. Tasks of one size run side by side."""
    names, task_of = numbered(tasks)
    support_rows, support_starts, sizes = grouped(task_of, len(names))
    # Each size is compiled by itself, so padding to a few of them saves most of the time.
    pads = learner.prediction.ignores_padding
    padded = 2 ** np.ceil(np.log2(sizes.clip(_FEWEST_ROWS))).astype(int) if pads else sizes

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0, 0))
    def run(meta: Meta, support: tuple, queries: jax.Array) -> jax.Array:
        x, y, mask = support
        return learner.predict(learner.adapt(meta, x, y, ways, *[mask] * pads), queries)

    def answer(queries: np.ndarray, tasks: pl.Series | None) -> np.ndarray:
        asked, asked_of = numbered(with_support(tasks, names.tolist()))
        rows, starts, counts = grouped(np.searchsorted(names, asked)[asked_of], len(names))

        def of_size(size: int) -> tuple[np.ndarray, np.ndarray]:
            """The query rows of the tasks that have so much support, and their outputs."""
            length, chosen = max(size, 32), np.flatnonzero((padded == size) & (counts > 0))
            # A piece is `length` queries of one task, and the last piece repeats its last query.
            pieces = -(-counts[chosen] // length)
            task = chosen.repeat(pieces)[:, None]
            number = np.arange(len(task)) - (np.cumsum(pieces) - pieces).repeat(pieces)
            places = np.minimum(number[:, None] * length + np.arange(length), counts[task] - 1)
            query = rows[starts[task] + places]
            real = np.arange(size) < sizes[task]
            support = support_rows[support_starts[task] + real * np.arange(size)]
            width = max(1, min(_BLOCK_VALUES // (length * x[0].size), 4096 // length))
            with jax.default_matmul_precision("highest"):
                parts = [
                    np.asarray(
                        run(meta, (x[support[b]], y[support[b]], real[b]), queries[query[b]])
                    )
                    for b in blocks(len(task), width)
                ]
            outputs = np.concatenate(parts)[: len(task)]
            return query.ravel(), outputs.reshape(query.size, *outputs.shape[2:])

        with ThreadPoolExecutor(4) as threads:
            parts = list(threads.map(of_size, np.unique(padded[counts > 0]).tolist()))
        outputs = np.empty((len(queries), *parts[0][1].shape[1:]), np.float32)
        for where, values in parts:
            outputs[where] = values
        return outputs

    return answer


def with_support(tasks: pl.Series | None, known: Sequence[str]) -> pl.Series:
    """The queries' tasks, all of which must be among the support's."""
    if tasks is None:
        raise InputError("The support names each example's task, so the queries must too.")
    if unknown := sorted(set(tasks.unique()) - set(known)):
        raise InputError(f"These tasks have queries but no support rows: {some(unknown, 10)}.")
    return tasks
