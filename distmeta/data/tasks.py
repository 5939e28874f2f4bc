"""Episodes from rows that each belong to a task, such as a patient or a device."""

from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from distmeta.data.addresses import Addresses, distinct
from distmeta.data.rows import grouped


def numbered(tasks: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """The sorted names of the tasks, and each row's position among them."""
    return tasks.unique().sort().to_numpy().astype(str), tasks.rank("dense").to_numpy() - 1


def row_sampler(
    task_of: np.ndarray, pools: Mapping[str, np.ndarray], times: np.ndarray | None
) -> Callable[[Addresses, int, int], np.ndarray]:
    """`(addresses, shots, queries) -> [tasks, shots + queries]` rows, the support first.

    Each of a split's tasks is as likely as any other. One that has too few rows repeats its
    queries. With `times`, no support row is later than a query.
    """
    by_task, starts, sizes = grouped(task_of)
    if times is not None:
        by_task = np.lexsort((times, task_of))

    def sample(addresses: Addresses, shots: int, queries: int) -> np.ndarray:
        pool, place = pools[addresses.split], np.arange(shots + queries)
        tasks = pool[(len(pool) * addresses.uniform("task")).astype(int)]
        size = sizes[tasks, None]
        picks = distinct(addresses.uniform("rows", len(place)), size[:, 0])
        if times is not None:  # Picks past a task's size mean nothing, and go to the end.
            picks = np.sort(np.where(place < size, picks, size))
        place = np.where(place < size, place, shots + (place - shots) % (size - shots))
        return by_task[starts[tasks, None] + np.take_along_axis(picks, place, 1)]

    return sample
