"""The cache of downloads, decoded data and compiled programs. All of it can be deleted."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs


def cache_path(*parts: str) -> Path:
    root = os.environ.get("DISTMETA_CACHE") or platformdirs.user_cache_path("distmeta")
    return Path(root, *parts).absolute()


def build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Has `build` fill the folder unless it exists. It appears whole or not at all.

    Processes that share the disk wait for the first one to finish.
    """
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not folder.exists():
                partial = Path(f"{folder}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                build(partial)
                partial.rename(folder)
    return folder
