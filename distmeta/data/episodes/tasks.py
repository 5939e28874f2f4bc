"""Episodes from rows that each belong to a task, such as a patient or a device."""

from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from distmeta.core.addresses import Addresses, distinct
from distmeta.data.episodes.rows import grouped


def numbered(tasks: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """The sorted names of the tasks, and each row's position among them."""
    return tasks.unique().sort().to_numpy().astype(str), tasks.rank("dense").to_numpy() - 1


def task_at(addresses: Addresses, pools: Mapping[str, np.ndarray]) -> np.ndarray:
    pool = pools[addresses.split]
    return pool[(len(pool) * addresses.uniform("task")).astype(int)]


def row_sampler(
    task_of: np.ndarray,
    pools: Mapping[str, np.ndarray],
    times: np.ndarray | None,
    skips_ties: bool = True,
) -> Callable[[Addresses, int, int], np.ndarray]:
    """`(addresses, shots, queries) -> [tasks, shots + queries]` rows, the support first.

    Each of a split's tasks is as likely as any other. One that has too few rows repeats its
    queries. With `times`, no support row is later than a query. With `skips_ties` none is at the
    same time either, unless all that were drawn are.
    """
    by_task, starts, sizes = grouped(task_of)
    if times is not None:
        by_task = np.lexsort((times, task_of))
        sizes = np.bincount(task_of, ~np.isnan(times)).astype(int)  # Those with none sort last.

    def sample(addresses: Addresses, shots: int, queries: int) -> np.ndarray:
        tasks, place = task_at(addresses, pools), np.arange(shots + queries)
        size = sizes[tasks, None]
        picks = distinct(addresses.uniform("rows", len(place)), size[:, 0])
        if times is not None:  # Picks past a task's size mean nothing, and go to the end.
            picks = np.sort(np.where(place < size, picks, size))
        first, drawn = np.full_like(size, shots), np.minimum(size, len(place))
        if times is not None and skips_ties:
            when = times[by_task[starts[tasks, None] + np.minimum(picks, size - 1)]]
            later = (when > when[:, shots - 1, None]).argmax(1, keepdims=True)
            first = np.maximum(first, later)
        place = np.where(place < shots, place, first + (place - shots) % (drawn - first))
        return by_task[starts[tasks, None] + np.take_along_axis(picks, place, 1)]

    return sample
