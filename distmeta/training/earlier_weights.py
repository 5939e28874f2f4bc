"""Starts all or part of a model from the weights of another run."""

import json
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from distmeta.core.errors import InputError, some
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.core.named_arrays import named_arrays
from distmeta.core.source import Source
from distmeta.core.trees import Path, layers, picked
from distmeta.core.warm_start import WarmStart
from distmeta.data.episodes import leaks
from distmeta.data.record import saved_format
from distmeta.storage import stored

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    arrays: dict[str, np.ndarray]  # By their names in this run's checkpoints.
    report: dict[str, list[str]]  # The weights that were "loaded", "missing" and "unused".
    used: leaks.Used  # The classes or tasks that they have met.


def read(start: WarmStart, like: Meta, learner: Learner, data: Source) -> Loaded | None:
    """The arrays to put in place of those of `like`, which need only have shapes."""
    if start.path is None:
        return None
    model = stored.read(start.path)
    used = leaks.recorded(model.record)
    used = leaks.without_names(used) if start.unrelated_names else used
    _compare_data(model.record, used, data)
    like = Meta(like.params, learner.transfer.shared(like.shared))
    own = {name: x for name, x in named_arrays(like, "meta.").items() if x.size}
    targets = {path: (name, own[name]) for path, name in _by_path(own).items()}
    source = _renamed(start, {p: model.arrays[name] for p, name in _by_path(model.arrays).items()})
    wanted = set(targets) if start.only is None else picked("WarmStart.only", start.only, targets)
    wanted -= picked("WarmStart.skip", start.skip, targets)
    found, missing = wanted & source.keys(), wanted - source.keys()
    if not found or (missing and start.only is not None):
        raise InputError(
            f"{start.path} has no {some(_names(missing))}. Its layers are {layers(source)}. "
            "WarmStart.rename can match them up."
        )
    for path in sorted(found):
        if (old := source[path].shape) != (new := targets[path][1].shape):
            raise InputError(
                f"{'/'.join(path)} is {list(old)} in {start.path}, but {list(new)} here. To "
                f"""start it afresh, add -p 'WarmStart.skip=["{layers([path])}"]'."""
            )
    _check_rows(model.record, data, learner, found)
    report = {
        "loaded": _names(found),
        "missing": _names(targets.keys() - found),
        "unused": _names(source.keys() - found),
    }
    for what, names in report.items():
        log.info("Warm start, %d %s: %s", len(names), what, some(names, 8) or "none")
    arrays = {targets[path][0]: source[path].astype(targets[path][1].dtype) for path in found}
    return Loaded(arrays, report, used)


def _renamed(start: WarmStart, arrays: dict[Path, np.ndarray]) -> dict[Path, np.ndarray]:
    moved: dict[Path, Path] = {}
    for old, new in sorted(start.rename.items(), key=lambda pair: -len(pair[0].strip("/"))):
        prefix, other = (tuple(filter(None, name.split("/"))) for name in (old, new))
        if not (paths := [path for path in arrays if path[: len(prefix)] == prefix]):
            raise InputError(
                f"WarmStart.rename has {old!r}, but no name in {start.path} begins so. Its "
                f"layers are {layers(arrays)}."
            )
        moved = {path: other + path[len(prefix) :] for path in paths} | moved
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


def _check_rows(record: dict[str, Any], data: Source, learner: Learner, loaded: set[Path]) -> None:
    for items, names in learner.transfer.rows_of.items():
        arrays = sorted(path for path in loaded if path[-1] in names)
        if arrays and record.get(items) not in (None, data.record.get(items)):
            skip = json.dumps(sorted({path[0] for path in arrays}))
            raise InputError(
                f"WARM_START has other {items} than this data, so {layers(arrays)} would go to the "
                f"wrong ones. Add -p 'WarmStart.skip={skip}'."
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
