"""Which of a model's weights are frozen, which are only meta-trained, and which also adapt."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax
from flax.traverse_util import flatten_dict

from distmeta.errors import InputError
from distmeta.learner import PyTree
from distmeta.models.forward import Pass
from distmeta.names import Path, picked


class Roles(NamedTuple):
    frozen: frozenset[Path] = frozenset()
    still: frozenset[Path] = frozenset()  # In the inner loop. These include the frozen.


def assign(
    first: Pass, frozen: Sequence[str], fine_tune_from: str | None, adapted: Sequence[str] | None
) -> Roles:
    """The roles that `Network`'s patterns give, by the order in which a pass met the layers."""
    rank = {layer: i for i, layer in enumerate(dict.fromkeys(first.layers))}

    def place(path: Path) -> int:
        return next(rank[path[:n]] for n in range(len(path), -1, -1) if path[:n] in rank)

    paths = sorted(flatten_dict(first.variables.get("params", {})), key=place)
    held = picked("FROZEN", frozen, paths)
    if fine_tune_from is not None:
        start = min(map(place, picked("FINE_TUNE_FROM", [fine_tune_from], paths)))
        held |= {path for path in paths if place(path) < start}
    for pattern in adapted or ():
        if picked("ADAPTED", [pattern], paths) <= held:
            raise InputError(f"ADAPTED has {pattern!r}, but all that it matches is frozen.")
    moving = set(paths) if adapted is None else picked("ADAPTED", adapted, paths)
    return Roles(frozenset(held), frozenset(held | (set(paths) - moving)))


def marks(paths: frozenset[Path], tree: PyTree) -> PyTree:
    """True at those paths. Only names count, so the model's weights may be part of a tuple."""

    def mark(keys: tuple, _: object) -> bool:
        return tuple(key.key for key in keys if isinstance(key, jax.tree_util.DictKey)) in paths

    return jax.tree.map_with_path(mark, tree)


def either(paths: frozenset[Path], there: PyTree, elsewhere: PyTree) -> PyTree:
    return jax.tree.map(lambda mark, a, b: a if mark else b, marks(paths, there), there, elsewhere)


def below(paths: frozenset[Path], layer: Path) -> frozenset[Path]:
    """The paths as that layer knows them."""
    return frozenset(path[len(layer) :] for path in paths if path[: len(layer)] == layer)


def sparing(
    paths: frozenset[Path], optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    """The optimizer neither sees these weights' gradients nor moves them."""

    def without(tree: PyTree) -> PyTree:
        return either(paths, optax.tree.zeros_like(tree), tree)

    def update(gradient: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, state = optimizer.update(without(gradient), state, params)
        return without(updates), state

    return optax.GradientTransformation(optimizer.init, update)
