"""Fetches a data set's files from their origin, checked against known digests."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from distmeta.core.errors import InputError
from distmeta.storage.cache import cache_path


class Remote(NamedTuple):
    url: str
    digest: str  # "sha256:..." or "md5:..."


def download(name: str, files: Mapping[str, Remote]) -> Path:
    """The folder that holds the files under their relative paths, fetching those it lacks."""
    folder = cache_path("downloads", name)
    for relative, remote in files.items():
        target = folder / relative
        if target.exists():
            continue
        import pooch  # Slow to import, and most runs download nothing.

        try:
            pooch.retrieve(remote.url, remote.digest, target.name, target.parent)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            listing = "".join(f"\n  {path}  from  {file.url}" for path, file in files.items())
            raise InputError(
                f"Could not download {remote.url} ({cause}). Put these files in {folder}, or in "
                f"any folder that you then pass as --data:{listing}"
            ) from None
    return folder
