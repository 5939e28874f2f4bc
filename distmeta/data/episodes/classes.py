"""N-way, K-shot episodes from examples that are grouped by class."""

import collections
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from distmeta.core.addresses import Addresses, distinct
from distmeta.core.episode import Episode, Examples, is_mask, with_examples
from distmeta.core.errors import InputError, some
from distmeta.core.indexed import Indexed, Picks
from distmeta.core.source import SPLITS, Format, HeldOut, Source
from distmeta.core.trees import PyTree, described_shapes
from distmeta.data.episodes.augmentation import Augmentation, turned
from distmeta.data.episodes.places import places
from distmeta.data.episodes.rows import group_contents, grouped, repeated, row_hashes
from distmeta.data.episodes.sampling import Sampling, Size
from distmeta.data.episodes.splits import ClassSplit
from distmeta.data.files.listing import report_left_out
from distmeta.data.files.spelling import families

_BOTH = "val and test"


@dataclasses.dataclass(frozen=True)
class ClassExamples:
    """Labelled examples. Loading may be slow, so their classes can be checked without it."""

    labels: np.ndarray  # [examples], each one's class name.
    load: Callable[[], tuple[PyTree, str]]  # The inputs [examples, ...] and their digest.
    format: Format | None = None


class _Pool:
    """A split's classes, by family and by group."""

    def __init__(
        self,
        names: np.ndarray,
        own: Sequence[str],
        family_of: Callable[[str], str],
        group_of: Callable[[str], str] | None,
    ):
        kin, own = families(own, family_of), sorted(own)
        self.classes = np.searchsorted(names, own)
        self.by_family = np.searchsorted(own, [name for family in kin for name in family])
        self.family_sizes = np.array(list(map(len, kin)))
        self.family_starts = np.cumsum(self.family_sizes) - self.family_sizes
        groups = [group_of(family[0]) if group_of else "" for family in kin]
        _, self.group_starts, self.group_sizes = np.unique(groups, True, return_counts=True)


def class_episodes(
    name: str,
    examples: ClassExamples,
    split: ClassSplit,
    sampling: Sampling,
    *,
    rotate: bool = False,
    group_of: Callable[[str], str] | None = None,
    times: np.ndarray | None = None,
    published: bool = False,
    seed: int,
) -> Source:
    """Episodes whose classes and rows are in random order, with disjoint support and query.

    With `rotate`, each class of an episode is turned by a random multiple of 90 degrees. An
    episode's classes all have the same `group_of`, which must be how their names begin. With
    each example's time, a class's support comes before its queries. A `published` benchmark has
    the papers' intervals, which take its classes as given.
    """
    names, class_of, sizes = np.unique(examples.labels, return_inverse=True, return_counts=True)
    _check(name, dict(zip(names.tolist(), sizes.tolist(), strict=True)), split, sampling)
    by_class, starts, _ = grouped(class_of)
    if times is not None:
        by_class = np.lexsort((times, class_of))
    parts = {**split.classes, _BOTH: [*split.classes["val"], *split.classes["test"]]}
    pools = {part: _Pool(names, own, split.family_of, group_of) for part, own in parts.items()}
    inputs, digest = examples.load()
    is_array = isinstance(inputs, np.ndarray)
    if rotate and not (is_array and inputs.ndim > 2 and inputs.shape[1] == inputs.shape[2]):
        raise InputError(f"Only square images can be rotated, not {described_shapes(inputs)}.")
    sampling.augmentation.check(inputs)
    orientations = 4 if rotate else 1

    def choose(addresses: Addresses) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each episode's group, its `[ways]` families, and which of those ways it uses."""
        pool, ways = pools[addresses.split], sampling.size(addresses.training).ways
        group = (len(pool.group_sizes) * addresses.uniform("group")).astype(int)
        within = distinct(addresses.uniform("classes", ways), pool.group_sizes[group])
        is_used = np.ones(within.shape, bool)
        if fewest := sampling.min_ways:
            choices = np.minimum(pool.group_sizes[group, None], ways) - fewest + 1
            is_used = np.arange(ways) < fewest + (choices * addresses.uniform("ways", 1)).astype(
                int
            )
        return (
            group,
            pool.group_starts[group, None] + np.where(is_used, within, within[:, :1]),
            is_used,
        )

    def draw(addresses: Addresses) -> Picks:
        pool, (_, chosen, is_used) = pools[addresses.split], choose(addresses)
        ways, tasks = chosen.shape[1], np.arange(len(addresses))[:, None]
        within = (pool.family_sizes[chosen] * addresses.uniform("namesakes", ways)).astype(int)
        picks = pool.by_family[pool.family_starts[chosen] + within]
        classes = pool.classes[picks]
        turns = (orientations * addresses.uniform("turns", ways)).astype(np.int32)

        def shuffled(name: str, part: tuple) -> tuple[np.ndarray, tuple]:
            """Shuffles the rows. In the order of their labels, a model could go by their places."""
            order = addresses.uniform(f"{name} order", part[0].shape[1]).argsort()
            augmentation = sampling.augmentation if addresses.training else Augmentation()
            drawn = part, augmentation.draw(addresses, name, order.shape[1])
            (labels, place, mask), changes = jax.tree.map(lambda x: x[tasks, order], drawn)
            rows = by_class[starts[classes[tasks, labels]] + place].astype(np.int32)
            y = np.where(mask, labels, -1) if is_mask(mask) else labels
            return rows, (y.astype(np.int32), mask, turns[tasks, labels], changes)

        parts = places(
            addresses, sampling, is_used * sizes[classes], int(sizes.max()), times is not None
        )
        support, query = map(shuffled, ("support", "query"), parts)
        numbers = np.where(is_used, picks * orientations + turns, -1).astype(np.int32)
        count = np.full(len(addresses), len(pool.classes) * orientations, np.int32)
        return Picks([support[0], query[0]], ([support[1], query[1]], numbers, count))

    def build(picks: Picks) -> Episode:
        def labelled(x: Any, rest: tuple) -> Examples:
            labels, mask, turns, changes = rest
            x = sampling.augmentation.apply(turned(x, turns) if rotate else x, changes)
            return Examples(x, labels, mask)

        numbered = Episode(None, None, None, None, *picks.rest[1:])
        return with_examples(numbered, *map(labelled, picks.rows, picks.rest[0]))

    def drawn_on(addresses: Addresses) -> np.ndarray:
        group, chosen, _ = choose(addresses)
        return group[:, None] if group_of else chosen

    held_out = HeldOut("tasks", drawn_on) if group_of else HeldOut("classes", drawn_on, _BOTH)
    division = json.dumps([digest, {part: pools[part].classes.tolist() for part in SPLITS}])
    return Source(
        name=name,
        sample=Indexed(inputs, draw, build),
        thread_safe=True,
        seed=seed,
        split_name=split.name,
        digest=hashlib.sha256(division.encode() + class_of.astype("<i8").tobytes()).hexdigest(),
        settings={"sampling": sampling, "rotate": rotate},
        format=examples.format,
        members=split.classes,
        held_out=None if published else held_out,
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
        kinds = len(families(classes, split.family_of))
        _check_size(where, counts, kinds, sampling.least(training=False), "")
        if part == "train":
            _check_size(where, counts, kinds, sampling.least(training=True), "TRAIN_")


def _check_size(where: str, counts: Mapping[str, int], kinds: int, size: Size, prefix: str) -> None:
    ways, shots, queries = size
    if kinds < ways:
        raise InputError(
            f"{prefix}WAYS is {ways}, but {where} has only {kinds} classes. Lower {prefix}WAYS."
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
        uses = [sampling.least(False), sampling.least(training=part == "train")]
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
    return split._replace(classes=kept), lines


def without_copies(inputs: PyTree, names: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    """The distinct names, less any whose examples are another's again, and `Source.contents`."""
    distinct, group_of = np.unique(names, return_inverse=True)
    copies = repeated(contents := group_contents(row_hashes(inputs), distinct, group_of))
    report_left_out([f"{name}: a copy of {original}" for name, original in copies.items()])
    return np.setdiff1d(distinct, list(copies)), contents
