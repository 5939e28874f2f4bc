"""Writes a trained model into a folder that needs nothing else."""

import importlib.metadata
import logging
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from etils import epath

from distmeta.core.errors import InputError
from distmeta.data.episodes import leaks
from distmeta.serving.loading import backbone_of, load
from distmeta.storage import stored
from distmeta.storage.files import to_json

log = logging.getLogger(__name__)


def export(workdir: epath.PathLike, out: str | os.PathLike) -> None:
    """Exports the checkpoint that validated best. `out` appears whole or not at all."""
    target = Path(out).expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already. Remove it, or export to another folder.")
    model = stored.read(workdir)
    if model.record["digests"] and (model.path / stored.CONFIG).exists():
        load(workdir)  # That refuses a learned inner optimizer which has changed since.
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            _write(model, Path(scratch, "export"))
            Path(scratch, "export").replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error}") from None
    if (target / "code").exists() and model.kind != "optimizer":
        try:
            load(target)
        except InputError as error:
            log.warning(
                "The export needs a file that your code reads. Put it into %s. %s",
                target / "code",
                error.message,
            )


def _write(model: stored.Stored, folder: Path) -> None:
    folder.mkdir()
    # The names of the classes, patients or devices that it was trained on are not the model's.
    record = {name: value for name, value in model.record.items() if name != "members"}
    record |= {"kind": model.kind, "used": leaks.recorded(model.record)}
    record.setdefault("places", stored.places(model.path))
    if backbone := backbone_of(model):
        (folder / stored.BACKBONE).mkdir()
        for name, file in backbone.files.items():
            shutil.copyfile(file, folder / stored.BACKBONE / name)
    if (model.path / stored.CONFIG).exists():
        from distmeta.config.portable import learned_optimizers, portable_config

        config = portable_config(model.path / stored.CONFIG, folder)
        (folder / stored.CONFIG).write_bytes(config.encode())
        for name, place in learned_optimizers(model.path / stored.CONFIG).items():
            _write(stored.read(place), folder / name)
    record["files"] = stored.file_digests(epath.Path(folder))
    weights = safetensors.numpy.save({k: np.array(x, order="C") for k, x in model.arrays.items()})
    (folder / stored.WEIGHTS).write_bytes(weights)
    manifest = {
        "format": stored.FORMAT,
        "distmeta": importlib.metadata.version("distmeta"),
        "step": model.step,
        "sha256": stored.digest(weights, record),
        "data": record,
    }
    (folder / stored.MANIFEST).write_text(to_json(manifest, indent=2))
