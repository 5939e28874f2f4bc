"""Episodes from windows of a signal, such as EEG."""

import collections
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from distmeta.core.checks import Seed, checked
from distmeta.core.errors import InputError
from distmeta.core.source import Source
from distmeta.data.episodes.array_format import ArrayFormat, as_names, read_arrays
from distmeta.data.episodes.classes import (
    ClassExamples,
    class_episodes,
    without_copies,
    without_small_classes,
)
from distmeta.data.episodes.rows import digest_of
from distmeta.data.episodes.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.episodes.splits import ClassSplit, Shares, split_by_seed
from distmeta.data.files.listing import DataPath, report_left_out
from distmeta.data.files.spelling import one_spelling

log = logging.getLogger(__name__)

_JOIN = " / "  # Between a task's name and a class's.


@checked
def signals(
    path: DataPath = None,
    sampling: Sampling = FIVE_WAY_ONE_SHOT,
    channels_first: bool | None = None,
    shares: Shares = (0.6, 0.2, 0.2),
    seed: Seed = 0,
    ordered: bool = True,
) -> Source:
    """Classifies windows. Each channel is standardised by the training windows.

    Args:
      path: An `.npz` file with the windows as `x`, and their classes as `y`. If it also has `task`,
        such as each window's subject, an episode stays within a task, and whole tasks are held
        out. Otherwise whole classes are.
      sampling: The size of episodes.
      channels_first: Whether `x` is `[windows, channels, time]` and not `[windows, time,
        channels]`. By default, the longer of the two axes is time.
      shares: The proportions for training, validation and test.
      seed: Fixes the split and the evaluation episodes.
      ordered: A class's support windows come before its queries, by the array `time` or else by
        their place in the file. Neighbouring windows are alike, so False flatters a model.
    """
    if path is None:
        raise InputError("Pass --data with an .npz file that holds windows as x and labels as y.")
    x, y, tasks, times = read_arrays(path, padded=True)
    assert y is not None
    layout = ArrayFormat(
        channels_first=x.shape[1:2] < x.shape[2:] if channels_first is None else channels_first
    )
    labels, windows = as_names(y), layout.windows(x)
    if tasks is None and (count := len(np.unique(labels))) < 3 * sampling.least(False).ways:
        raise InputError(
            f"{path} has {count} classes, too few to hold some out at WAYS={sampling.ways}. Add an "
            "array `task` with each window's subject or session, and those are held out."
        )
    if tasks is None:
        kept, contents = without_copies(x, labels)
        held_out = split = split_by_seed(kept, shares, seed, at_least=2)
    else:
        spelled, task_of = np.unique(as_names(tasks), return_inverse=True)
        usual = one_spelling(spelled.tolist())
        tasks = np.array([usual.get(name, name) for name in spelled.tolist()])[task_of]
        kept, contents = without_copies(x, tasks)
        held_out = split_by_seed(kept, shares, seed, at_least=1)
        labels = np.char.add(np.char.add(tasks, _JOIN), labels)
        names = np.unique(labels).tolist()
        parts = {part: set(members) for part, members in held_out.classes.items()}
        split = ClassSplit(
            held_out.name, {p: [n for n in names if _task_of(n) in parts[p]] for p in parts}
        )
    split, left_out = without_small_classes(labels, split, sampling)
    report_left_out(left_out)
    if tasks is not None:
        split = _without_narrow_tasks(split, sampling)

    training = windows[np.isin(labels, split.classes["train"])]
    log.info("Windows: %s of %d samples in %d channels.", f"{len(x):,}", *training.shape[1:])
    is_sample = ~np.isnan(training) if np.isnan(windows).any() else True
    mean, scale = (f(training, (0, 1), float, where=is_sample) for f in (np.mean, np.std))
    fitted = dataclasses.replace(layout, mean=mean.tolist(), scale=(scale + (scale == 0)).tolist())

    # An array of another length is the time within a window.
    is_timed = times is not None and times.shape[:1] == x.shape[:1]
    order = times.reshape(len(x), -1)[:, 0] if times is not None and is_timed else np.arange(len(x))
    if ordered and order.dtype.kind not in "iufMm":
        raise InputError(f"The times in {path} must be numbers or datetime64, not {order.dtype}.")

    def source_of(format: ArrayFormat, ordered: bool) -> Source:
        inputs = format.inputs(x)
        examples = ClassExamples(labels, lambda: (inputs, digest_of(inputs)), format)
        source = class_episodes(
            "signals",
            examples,
            split,
            sampling,
            group_of=_task_of if tasks is not None else None,
            times=order if ordered else None,
            seed=seed,
        )
        forecast = ("time" if is_timed else "the file's order") if ordered else None
        return dataclasses.replace(
            source,
            settings={**source.settings, "ordered": ordered},
            record={"forecast": forecast},
            read_as=read_as,
            members=held_out.classes,
            contents=contents,
        )

    def read_as(record: Mapping[str, Any]) -> Source:
        saved = ArrayFormat.saved(record)
        if channels_first is not None:
            saved = dataclasses.replace(saved, channels_first=channels_first)
        return source_of(saved, ordered and record.get("forecast") is not None)

    return source_of(fitted, ordered)


def _task_of(label: str) -> str:
    return label.partition(_JOIN)[0]


def _without_narrow_tasks(split: ClassSplit, sampling: Sampling) -> ClassSplit:
    kept = {}
    for part, labels in split.classes.items():
        ways = max(sampling.least(False).ways, sampling.least(training=part == "train").ways)
        counts = collections.Counter(map(_task_of, labels))
        kept[part] = [label for label in labels if counts[_task_of(label)] >= ways]
        if not kept[part]:
            raise InputError(
                f"WAYS is {ways}, but no task of the {part} split has more than "
                f"{max(counts.values())} classes with enough windows. Lower WAYS or SHOTS."
            )
        report_left_out(
            [f"the task {t}: under {ways} classes" for t, n in counts.items() if n < ways]
        )
    return ClassSplit(split.name, kept)
