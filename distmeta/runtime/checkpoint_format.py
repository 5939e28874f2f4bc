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

from distmeta.errors import InputError
from distmeta.learner import PyTree

FORMAT = 1


class Damaged(Exception):
    """A checkpoint cannot be read, or is not what was written."""


class Saved(NamedTuple):
    arrays: dict[str, np.ndarray]  # By path, such as "meta.params.head.kernel".
    train_seconds: float


def named_arrays(tree: PyTree, prefix: str = "") -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {prefix + jax.tree_util.keystr(p, simple=True, separator="."): x for p, x in leaves}
    if len(named) < len(leaves):
        raise InputError("Two arrays of the state have the same dotted path. Rename one.")
    return named


def sha256(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def write_async(path: epath.Path, saved: Saved) -> Callable[[], None]:
    """Starts to write. Returns a function that waits for the end, and raises any failure."""
    arrays = {name: x for name, x in saved.arrays.items() if x.size}  # Orbax refuses empty ones.
    record = {"format": FORMAT, "sha256": sha256(arrays), "train_seconds": saved.train_seconds}
    checkpointer = _checkpointer()
    items = ocp.args.Composite(
        state=ocp.args.PyTreeSave(arrays),
        record=ocp.args.JsonSave({**record, "check": _check(record)}),
    )
    checkpointer.save(path, args=items)
    return checkpointer.close


def read(path: epath.Path) -> Saved:
    """Reads and verifies a checkpoint. Orbax itself would not notice a flipped bit."""
    try:
        wanted = ocp.args.Composite(state=ocp.args.PyTreeRestore(), record=ocp.args.JsonRestore())
        with contextlib.closing(_checkpointer()) as checkpointer:
            items = checkpointer.restore(path, args=wanted)
        record = dict(items["record"])
        intact = record.pop("check") == _check(record)
        if intact and record["format"] > FORMAT:
            raise InputError(f"{path} has format {record['format']}. Upgrade distmeta to open it.")
        arrays = {name: np.asarray(x) for name, x in items["state"].items()}
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Orbax raises many types for a broken file.
        raise Damaged(f"it cannot be read ({type(error).__name__})") from error
    if not intact or sha256(arrays) != record["sha256"]:
        raise Damaged("its content does not match its digest")
    return Saved(arrays, record["train_seconds"])


def unflatten(saved: Saved, like: PyTree, prefix: str = "") -> PyTree:
    """The arrays whose names start with `prefix`, in the structure of `like`."""
    targets = named_arrays(like, prefix)
    found = {name: x for name, x in saved.arrays.items() if name.startswith(prefix)}
    found |= {name: np.zeros(x.shape, x.dtype) for name, x in targets.items() if not x.size}

    def describe(x: Any) -> str:
        return "nothing" if x is None else f"{x.dtype.name}{list(x.shape)}"

    pairs = {n: (describe(found.get(n)), describe(targets.get(n))) for n in {**found, **targets}}
    if wrong := [f"\n  {n}: saved {a}, now {b}" for n, (a, b) in sorted(pairs.items()) if a != b]:
        raise InputError(
            "The checkpoint does not fit this model or optimizer. Settings that shape the weights, "
            f"such as WAYS and FILTERS, must be as in training. "
            f"Arrays that differ ({len(wrong)}):{''.join(wrong[:5])}"
        )
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in targets])


def _check(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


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
