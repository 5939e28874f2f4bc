"""Lists the files at a path, whether they lie in folders or in zip archives."""

import functools
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from distmeta.errors import InputError

DataPath = str | os.PathLike | None


class File(NamedTuple):
    parts: tuple[str, ...]  # Its path, by component. An archive counts as a folder.
    version: tuple[int, int]  # Changes when the content does.
    read: Callable[[], bytes]

    def __str__(self) -> str:
        return str(PurePosixPath(*self.parts))

    def text(self) -> str:
        try:
            return self.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{self} is not UTF-8 text. Save it as UTF-8.") from None


def existing(path: str | os.PathLike) -> Path:
    if not (found := Path(path).expanduser().absolute()).exists():
        raise InputError(f"The data path {path} does not exist. Check --data.")
    return found


def list_files(path: Path, open_archive: Callable[[str], bool]) -> Iterator[File]:
    """Every visible file at or below `path`, looking into the archives whose name is accepted."""
    if path.is_dir():
        for child in sorted(path.iterdir()):
            if _visible(child.name):
                yield from list_files(child, open_archive)
    elif path.suffix.lower() == ".zip":
        if open_archive(path.name):
            yield from _archived(path)
    elif path.is_file():
        status = path.stat()
        yield File(path.parts, (status.st_size, status.st_mtime_ns), path.read_bytes)


def _archived(path: Path) -> Iterator[File]:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise InputError(
            f"{path} ({path.stat().st_size:,} bytes) is not a whole zip archive. Get it again."
        ) from None
    for entry in archive.infolist():
        parts = entry.filename.split("/")
        if not entry.is_dir() and all(map(_visible, parts)):
            read = functools.partial(archive.read, entry)
            yield File((*path.parts, *parts), (entry.file_size, entry.CRC), read)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
