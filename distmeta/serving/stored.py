"""Reads a trained model's files, from an export or from a run directory."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath

from distmeta.errors import InputError
from distmeta.runtime.storage import resolve

FORMAT = 1
MANIFEST, WEIGHTS, CONFIG, BACKBONE = "model.json", "model.safetensors", "config.gin", "backbone"


class Stored(NamedTuple):
    path: epath.Path
    arrays: dict[str, np.ndarray]  # By their names in a checkpoint, which all begin with "meta.".
    step: int
    record: dict[str, Any]  # Of the data, and what the learner asked to have saved.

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
    from distmeta.runtime.checkpoints import Checkpoints  # Orbax is slow to import.

    if (best := Checkpoints(path).best()) is None:
        raise InputError(f"{path} has no intact checkpoint yet. Train it first.")
    arrays = {name: x for name, x in best[1].arrays.items() if name.startswith("meta.")}
    return Stored(path, arrays, best[0], json.loads((path / "data.json").read_bytes()))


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
    return Stored(path, safetensors.numpy.load(weights), manifest["step"], manifest["data"])
