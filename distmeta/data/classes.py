"""N-way, K-shot episodes from examples that are grouped by class."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from distmeta.data.addresses import Addresses, distinct
from distmeta.data.source import SPLITS, Episode, Source
from distmeta.errors import InputError


@dataclasses.dataclass(frozen=True)
class Examples:
    """Labelled examples. Loading may be slow, so their classes can be checked without it."""

    labels: np.ndarray  # [examples], each one's class name.
    load: Callable[[], tuple[np.ndarray, str]]  # The inputs [examples, ...] and their digest.


class ClassSplit(NamedTuple):
    name: str
    classes: Mapping[str, Sequence[str]]  # The class names of "train", "val" and "test".


def split_by_seed(labels: np.ndarray, shares: Sequence[float], seed: int) -> ClassSplit:
    """Deals the classes out to training, validation and test in the given proportions."""
    names = np.unique(labels)
    order = Addresses(seed, "classes", np.zeros(len(names), int), np.arange(len(names)))
    shuffled = names[np.argsort(order.uniform("order"))]
    cuts = np.round(np.cumsum(shares)[:-1] / sum(shares) * len(names)).astype(int)
    parts = [part.tolist() for part in np.split(shuffled, cuts)]
    return ClassSplit(f"seed {seed}", dict(zip(SPLITS, parts, strict=True)))


def class_episodes(
    name: str,
    examples: Examples,
    split: ClassSplit,
    *,
    ways: int,
    shots: int,
    queries: int,
    rotate: bool,
    seed: int,
) -> Source:
    """Episodes of `ways` classes, labelled in random order, with disjoint support and query.

    With `rotate`, each class of an episode is turned by a random multiple of 90 degrees.
    """
    names, class_of, sizes = np.unique(examples.labels, return_inverse=True, return_counts=True)
    _check(
        name, dict(zip(names.tolist(), sizes.tolist(), strict=True)), split, ways, shots, queries
    )
    by_class = np.argsort(class_of, kind="stable")
    starts = np.cumsum(sizes) - sizes
    pools = {part: np.searchsorted(names, sorted(split.classes[part])) for part in SPLITS}
    inputs, digest = examples.load()
    if rotate and (inputs.ndim < 3 or inputs.shape[1] != inputs.shape[2]):
        raise InputError(f"Only square images can be rotated, but these are {inputs.shape[1:]}.")

    def sample(addresses: Addresses) -> Episode:
        pool = pools[addresses.split]
        classes = pool[distinct(addresses.uniform("classes", ways), len(pool))]
        members = distinct(addresses.uniform("examples", ways, shots + queries), sizes[classes])
        rows = by_class[starts[classes][..., None] + members]
        turns = (4 * addresses.uniform("turns", ways)).astype(int)

        def gather(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            x = np.take(inputs, rows, axis=0)  # [tasks, ways, examples, ...]
            for turn in (1, 2, 3) if rotate else ():
                x[turns == turn] = np.rot90(x[turns == turn], turn, axes=(2, 3))
            y = np.arange(ways, dtype=np.int32).repeat(rows.shape[2])
            return x.reshape(len(x), -1, *inputs.shape[1:]), np.tile(y, (len(x), 1))

        return Episode(*gather(rows[..., :shots]), *gather(rows[..., shots:]))

    division = json.dumps([digest, {part: pool.tolist() for part, pool in pools.items()}])
    return Source(
        name=name,
        sample=sample,
        seed=seed,
        split_name=split.name,
        digest=hashlib.sha256(division.encode() + class_of.astype("<i8").tobytes()).hexdigest(),
        settings={"ways": ways, "shots": shots, "queries": queries, "rotate": rotate},
    )


def _check(
    name: str, sizes: Mapping[str, int], split: ClassSplit, ways: int, shots: int, queries: int
) -> None:
    seen: set[str] = set()
    for part, classes in split.classes.items():
        where = f"the {part} split of {name} ({split.name})"
        if missing := [label for label in classes if label not in sizes]:
            raise InputError(f"The data has no examples of {_some(missing)}, listed in {where}.")
        if shared := sorted(seen.intersection(classes)):
            raise InputError(f"Splits must not share classes, but {where} repeats {_some(shared)}.")
        seen.update(classes)
        if len(classes) < ways:
            raise InputError(
                f"WAYS is {ways}, but {where} has only {len(classes)} classes. Lower WAYS."
            )
        if small := [f"{c} ({sizes[c]})" for c in classes if sizes[c] < shots + queries]:
            fewest = min(sizes[c] for c in classes)
            fix = f"Lower their sum to {fewest}" if fewest > 1 else "A class needs two at least"
            raise InputError(
                f"SHOTS + QUERIES is {shots} + {queries}, but {where} has classes with fewer "
                f"examples: {_some(small)}. {fix}."
            )


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:3]) + (f" and {len(items) - 3:,} more" if len(items) > 3 else "")
