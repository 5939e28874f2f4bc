"""Starts all or part of a model from the weights of another run."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distmeta.checks import check_fields
from distmeta.data.record import saved_format
from distmeta.data.source import Source
from distmeta.errors import InputError, some
from distmeta.learner import Meta
from distmeta.named_arrays import named_arrays
from distmeta.names import Path, layers, picked
from distmeta.serving import stored

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    arrays: dict[str, np.ndarray]  # By their names in this run's checkpoints.
    report: dict[str, list[str]]  # The weights that were "loaded", "missing" and "unused".


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """Names are like "block_0/kernel". A run's own checkpoint always comes first.

    Attributes:
      path: An export, or a run directory, which gives its best checkpoint. None loads nothing.
      only: Patterns of the weights to load, all of which must be there. By default, any that are.
      skip: Patterns of the weights that start afresh.
      rename: From the start of a name there to the start of its name here. Either may be "".
    """

    path: str | os.PathLike | None = None
    only: Sequence[str] | None = None
    skip: Sequence[str] = ()
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.path is None and (self.only is not None or self.skip or self.rename):
            raise InputError("WarmStart picks weights, but has no path. Set WARM_START.")

    def read(self, like: Meta, data: Source) -> Loaded | None:
        """The arrays to put in place of those of `like`, which need only have shapes."""
        if self.path is None:
            return None
        model = stored.read(self.path)
        _compare_data(model.record, data)
        source = self._renamed({_path(name): x for name, x in model.arrays.items()})
        targets = {_path(k): (k, x) for k, x in named_arrays(like, "meta.").items() if x.size}
        wanted = set(targets) if self.only is None else picked("WarmStart.only", self.only, targets)
        wanted -= picked("WarmStart.skip", self.skip, targets)
        found, missing = wanted & source.keys(), wanted - source.keys()
        if not found or (missing and self.only is not None):
            raise InputError(
                f"{self.path} has no {some(_names(missing))}. Its layers are {layers(source)}. "
                "WarmStart.rename can match them up."
            )
        for path in sorted(found):
            if (old := source[path].shape) != (new := targets[path][1].shape):
                raise InputError(
                    f"{'/'.join(path)} is {list(old)} in {self.path}, but {list(new)} here. To "
                    f"""start it afresh, add -p 'WarmStart.skip=["{layers([path])}"]'."""
                )
        report = {
            "loaded": _names(found),
            "missing": _names(targets.keys() - found),
            "unused": _names(source.keys() - found),
        }
        for what, names in report.items():
            log.info("Warm start, %d %s: %s", len(names), what, some(names, 8) or "none")
        return Loaded({targets[path][0]: source[path] for path in found}, report)

    def _renamed(self, arrays: dict[Path, np.ndarray]) -> dict[Path, np.ndarray]:
        moved: dict[Path, Path] = {}
        for old, new in self.rename.items():
            start, other = (tuple(filter(None, name.split("/"))) for name in (old, new))
            if not (paths := [path for path in arrays if path[: len(start)] == start]):
                raise InputError(
                    f"WarmStart.rename has {old!r}, but no name in {self.path} begins so. Its "
                    f"layers are {layers(arrays)}."
                )
            moved = {path: other + path[len(start) :] for path in paths} | moved
        kept = {path: x for path, x in arrays.items() if path not in moved}
        return kept | {new: arrays[old] for old, new in moved.items()}


def _compare_data(record: dict[str, Any], data: Source) -> None:
    old, new = (
        [column.name for column in getattr(format, "features", ())]
        for format in (saved_format(record), data.format)
    )
    if old and new and old != new:
        raise InputError(
            f"WARM_START has the columns {some(old, 20)}, and this table {some(new, 20)}."
        )
    trained = set((record.get("members") or {}).get("train", ()))
    if seen := sorted(trained.intersection((data.members or {}).get("test", ()))):
        log.warning(
            "WARM_START was trained on %s. If those are the test's classes or tasks of the same "
            "names, its score is too high.", some(seen),
        )  # fmt: skip


def _path(name: str) -> Path:
    """A layer's weights and its running averages go by the layer's name, as in the model."""
    parts = name.split(".")[2:]
    return tuple(parts[1:] if parts[:1] == ["model"] else parts or [name])


def _names(paths: set[Path]) -> list[str]:
    return sorted(map("/".join, paths))
