"""Importing this makes a host, like an NFS client, remember for a while that a name was missing."""

import time

from etils import epath

_SECONDS = 8
_missing = {}
_Path = type(epath.Path("/"))
_exists = _Path.exists


def _stale_exists(path):
    now = time.monotonic()
    for name in (*reversed(path.parents), path):
        if now < _missing.get(name, 0):
            return False
        if not _exists(name):
            _missing[name] = now + _SECONDS
            return False
    return True


_Path.exists = _stale_exists
