"""Starts all or part of a model from the weights of another run."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distmeta.checks import check_fields
from distmeta.data import leaks
from distmeta.data.record import saved_format
from distmeta.data.source import Source
from distmeta.errors import InputError, some
from distmeta.learner import Learner, Meta
from distmeta.named_arrays import named_arrays
from distmeta.names import Path, layers, picked
from distmeta.serving import stored

log = logging.getLogger(__name__)

_TABLES = "node", "context"  # With a row for each node of a graph.


class Loaded(NamedTuple):
    arrays: dict[str, np.ndarray]  # By their names in this run's checkpoints.
    report: dict[str, list[str]]  # The weights that were "loaded", "missing" and "unused".
    used: leaks.Used  # The classes or tasks that they have met.


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """Names are like "block_0/kernel". A run's own checkpoint always comes first.

    Attributes:
      path: An export, or a run directory, which gives its best checkpoint. None loads nothing.
      only: Patterns of the weights to load, all of which must be there. By default, any that are.
      skip: Patterns of the weights that start afresh.
      rename: From the start of a name there to the start of its name here. Either may be "".
        The longest start that fits a name counts.
      unrelated_names: That run's classes or tasks are not those of the same names in this one.
    """

    path: str | os.PathLike | None = None
    only: Sequence[str] | None = None
    skip: Sequence[str] = ()
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unrelated_names: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        if self.path is None and (self.only is not None or self.skip or self.rename):
            raise InputError("WarmStart picks weights, but has no path. Set WARM_START.")

    def read(self, like: Meta, learner: Learner, data: Source) -> Loaded | None:
        """The arrays to put in place of those of `like`, which need only have shapes."""
        if self.path is None:
            return None
        model = stored.read(self.path)
        used = leaks.recorded(model.record)
        used = leaks.without_names(used) if self.unrelated_names else used
        _compare_data(model.record, used, data)
        like = like if learner.warm_shared else Meta(like.params)
        own = {name: x for name, x in named_arrays(like, "meta.").items() if x.size}
        targets = {path: (name, own[name]) for path, name in _by_path(own).items()}
        source = self._renamed(
            {p: model.arrays[name] for p, name in _by_path(model.arrays).items()}
        )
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
        _check_nodes(model.record, data, {path: source[path] for path in found})
        report = {
            "loaded": _names(found),
            "missing": _names(targets.keys() - found),
            "unused": _names(source.keys() - found),
        }
        for what, names in report.items():
            log.info("Warm start, %d %s: %s", len(names), what, some(names, 8) or "none")
        arrays = {targets[path][0]: source[path].astype(targets[path][1].dtype) for path in found}
        return Loaded(arrays, report, used)

    def _renamed(self, arrays: dict[Path, np.ndarray]) -> dict[Path, np.ndarray]:
        moved: dict[Path, Path] = {}
        for old, new in sorted(self.rename.items(), key=lambda pair: -len(pair[0].strip("/"))):
            start, other = (tuple(filter(None, name.split("/"))) for name in (old, new))
            if not (paths := [path for path in arrays if path[: len(start)] == start]):
                raise InputError(
                    f"WarmStart.rename has {old!r}, but no name in {self.path} begins so. Its "
                    f"layers are {layers(arrays)}."
                )
            moved = {path: other + path[len(start) :] for path in paths} | moved
        origins: dict[Path, Path] = {}
        for path in arrays:
            if (first := origins.setdefault(moved.get(path, path), path)) != path:
                raise InputError(
                    f"WarmStart.rename gives {' and '.join(_names({first, path}))} one name. Move "
                    'the one that you do not want aside, as in {"head": "unwanted"}.'
                )
        return {path: arrays[origin] for path, origin in origins.items()}


def _compare_data(record: dict[str, Any], used: leaks.Used, data: Source) -> None:
    old, new = (
        [column.name for column in getattr(format, "features", ())]
        for format in (saved_format(record), data.format)
    )
    if old and new and old != new:
        raise InputError(
            f"WARM_START has the columns {some(old, 20)}, and this table {some(new, 20)}."
        )
    if seen := leaks.seen(used, data, "test"):
        raise InputError(
            f"WARM_START has trained or validated on {some(seen)}, which this run would test on. "
            "Give both the same split. If these only share their names with that run's, add "
            "-p WarmStart.unrelated_names=True."
        )


def _check_nodes(record: dict[str, Any], data: Source, loaded: dict[Path, np.ndarray]) -> None:
    if (nodes := record.get("nodes")) and nodes != data.record.get("nodes"):
        tables = [path for path, x in loaded.items() if x.ndim == 2 and path[-1] in _TABLES]
        if tables:
            raise InputError(
                f"WARM_START has other nodes than this graph, so {layers(tables)} would go to the "
                """wrong ones. Add -p 'WarmStart.only=["transformer"]'."""
            )


def _by_path(names: Iterable[str]) -> dict[Path, str]:
    """A layer's weights and its running averages go by the layer's name, as in the model."""
    found: dict[Path, str] = {}
    for name in sorted(names, key=lambda name: not name.startswith("meta.params.model.")):
        parts = name.split(".")[2:]
        path = tuple(parts[1:] if parts[:1] == ["model"] else parts or [name])
        # A method's own weights, such as finetune's classifier, give way to a layer of their name.
        found[("learner", *path) if path in found else path] = name
    return found


def _names(paths: set[Path]) -> list[str]:
    return sorted(map("/".join, paths))
