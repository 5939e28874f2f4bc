"""Pytrees by the names of their leaves, such as a model's weights by their layers."""

import fnmatch
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.errors import InputError

PyTree = Any
Path = tuple[str, ...]


def by_path(tree: Any) -> dict[Path, Any]:
    """The leaves of any pytree, in order. A bare array goes by the name "params"."""
    return {
        tuple((jax.tree_util.keystr(path, simple=True, separator="/") or "params").split("/")): x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def map_by_path(function: Callable[[Path, Any], Any], tree: PyTree) -> PyTree:
    leaves = [function(path, x) for path, x in by_path(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def only_marked(marks: PyTree, tree: PyTree) -> PyTree:
    """`tree` with None for the leaves whose mark is False."""
    return jax.tree.map(lambda keep, x: x if keep else None, marks, tree)


def updated(tree: PyTree, part: PyTree) -> PyTree:
    """`tree` with the leaves of `part`, which `only_marked` gave, in place of its own."""
    return jax.tree.map(lambda old, new: old if new is None else new, tree, part)


def selected(tree: PyTree, wanted: Callable[[Path], bool]) -> PyTree:
    """The leaves whose paths are wanted. The others leave their dicts, or else become None."""

    def pruned(tree: PyTree) -> PyTree:
        if not isinstance(tree, dict):
            return tree
        return {name: pruned(part) for name, part in tree.items() if jax.tree.leaves(part)}

    return pruned(map_by_path(lambda path, x: x if wanted(path) else None, tree))


def assembled(like: PyTree, *parts: PyTree) -> PyTree:
    """A tree like `like`, each leaf from the last part that has its path, or else of zeros."""
    found = {path: x for part in parts for path, x in by_path(part).items()}
    return map_by_path(
        lambda path, x: found[path] if path in found else jnp.zeros(x.shape, x.dtype), like
    )


def same_structure(a: PyTree, b: PyTree) -> bool:
    return bool(operator.eq(jax.tree.structure(a), jax.tree.structure(b)))


def is_finite(tree: PyTree) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def check_real(what: str, tree: PyTree) -> None:
    """JAX's gradient of a complex number is conjugated, so plain descent would go uphill."""
    for path, x in by_path(tree).items():
        if jnp.issubdtype(jnp.result_type(x), jnp.complexfloating):
            raise InputError(
                f"{what} must be real, but {'/'.join(path)} is complex. Keep its real and "
                "imaginary parts as two arrays, and join them with jax.lax.complex."
            )


def described_shapes(tree: PyTree) -> str:
    """The types and shapes of a tree's arrays, for a message."""
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(np.shape(x))}", tree)).replace("'", "")


def matches(pattern: str, path: Path) -> bool:
    """Whether the pattern's parts, between slashes, are whole neighbouring parts of the path.

    A part may hold `*` and `?`. So `block_1` never matches `block_10`, but `block_1*` does.
    """
    parts = pattern.strip("/").split("/")
    starts = range(len(path) - len(parts) + 1)
    return any(all(map(fnmatch.fnmatchcase, path[start:], parts)) for start in starts)


def picked(setting: str, patterns: Sequence[str], paths: Collection[Path]) -> set[Path]:
    """The paths that match any pattern. Each pattern must match some."""
    found: set[Path] = set()
    for pattern in patterns:
        if not (matching := {path for path in paths if matches(pattern, path)}):
            raise InputError(
                f"{setting} has {pattern!r}, which matches no weight. Layers: {layers(paths)}."
            )
        found |= matching
    return found


def layers(paths: Collection[Path]) -> str:
    """The layers of these weights, as deep as there is room for."""
    for depth in (4, 3, 2, 1):
        names = dict.fromkeys("/".join((path[:-1] or path)[:depth]) for path in paths)
        if len(names) <= 30:
            break
    return ", ".join(names) or "none"
