"""Reads a trained model's files, from an export or from a run directory."""

import ast
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath

from distmeta.core.errors import InputError, some
from distmeta.storage.files import files_below, resolve

FORMAT = 1
MANIFEST, WEIGHTS, CONFIG, BACKBONE = "model.json", "model.safetensors", "config.gin", "backbone"


_KIND_BY_KEY = {"set_transformer": "graph"} | {x: x for x in ("subspace", "rule", "optimizer")}


class Stored(NamedTuple):
    path: epath.Path
    arrays: dict[str, np.ndarray]  # By their names in a checkpoint, which all begin with "meta.".
    step: int
    record: dict[str, Any]  # Of the data, and what the learner asked to have saved.

    @property
    def kind(self) -> str:
        """As `Prediction` has it. In the first release, only the keys of the record told."""
        kinds = (kind for key, kind in _KIND_BY_KEY.items() if key in self.record)
        return self.record.get("kind") or next(kinds, "answers")

    @property
    def params(self) -> dict[str, Any]:
        """The meta-parameters, if they are nested dicts."""
        from flax.traverse_util import unflatten_dict

        return unflatten_dict(self.arrays, ".")["meta"]["params"]


def read(where: epath.PathLike) -> Stored:
    """A run directory gives the checkpoint that validated best."""
    path = resolve(where)
    if (path / MANIFEST).exists():
        return _export(path)
    if not (path / "data.json").exists():
        raise InputError(f"{path} is neither a run directory nor an export.")
    from distmeta.storage.checkpoints import Checkpoints  # Orbax is slow to import.

    if (best := Checkpoints(path).best()) is None:
        raise InputError(f"{path} has no intact checkpoint yet. Train it first.")
    arrays = {name: x for name, x in best[1].arrays.items() if name.startswith("meta.")}
    record = json.loads((path / "data.json").read_bytes())
    return Stored(
        path, arrays, best[0], record | {"signature": Checkpoints(path).signature(best[0])}
    )


def reads(where: epath.PathLike, file: Path) -> bool:
    """Whether a file is, or lies in, one that the model's run was configured to read."""
    own = {_place(path) for path in (file.resolve(), *file.resolve().parents)}
    path = resolve(where)
    if not (path / MANIFEST).exists():
        return not own.isdisjoint(places(path))
    return not own.isdisjoint(_export(path).record.get("places", ()))


def places(run: epath.Path) -> list[str]:
    """Digests of the paths that a run's config names, which an export must not give away."""
    text = (run / CONFIG).read_text() if (run / CONFIG).exists() else ""
    # Gin wraps a long value over several lines.
    values = re.findall(r"""(?m)^(?:DATA_PATH|\S+\.path) = \\?\s*(\(?['"].*(?:\n +.*)*)""", text)
    paths = [ast.literal_eval(f"({value})") for value in values]
    return sorted({_place(Path(os.path.expanduser(x)).resolve()) for x in paths})


def _place(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def file_digests(export: epath.Path) -> dict[str, str]:
    """The digests of an export's config and code."""
    code = files_below(export / "code") if (export / "code").is_dir() else []
    files = [export / CONFIG, *(file for file in code if file.suffix == ".py")]
    return {
        str(file.relative_to(export)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
        if file.exists()
    }


def digest(weights: bytes, record: dict[str, Any]) -> str:
    return hashlib.sha256(weights + json.dumps(record, sort_keys=True).encode()).hexdigest()


def _export(path: epath.Path) -> Stored:
    damaged = InputError(f"The export {path} is damaged or incomplete. Copy or export it again.")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = manifest["format"]
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if version > FORMAT:
        raise InputError(f"{path} has export format {version}. Upgrade distmeta to open it.")
    weights = (path / WEIGHTS).read_bytes() if (path / WEIGHTS).exists() else b""
    if digest(weights, manifest.get("data")) != manifest.get("sha256"):
        raise damaged
    if (listed := manifest["data"].get("files")) is not None and listed != (
        found := file_digests(path)
    ):
        names = sorted({name for name, _ in listed.items() ^ found.items()})
        raise InputError(
            f"The export {path} is damaged or was edited, in {some(names)}. Export it again."
        )
    return Stored(path, safetensors.numpy.load(weights), manifest["step"], manifest["data"])
