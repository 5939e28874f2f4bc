"""N-way, K-shot episodes from examples that are grouped by class."""

import collections
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distmeta.data.addresses import Addresses, distinct
from distmeta.data.augmentation import turned
from distmeta.data.indexed import Indexed, Picks
from distmeta.data.rows import grouped
from distmeta.data.sampling import Sampling, Size
from distmeta.data.source import SPLITS, Episode, Format, Source
from distmeta.data.splits import ClassSplit
from distmeta.errors import InputError, some


@dataclasses.dataclass(frozen=True)
class Examples:
    """Labelled examples. Loading may be slow, so their classes can be checked without it."""

    labels: np.ndarray  # [examples], each one's class name.
    load: Callable[[], tuple[np.ndarray, str]]  # The inputs [examples, ...] and their digest.
    format: Format | None = None


def class_episodes(
    name: str,
    examples: Examples,
    split: ClassSplit,
    sampling: Sampling,
    *,
    rotate: bool = False,
    group_of: Callable[[str], str] | None = None,
    seed: int,
) -> Source:
    """Episodes whose classes are labelled in random order, with disjoint support and query.

    With `rotate`, each class of an episode is turned by a random multiple of 90 degrees. An
    episode's classes all have the same `group_of`, which must be how their names begin.
    """
    names, class_of, sizes = np.unique(examples.labels, return_inverse=True, return_counts=True)
    _check(name, dict(zip(names.tolist(), sizes.tolist(), strict=True)), split, sampling)
    by_class, starts, _ = grouped(class_of)
    pools = {part: np.searchsorted(names, sorted(split.classes[part])) for part in SPLITS}
    group_of = group_of or (lambda label: "")
    groups = {  # Where each begins in its pool, and how many classes it has.
        part: np.unique(list(map(group_of, names[pool])), return_index=True, return_counts=True)[1:]
        for part, pool in pools.items()
    }
    inputs, digest = examples.load()
    if rotate and (inputs.ndim < 3 or inputs.shape[1] != inputs.shape[2]):
        raise InputError(f"Only square images can be rotated, but these are {inputs.shape[1:]}.")
    sampling.augmentation.check(inputs)
    orientations = 4 if rotate else 1

    def draw(addresses: Addresses) -> Picks:
        pool, (ways, shots, queries) = pools[addresses.split], sampling.size(addresses.training)
        firsts, counts = groups[addresses.split]
        group = (len(firsts) * addresses.uniform("group")).astype(int)
        picks = firsts[group, None] + distinct(addresses.uniform("classes", ways), counts[group])
        classes = pool[picks]
        members = distinct(addresses.uniform("examples", ways, shots + queries), sizes[classes])
        rows = by_class[starts[classes][..., None] + members].astype(np.int32)
        turns = (orientations * addresses.uniform("turns", ways)).astype(int)
        changes = [
            sampling.augmentation.draw(addresses, name, ways * count) if addresses.training else {}
            for name, count in (("support", shots), ("query", queries))
        ]
        numbers = (picks * orientations + turns).astype(np.int32)
        count = np.full(len(addresses), len(pool) * orientations, np.int32)
        return Picks(np.split(rows, [shots], axis=2), (changes, numbers, count))

    def build(picks: Picks) -> Episode:
        changes, classes, class_count = picks.rest

        def labelled(x: Any, changes: dict[str, Any]) -> tuple[Any, Any]:
            tasks, ways, each, *shape = x.shape
            x = turned(x, classes % orientations) if rotate else x
            x = x.reshape(tasks, ways * each, *shape)
            y = np.arange(ways, dtype=np.int32).repeat(each)
            xp = x.__array_namespace__()
            return sampling.augmentation.apply(x, changes), xp.tile(y, (tasks, 1))

        support, query = map(labelled, picks.rows, changes)
        return Episode(*support, *query, classes, class_count)

    division = json.dumps([digest, {part: pool.tolist() for part, pool in pools.items()}])
    return Source(
        name=name,
        sample=Indexed(inputs, draw, build),
        thread_safe=True,
        seed=seed,
        split_name=split.name,
        digest=hashlib.sha256(division.encode() + class_of.astype("<i8").tobytes()).hexdigest(),
        settings={"sampling": sampling, "rotate": rotate},
        format=examples.format,
    )


def _check(name: str, sizes: Mapping[str, int], split: ClassSplit, sampling: Sampling) -> None:
    seen: set[str] = set()
    for part, classes in split.classes.items():
        where = f"the {part} split of {name} ({split.name})"
        if missing := [label for label in classes if label not in sizes]:
            raise InputError(f"The data has no examples of {some(missing)}, listed in {where}.")
        if shared := sorted(seen.intersection(classes)):
            raise InputError(f"Splits must not share classes, but {where} repeats {some(shared)}.")
        seen.update(classes)
        counts = {label: sizes[label] for label in classes}
        _check_size(where, counts, sampling.size(training=False), "")
        if part == "train":
            _check_size(where, counts, sampling.size(training=True), "TRAIN_")


def _check_size(where: str, counts: Mapping[str, int], size: Size, prefix: str) -> None:
    ways, shots, queries = size
    if len(counts) < ways:
        raise InputError(
            f"{prefix}WAYS is {ways}, but {where} has only {len(counts)} classes. "
            f"Lower {prefix}WAYS."
        )
    if small := [f"{label} ({n})" for label, n in counts.items() if n < shots + queries]:
        fewest = min(counts.values())
        fix = f"Lower their sum to {fewest}" if fewest > 1 else "A class needs two at least"
        raise InputError(
            f"{prefix}SHOTS + {prefix}QUERIES is {shots} + {queries}, but {where} has classes with "
            f"fewer examples: {some(small)}. {fix}."
        )


def without_small_classes(
    labels: np.ndarray, split: ClassSplit, sampling: Sampling
) -> tuple[ClassSplit, list[str]]:
    """The split less the classes that cannot fill an episode, and a line about each of those."""
    sizes, kept, lines = collections.Counter(labels.tolist()), {}, []
    for part, classes in split.classes.items():
        uses = [sampling.size(False), sampling.size(training=part == "train")]
        ways, needed = max(s.ways for s in uses), max(s.shots + s.queries for s in uses)
        kept[part] = [label for label in classes if sizes[label] >= needed]
        small = [f"{label} ({sizes[label]})" for label in classes if sizes[label] < needed]
        lines += [f"the class {x}: an episode needs {needed} examples" for x in small]
        if len(kept[part]) < ways:
            counts = " / ".join(f"{len(split.classes[part]):,}" for part in SPLITS)
            advice = (
                f"These have fewer: {some(small, 10)}. Lower SHOTS, QUERIES or WAYS."
                if small
                else f"Whole classes are held out, {counts} for train / val / test. Lower WAYS."
            )
            raise InputError(
                f"An episode needs {ways} classes of {needed} examples, but the {part} split has "
                f"{len(kept[part])}. {advice}"
            )
    return ClassSplit(split.name, kept), lines
