"""Lists the files at a path, whether they lie in folders or in zip archives."""

import functools
import logging
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from distmeta.core.errors import InputError
from distmeta.data.files.downloads import copy_of
from distmeta.storage.files import is_remote

log = logging.getLogger(__name__)

DataPath = str | os.PathLike | None

MAX_ARCHIVE_BYTES = 2 * 10**12  # Unpacked. That is more than all of ImageNet-21k.
MAX_FILE_BYTES = 2 * 10**9

_SYSTEM_FILES = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini"})


class File(NamedTuple):
    parts: tuple[str, ...]  # Its path, by component. An archive counts as a folder.
    version: tuple[int, ...]  # Its size, and numbers that change when the content does.
    load: Callable[[], bytes]

    def __str__(self) -> str:
        return str(PurePosixPath(*self.parts))

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.parts[-1])[1].lower()

    def read(self) -> bytes:
        if self.version[0] > MAX_FILE_BYTES:
            raise InputError(f"{self} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        return self.load()

    def text(self) -> str:
        try:
            return self.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{self} is not UTF-8 text. Save it as UTF-8.") from None


def existing(path: str | os.PathLike) -> Path:
    """The path on this machine. One on gs:// is fetched into the cache."""
    if is_remote(path):
        return copy_of(os.fspath(path))
    if not (found := Path(os.path.abspath(os.path.expanduser(path)))).exists():
        raise InputError(f"The data path {path} does not exist.")
    return found


def list_files(path: Path, open_archive: Callable[[str], bool]) -> Iterator[File]:
    """Every visible file at or below `path`, looking into the archives whose name is accepted."""

    def walk(path: str, parts: tuple[str, ...], above: tuple[str, ...]) -> Iterator[File]:
        if not os.path.isdir(path):
            if path.lower().endswith(".zip") and open_archive(parts[-1]):
                yield from _archived(Path(path))
            else:
                yield on_disk(path, parts)
        elif (real := os.path.realpath(path)) not in above:  # A link may lead back up.
            try:
                names = sorted(filter(_visible, os.listdir(path)))
            except OSError as error:
                raise InputError(f"Cannot look into {path}: {error.strerror}.") from None
            for name in names:
                yield from walk(os.path.join(path, name), (*parts, name), (*above, real))

    return walk(str(path), path.parts, ())


def on_disk(path: str, parts: tuple[str, ...]) -> File:
    """The file may be missing, or a broken link. That shows when it is read."""

    def load() -> bytes:
        with open(path, "rb") as file:
            return file.read()

    try:
        status = os.stat(path)
    except OSError:
        return File(parts, (0,), load)
    return File(parts, (status.st_size, status.st_mtime_ns, status.st_ctime_ns), load)


def report_left_out(lines: Sequence[str]) -> None:
    for line in lines:
        log.warning("Left out %s.", line)


def _archived(path: Path) -> Iterator[File]:
    """Entries are read in memory. Nothing is ever written under an entry's name."""
    try:
        try:  # macOS writes names in UTF-8 without saying so.
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise InputError(
            f"{path} ({path.stat().st_size:,} bytes) is not a whole zip archive. Get it again."
        ) from None
    if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_ARCHIVE_BYTES:
        raise InputError(f"{path} unpacks to {size:,} bytes. The limit is {MAX_ARCHIVE_BYTES:,}.")

    def load(entry: zipfile.ZipInfo) -> bytes:
        try:
            with archive.open(entry) as file:
                return file.read(entry.file_size + 1)  # Its true size may be far larger.
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(f"Cannot unpack {entry.filename} of {path}: {error}.") from None

    folder = path.parts
    for entry in archive.infolist():
        name = entry.filename.replace("\\", "/")
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise InputError(f"{path} has an entry that points outside it: {entry.filename}.")
        if not name.endswith("/") and all(map(_visible, parts)):
            version = entry.file_size, entry.CRC
            yield File((*folder, *parts), version, functools.partial(load, entry))


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FILES
