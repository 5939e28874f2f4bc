"""Which examples of its classes an episode takes, for the support and for the queries."""

from typing import Any, NamedTuple

import numpy as np

from distmeta.core.addresses import Addresses, distinct
from distmeta.core.episode import UNPADDED
from distmeta.data.episodes.sampling import Sampling, Size


class Places(NamedTuple):
    """Each array is `[tasks, rows]`."""

    labels: np.ndarray
    members: np.ndarray  # Each row's place among the examples of its class.
    mask: Any


def places(
    addresses: Addresses, sampling: Sampling, sizes: np.ndarray, largest: int, in_order: bool
) -> list[Places]:
    """The support's and the queries'.

    Args:
      sizes: `[tasks, ways]`, each class's number of examples, or 0 for a way that is not used.
      largest: The size of the data's largest class.
      in_order: A class's support comes before its queries.
    """
    ways, shots, queries = most = sampling.size(addresses.training)
    if not sampling.min_ways:
        members = distinct(addresses.uniform("examples", ways, shots + queries), sizes)
        parts = np.split(np.sort(members) if in_order else members, [shots], 2)
        labels = (np.indices(x.shape)[1].reshape(len(x), -1) for x in parts)
        return [Places(y, x.reshape(y.shape), UNPADDED) for x, y in zip(parts, labels, strict=True)]

    counts = _varying_counts(addresses, sizes, most, sampling.max_support)
    widths = min(sampling.max_support, ways * min(shots, largest - 1)), ways * queries
    needed, tasks = counts[0] + counts[1], np.arange(len(sizes))[:, None]
    draws = addresses.uniform("examples", ways, min(widths[0] + queries, largest))
    members = distinct(draws[..., : needed.max()], sizes)
    if in_order:  # Picks beyond those needed go to the end.
        members = np.sort(np.where(np.arange(needed.max()) < needed[..., None], members, largest))
    found = []
    for first, count, width in zip((0 * needed, counts[0]), counts, widths, strict=True):
        y, place, is_real = _packed(count, width)
        found.append(Places(y, members[tasks, y, first[tasks, y] + place], is_real))
    return found


def _varying_counts(
    addresses: Addresses, sizes: np.ndarray, most: Size, max_support: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's shots and queries, as Meta-Dataset draws them (Triantafillou et al. 2020).

    All classes have the same number of queries. Larger ones tend to have more shots.
    """
    is_used = sizes > 0
    queries = is_used * np.min(sizes // 2, 1, where=is_used, initial=most.queries, keepdims=True)
    spare, fullness = sizes - queries, 1 - addresses.uniform("fullness", 1)
    total = np.ceil(fullness * np.minimum(spare, most.shots)).sum(1, keepdims=True)
    free = np.minimum(total, max_support) - is_used.sum(1, keepdims=True)
    weights = sizes * 2 ** (2 * addresses.uniform("imbalance", sizes.shape[1]) - 1)
    shots = (weights / weights.sum(1, keepdims=True) * free).astype(int) + 1
    return np.minimum(shots, spare), queries


def _packed(counts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `width` rows of each task: the class, the place within it, and whether the row is real.

    A row of padding repeats the first.
    """
    ends, rows = counts.cumsum(1), np.arange(width)
    is_real = rows < ends[:, -1:]
    labels = is_real * (rows[:, None] >= ends[:, None]).sum(2)
    return labels, is_real * (rows - np.take_along_axis(ends - counts, labels, 1)), is_real
