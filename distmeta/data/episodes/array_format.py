"""Reads examples from an `.npz` file, and scales signals as in training."""

import dataclasses
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from distmeta.core.episode import Sequences, count
from distmeta.core.errors import InputError, some
from distmeta.core.source import Rows, saved_fields
from distmeta.core.trees import PyTree, described_shapes
from distmeta.data.files.listing import existing, report_left_out

# The names that each array may have, in any case.
_NAMES = {
    "inputs": ("x", "signals", "windows", "data"),
    "targets": ("y", "labels", "label"),
    "tasks": ("task", "tasks", "subject", "subjects", "subject_id", "session", "groups"),
    "times": ("time", "times", "start", "starts"),
}


class Arrays(NamedTuple):
    inputs: PyTree
    targets: PyTree = None
    tasks: np.ndarray | None = None
    times: np.ndarray | None = None


def read_arrays(
    data: Any, targets: Any = None, labelled: bool = True, padded: bool = False
) -> Arrays:
    """Reads and checks examples, given the path of an `.npz` file or the arrays themselves.

    Args:
      padded: Let NaN pass, for `ArrayFormat.windows` to judge.
    """
    if isinstance(data, str | os.PathLike):
        arrays = _load(os.fspath(existing(data)), labelled)
    elif targets is None and labelled:
        raise InputError("Give the examples' targets too, or the path of an .npz file.")
    else:
        arrays = Arrays(_as_arrays(data), _as_arrays(targets))
    for x in jax.tree.leaves(arrays.inputs):
        if x.dtype.kind not in "biuf" or x.ndim < 1 or not x.size:
            raise InputError(f"The inputs must be numbers, but are {x.dtype}{list(x.shape)}.")
        _refuse_gaps(np.isinf(x) if padded else ~np.isfinite(x))
    for name, other in (("input", ()), ("target", arrays.targets), ("task", arrays.tasks)):
        if len({x.shape[:1] for x in jax.tree.leaves((arrays.inputs, other))}) != 1:
            raise InputError(
                f"There must be one {name} for each example, but the inputs are "
                f"{described_shapes(arrays.inputs)}"
                + (f" and the {name}s {described_shapes(other)}." if name != "input" else ".")
            )
    return arrays


def _as_arrays(data: Any) -> PyTree:
    """Dicts and tuples of arrays stay pytrees. Any other sequence is the rows of one array."""

    def is_array(node: Any) -> bool:
        has_arrays = isinstance(node, tuple) and all(hasattr(x, "shape") and x.shape for x in node)
        return type(node) in (list, tuple) and not has_arrays

    try:
        return jax.tree.map(np.asarray, data, is_leaf=is_array)
    except ValueError:
        raise InputError(
            "The examples differ in size. Pad them to one, as in distmeta.Sequences(values, mask)."
        ) from None


def as_names(labels: np.ndarray) -> np.ndarray:
    """One class name for each example."""
    if labels.size != len(labels):
        raise InputError(
            f"There must be one label for each input, but they are {labels.shape}. For several "
            "labels an example, write a Source whose episodes have such targets."
        )
    if labels.dtype.kind == "f":
        if (labels != np.round(labels)).any():
            raise InputError("The labels must be classes, but some are fractions or NaN.")
        labels = labels.astype(int)
    labels = labels.ravel()
    return (
        np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels.astype(str)
    )


@dataclasses.dataclass(frozen=True)
class ArrayFormat:
    """Takes the path of an `.npz` file with `x` and `y`, or arrays. Signals have a `mean`."""

    mean: Sequence[float] = ()  # Of each channel.
    scale: Sequence[float] = ()
    channels_first: bool = False
    length: int | None = None  # Of the support's windows, when reading its queries.

    @classmethod
    def saved(cls, record: Mapping[str, Any]) -> "ArrayFormat":
        return cls(**saved_fields(record))

    def windows(self, x: np.ndarray) -> np.ndarray:
        """`[windows, time, channels]`, as long as the longest. One that ends early ends in NaN."""
        if x.ndim not in (2, 3):
            raise InputError(f"Signals must be [windows, time, channels], but are {list(x.shape)}.")
        x = x[..., None] if x.ndim == 2 else x.mT if self.channels_first else x
        if not (gaps := np.isnan(x)).any():
            return x
        lengths = x.shape[1] - gaps.all(2)[:, ::-1].argmin(1)
        _refuse_gaps(gaps & (np.arange(x.shape[1]) < lengths[:, None])[..., None])
        return x[:, : max(lengths.max(), self.length or 0)]

    def inputs(self, x: PyTree) -> PyTree:
        if not self.mean:
            return jax.tree.map(_in_32_bits, x)
        x = self.windows(x)
        if x.shape[2] != len(self.mean):
            order = "channels, time" if self.channels_first else "time, channels"
            raise InputError(
                f"The model takes [windows, {order}] with {len(self.mean)} channels, but these "
                f"signals have {x.shape[2]}."
            )
        scaled = np.empty(x.shape, np.float32)
        np.subtract(x, self.mean, out=scaled, casting="same_kind")
        np.divide(scaled, np.array(self.scale, np.float32), out=scaled)
        has_ended = np.isnan(scaled[..., 0])
        return (
            Sequences(np.nan_to_num(scaled, copy=False), ~has_ended) if has_ended.any() else scaled
        )

    def support(self, data: Any, targets: Any = None) -> Rows:
        inputs, targets, tasks, _ = read_arrays(data, targets, padded=bool(self.mean))
        inputs = self.inputs(inputs)
        own = (
            dataclasses.replace(self, length=jax.tree.leaves(inputs)[0].shape[1])
            if self.mean
            else None
        )
        return Rows(inputs, None, targets, _series(tasks), format=own)

    def queries(self, data: Any) -> Iterator[Rows]:
        import polars as pl  # Training on arrays need not import it.

        inputs, _, tasks, _ = read_arrays(data, labelled=False, padded=bool(self.mean))
        columns = pl.DataFrame({"index": np.arange(count(inputs))})
        if tasks is not None:
            columns = columns.with_columns(task=_series(tasks))
        yield Rows(self.inputs(inputs), columns, tasks=_series(tasks))


def _in_32_bits(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "iu" and x.dtype.itemsize > 4 and (x.astype(np.int32) != x).any():
        raise InputError(
            f"The inputs are whole numbers from {x.min():,} to {x.max():,}, and a device holds "
            "only 32 bits of each. Scale them to floats, or number them from 0."
        )
    return x.astype(np.float32) if x.dtype.kind == "f" else x


def _refuse_gaps(gaps: np.ndarray) -> None:
    if len(bad := np.flatnonzero(gaps.reshape(len(gaps), -1).any(1))):
        raise InputError(
            f"Input {some(bad.tolist())} holds NaN or infinity. Fill it in or drop it."
        )


def _series(tasks: np.ndarray | None) -> Any:
    import polars as pl

    return None if tasks is None else pl.Series(as_names(tasks))


def _load(path: str, labelled: bool) -> Arrays:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file. Write one with numpy.savez(path, x=, y=).")
    with np.load(path, allow_pickle=False) as file:
        keys = {key.lower(): key for key in file.files}
        found = [next((keys[n] for n in names if n in keys), None) for names in _NAMES.values()]
        if found[0] is None or (found[1] is None and labelled):
            raise InputError(
                f"{path} must hold the inputs as x{' and their labels as y' * labelled}, but holds "
                f"{some(file.files, 10)}."
            )
        report_left_out([f"the array {key} of {path}" for key in file.files if key not in found])
        try:
            return Arrays._make(None if key is None else file[key] for key in found)
        except (ValueError, zipfile.BadZipFile) as error:
            raise InputError(
                f"Cannot read {path}: {error}. Save names with .astype(str), and pad short "
                "windows with NaN."
            ) from None
