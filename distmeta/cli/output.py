"""The file that a command's --out names."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from distmeta.core.errors import InputError
from distmeta.storage.cache import cache_path


def checked_path(name: str, suffix: str) -> Path:
    """Refuses, before any work is done, a path that is likely to be some other file's."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"--out must name a {suffix} file, but is {name}.")
    return path


def check_replaceable(path: Path, is_ours: Callable[[bytes], bool], what: str) -> None:
    if path.exists() and (content := path.read_bytes()) and not is_ours(content):
        raise InputError(f"--out would overwrite {path}, which is not {what}. Choose another name.")


def receipt(content: bytes) -> Path:
    """An empty file in the cache that says distmeta wrote this, and nobody has corrected it."""
    return cache_path("written", hashlib.sha256(content).hexdigest()[:32])


def write(path: Path, text: str) -> None:
    from distmeta.storage.files import resolve, write_whole

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(resolve(path), text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error}") from None
