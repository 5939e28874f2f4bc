"""The cache of downloads, decoded data and compiled programs. All of it can be deleted."""

import functools
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from distmeta.core.errors import InputError

log = logging.getLogger(__name__)

_SUMS = "checksums.json"
_ADVICE = "Make room there, or set DISTMETA_CACHE to another folder."


def cache_path(*parts: str) -> Path:
    root = os.environ.get("DISTMETA_CACHE") or platformdirs.user_cache_path("distmeta")
    return Path(root, *parts).absolute()


def build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Has `build` fill the folder, unless it is there and every byte is as it was written.

    It appears whole or not at all. Processes that share the disk wait for the first to finish.
    """
    if _is_intact(folder):
        return folder
    partial = Path(f"{folder}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if _is_intact(folder):
                return folder
            if folder.exists():
                log.warning("%s is damaged or outdated. Building it again.", folder)
                shutil.rmtree(folder)
            shutil.rmtree(partial, ignore_errors=True)
            try:
                partial.mkdir()
                build(partial)
                (partial / _SUMS).write_text(json.dumps(_checksums(partial)))
                return partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot fill the cache {cache_path()}: {error}. {_ADVICE}") from None


def check_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The decoded images take {size / 1e6:,.1f} MB, but the disk of the cache "
            f"{cache_path()} has {free / 1e6:,.1f} MB free. {_ADVICE} Or lower IMAGE_SIZE."
        )


def _is_intact(folder: Path) -> bool:
    try:
        return json.loads((folder / _SUMS).read_bytes()) == _checksums(folder)
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, int]:
    def checksum(path: Path) -> int:
        with path.open("rb") as file:
            pieces = iter(functools.partial(file.read, 2**22), b"")
            return functools.reduce(lambda value, piece: zlib.crc32(piece, value), pieces, 0)

    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _SUMS)
    return {str(path.relative_to(folder)): checksum(path) for path in files}
