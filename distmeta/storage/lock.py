"""Keeps a second job out of a live run directory, but not out of a dead job's."""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from distmeta.core.errors import InputError
from distmeta.storage.files import is_remote

log = logging.getLogger(__name__)

RENEW_SECONDS = 5.0
_MISSED_RENEWALS = 4


def locked(run_directory: epath.Path) -> contextlib.AbstractContextManager:
    return (_leased if is_remote(run_directory) else _flocked)(run_directory / ".lock")


def _in_use(path: epath.Path) -> InputError:
    return InputError(
        f"Another job is running in {path.parent}. Stop it, or use another --workdir."
    )


@contextlib.contextmanager
def _flocked(path: epath.Path) -> Iterator[None]:
    """The kernel releases this lock when its process ends, however that happens."""
    try:
        held = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise _in_use(path) from None
    with held:
        yield


@contextlib.contextmanager
def _leased(path: epath.Path) -> Iterator[None]:
    """An object store has no locks, so the holder keeps rewriting a file that others watch."""

    def read() -> str:
        return path.read_text() if path.exists() else ""

    if first := read():
        log.info("Waiting to see whether the last job in %s is still alive.", path.parent)
        for _ in range(_MISSED_RENEWALS):
            time.sleep(RENEW_SECONDS)
            if read() not in (first, ""):
                raise _in_use(path)

    holder, released = uuid.uuid4().hex, threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            try:
                if not read().startswith(holder):
                    log.error("Another job has taken over %s. Stopping.", path.parent)
                    os._exit(1)
                path.write_text(f"{holder} {time.time()}")
            except Exception as error:  # The store's client raises many types. Keep trying.
                log.warning("Could not renew %s: %s", path, error)

    path.write_text(holder)
    time.sleep(RENEW_SECONDS / 5)  # Of two jobs that start at once, the last to write wins.
    if not read().startswith(holder):
        raise _in_use(path)
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        path.unlink(missing_ok=True)
