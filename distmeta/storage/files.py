"""Small files of a run directory, which may lie on a disk or in an object store."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import simplejson
from etils import epath
from etils.epath import backend

from distmeta.core.errors import InputError


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve(path: epath.PathLike) -> epath.Path:
    """The path of a run directory, ready to use."""
    if not os.fspath(path):
        raise InputError("The path of the run directory is empty.")
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))  # Orbax insists on that.
    if not os.fspath(path).startswith("gs://"):
        raise InputError(f"A run directory must be on a disk or on gs://, but is {path}.")
    # Other hosts and Orbax write here too, so a remembered listing would be out of date.
    listings = backend.fsspec_backend.fs(path).dircache
    listings.use_listings_cache = False
    listings.clear()
    return epath.Path(path)


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """Replaces a file in one step, so that a crash leaves the old content or the new."""
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        path.write_bytes(data)
        return
    partial = path.with_name(f".{path.name}.partial")
    with open(partial, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def files_below(folder: epath.Path) -> Iterator[epath.Path]:
    for child in folder.iterdir():
        yield from files_below(child) if child.is_dir() else [child]


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    return (
        simplejson.dumps(
            value, ignore_nan=True, indent=indent, default=lambda x: np.asarray(x).tolist()
        )
        + "\n"
    )


def read_lines(path: epath.Path) -> list[dict[str, Any]]:
    """The objects of a JSON Lines file, less any line that a crash cut short."""
    objects = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            objects.append(json.loads(line))
        except ValueError:
            continue
    return objects
