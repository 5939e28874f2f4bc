"""Brings the targets of a user's support set into the form that training gave them."""

import hashlib
from typing import NamedTuple

import jax
import numpy as np

from distmeta.core.episode import Episode, is_mask, may_be_padded, take
from distmeta.core.errors import InputError, some
from distmeta.core.targets import is_whole
from distmeta.core.trees import PyTree, described_shapes, same_structure
from distmeta.data.episodes.array_format import as_names
from distmeta.data.episodes.rows import row_bytes


class Labelled(NamedTuple):
    x: PyTree
    y: np.ndarray  # Each example's place in `classes`.
    classes: np.ndarray  # Their names.


def as_numbered(x: PyTree, y: np.ndarray, width: int) -> Labelled | None:
    """For labels that mean the same in every task, as a vocabulary's do. None if these cannot."""
    names, classes = as_names(y), np.arange(width).astype(str)
    rows = np.flatnonzero(~_is_negative(names))
    if not len(rows) or not np.isin(names[rows], classes).all() or set(names) == {"-1", "1"}:
        return None
    return Labelled(take(x, rows), names[rows].astype(int), classes)


def as_named(x: PyTree, y: np.ndarray) -> Labelled:
    classes, y = np.unique(as_names(y), return_inverse=True)
    if len(classes) < 2:
        raise InputError(f"A support set needs two classes, but has only {some(classes.tolist())}.")
    return Labelled(x, y, classes)


def without_void(x: PyTree, y: np.ndarray, void_label: int | None) -> tuple[PyTree, np.ndarray]:
    if void_label is None:
        return x, y
    return take((x, y), np.flatnonzero(as_names(y) != str(void_label)))


def check_not_padding(y: np.ndarray, like: Episode) -> None:
    """Refuses to take a number for a class's name, if training took it for padding."""
    found = np.unique(y).tolist() if y.dtype.kind in "if" else []
    if may_be_padded(like.support_mask) and min(found, default=0) < 0 and found != [-1, 1]:
        raise InputError(
            f"The label {found[0]} could mark padding or name a class. Leave padded examples out, "
            "and give such names as strings."
        )


def in_order_of_content(support: Labelled) -> Labelled:
    """A fixed head's outputs differ from each other, so no class may get its own by its name."""
    x, y, classes = support
    rows = np.argsort([hashlib.sha256(row).hexdigest() for row in row_bytes(x)], kind="stable")
    order = np.argsort(np.unique(y[rows], return_index=True)[1])
    return Labelled(take(x, rows), np.argsort(order)[y[rows]], classes[order])


def without_gaps(y: PyTree, like: Episode) -> tuple[PyTree, np.ndarray | None]:
    """NaN marks a missing value, if training had masks. The mask is None if none is missing."""
    is_values = hasattr(y, "dtype") and y.dtype.kind == "f"
    if not (is_mask(like.support_mask) and is_values and (gaps := np.isnan(y)).any()):
        return y, None
    return np.where(gaps, 0, y), ~gaps.any(tuple(range(like.support_mask.ndim, y.ndim)))


def as_targets(y: PyTree, like: PyTree) -> PyTree:
    def fits(y: np.ndarray, like: np.ndarray) -> bool:
        is_number = y.dtype.kind in "biuf" and y[0].size == like[0].size and np.isfinite(y).all()
        return bool(is_number and (not is_whole(like) or (y == y.astype(like.dtype)).all()))

    if not same_structure(y, like) or not all(map(fits, *map(jax.tree.leaves, (y, like)))):
        raise InputError(
            f"Each target must be finite numbers like {described_shapes(take(like, 0))}."
        )
    return jax.tree.map(lambda y, like: y.astype(like.dtype).reshape(-1, *like.shape[1:]), y, like)


def _is_negative(names: np.ndarray) -> np.ndarray:
    return np.char.startswith(names, "-") & np.char.isdigit(np.char.lstrip(names, "-"))
