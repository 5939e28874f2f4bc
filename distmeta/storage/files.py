"""Small files of a run directory, which may lie on a disk or in an object store."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import simplejson
from etils import epath
from etils.epath import backend

from distmeta.core.errors import DistmetaError, InputError


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve(path: epath.PathLike) -> epath.Path:
    """The path of a run directory, ready to use."""
    if not os.fspath(path):
        raise InputError("The path of the run directory is empty.")
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))  # Orbax insists on that.
    bucket_client(os.fspath(path))
    return epath.Path(path)


def bucket_client(address: str) -> Any:
    """The gcsfs file system that epath uses for this address."""
    if not address.startswith("gs://"):
        raise InputError(f"A path must be on a disk or on gs://, but is {address}.")
    # Its other client is experimental, and speaks gRPC, which no emulator lets us test.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    client = backend.fsspec_backend.fs(address)
    # Other hosts and Orbax write here too, so a remembered listing would be out of date.
    client.dircache.use_listings_cache = False
    client.dircache.clear()
    return client


@contextlib.contextmanager
def storage_errors(address: str) -> Iterator[None]:
    """Explains a bucket that does not answer, or refuses."""
    try:
        yield
    except DistmetaError:
        raise
    except Exception as error:  # The store's client raises many types.
        raise DistmetaError(
            f"Cannot read {address}: {error!r}. Check the network, and your credentials with "
            "`gcloud auth application-default login`."
        ) from None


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


def appears(path: epath.Path, seconds: float) -> bool:
    """Whether a file that another host has just written shows here, within that time."""
    deadline = time.monotonic() + seconds
    while True:
        # NFS forgets that a name was missing once the folder above it is opened.
        for folder in () if is_remote(path) else reversed(path.parents):
            with contextlib.suppress(OSError):
                os.scandir(folder).close()
        if (found := path.exists()) or time.monotonic() > deadline:
            return found
        time.sleep(1)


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
