"""Fetches data into the cache: a published set from its origin, or the user's from a bucket."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from distmeta.core.errors import DistmetaError, InputError
from distmeta.storage.cache import build_once, cache_path
from distmeta.storage.files import bucket_client, storage_errors

log = logging.getLogger(__name__)

_RETRIES = 5  # After 1 s, 2 s and so on.
_HEADERS = {"User-Agent": "distmeta"}  # Zenodo refuses Python's own.


class Remote(NamedTuple):
    url: str
    digest: str  # "sha256:..." or "md5:..."


def download(name: str, files: Mapping[str, Remote]) -> Path:
    """The folder that holds the files under their relative paths, fetching those it lacks."""
    folder = cache_path("downloads", name)
    for relative, remote in files.items():
        if (folder / relative).exists():
            continue
        import pooch  # Slow to import, and most runs download nothing.

        origin = pooch.Pooch(
            folder, "", {relative: remote.digest}, {relative: remote.url}, _RETRIES
        )
        try:
            origin.fetch(relative, downloader=pooch.HTTPDownloader(headers=_HEADERS, timeout=60))
        except (OSError, ValueError) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            listing = "".join(f"\n  {path}  from  {file.url}" for path, file in files.items())
            # A launcher gives up on wrong input, and only a file that is gone will not mend.
            raise (InputError if status in (404, 410) else DistmetaError)(
                f"Could not download {remote.url} ({f'HTTP {status}' if status else cause}). Put "
                f"these files in {folder}, or in any folder that you then pass as --data:{listing}"
            ) from None
    return folder


def copy_of(address: str) -> Path:
    """A file or folder on gs://, which is fetched again only if its content has changed."""
    client, root = bucket_client(address), PurePosixPath(address.removeprefix("gs://"))
    with storage_errors(address):
        listed = client.find(str(root), detail=True)
    # A name that ends in a slash only marks a folder.
    objects = {PurePosixPath(name): x for name, x in listed.items() if not name.endswith("/")}
    if not objects:
        raise InputError(f"The data path {address} does not exist.")
    if outside := [name for name in objects if ".." in name.parts]:
        raise InputError(f"{address} has an object that points outside it: {outside[0]}.")
    versions = sorted((str(name), x["size"], x["crc32c"]) for name, x in objects.items())

    def fetch(folder: Path) -> None:
        size = sum(x["size"] for x in objects.values())
        log.info("Fetching %s, of %.1f MB.", address, size / 1e6)
        targets = [str(folder / name.relative_to(root.parent)) for name in objects]
        with storage_errors(address):
            client.get(list(map(str, objects)), targets)

    digest = hashlib.sha256(repr([root, versions]).encode()).hexdigest()
    return build_once(cache_path("buckets", digest[:32]), fetch) / root.name
