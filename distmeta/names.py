"""Picks a model's weights by name."""

import fnmatch
from collections.abc import Collection, Sequence
from typing import Any

import jax

from distmeta.errors import InputError

Path = tuple[str, ...]


def by_path(tree: Any) -> dict[Path, Any]:
    """The leaves of any pytree, in order. A bare array goes by the name "params"."""
    return {
        tuple((jax.tree_util.keystr(path, simple=True, separator="/") or "params").split("/")): x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def marked(marks: Any, tree: Any) -> Any:
    """`tree` with None for the leaves whose mark is False."""
    return jax.tree.map(lambda keep, x: x if keep else None, marks, tree)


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
