"""One checkpoint: an Orbax folder of named arrays, with a format version and a digest."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from distmeta.core.errors import DistmetaError, InputError
from distmeta.core.named_arrays import sha256
from distmeta.storage.files import files_below, to_json, write_whole

FORMAT = 1


class Damaged(Exception):
    """A checkpoint cannot be read, or is not what was written."""


class Saved(NamedTuple):
    arrays: dict[str, np.ndarray]  # By path, such as "meta.params.head.kernel".
    train_seconds: float


def write_async(path: epath.Path, saved: Saved) -> Callable[[], None]:
    """Starts to write. Returns a function that waits for the end, and raises any failure."""
    arrays = {name: x for name, x in saved.arrays.items() if x.size}  # Orbax refuses empty ones.
    record = {"format": FORMAT, "sha256": sha256(arrays), "train_seconds": saved.train_seconds}
    checkpointer = _checkpointer()
    items = ocp.args.Composite(
        state=ocp.args.PyTreeSave(arrays),
        record=ocp.args.JsonSave(_sealed(record)),
    )
    checkpointer.save(path, args=items)
    return checkpointer.close


def read(path: epath.Path) -> Saved:
    """Reads and verifies a checkpoint. Orbax itself would not notice a flipped bit."""
    with contextlib.suppress(Damaged):
        return _read(path)
    # Orbax fails in the same way on a broken file and on storage that does not answer. Only if
    # every byte can be read, and it fails again, is the checkpoint to blame.
    try:
        for file in files_below(path):
            file.read_bytes()
    except Exception as error:
        raise DistmetaError(f"Cannot read {path}, so nothing was changed: {error}") from error
    return _read(path)


def write_score(path: epath.Path, score: float, signature: list[float] | None = None) -> None:
    record = {"score": score} | ({"signature": signature} if signature else {})
    write_whole(path / "score.json", to_json(_sealed(json.loads(to_json(record)))))


def read_score(path: epath.Path) -> dict[str, Any]:
    """A checkpoint's validation `score` and its model's `signature`, as far as it has them."""
    try:
        return _unsealed(json.loads((path / "score.json").read_bytes()))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise Damaged("its score.json is not JSON") from error


def _read(path: epath.Path) -> Saved:
    try:
        wanted = ocp.args.Composite(state=ocp.args.PyTreeRestore(), record=ocp.args.JsonRestore())
        with contextlib.closing(_checkpointer()) as checkpointer:
            items = checkpointer.restore(path, args=wanted)
        record = _unsealed(items["record"])
        if record["format"] > FORMAT:
            raise InputError(f"{path} has format {record['format']}. Upgrade distmeta to open it.")
        arrays = {name: np.asarray(x) for name, x in items["state"].items()}
    except (Damaged, InputError, MemoryError):
        raise
    except Exception as error:  # Orbax raises many types for a broken file.
        raise Damaged(f"it cannot be read ({str(error)[:120]})") from error
    if sha256(arrays) != record["sha256"]:
        raise Damaged("its content does not match its digest")
    return Saved(arrays, record["train_seconds"])


def _sealed(record: dict[str, Any]) -> dict[str, Any]:
    check = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
    return {**record, "check": check}


def _unsealed(sealed: dict[str, Any]) -> dict[str, Any]:
    record = {name: value for name, value in sealed.items() if name != "check"}
    if _sealed(record) != sealed:
        raise Damaged("a record does not match its digest")
    return record


def _checkpointer() -> ocp.AsyncCheckpointer:
    """One that works on this host alone, so that it never waits for a host that has died.

    Orbax's v1 functions cannot do that: they involve every host, whatever their options say.
    """
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=host, active_processes={host}, barrier_sync_key_prefix=f"host{host}"
    )
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    state = ocp.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=alone)
    record = ocp.JsonCheckpointHandler(multiprocessing_options=alone)
    for arguments in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
        handlers.add("state", arguments, state)
    for arguments in (ocp.args.JsonSave, ocp.args.JsonRestore):
        handlers.add("record", arguments, record)
    composite = ocp.CompositeCheckpointHandler(
        handler_registry=handlers,
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
    )
    return ocp.AsyncCheckpointer(composite, multiprocessing_options=alone)
