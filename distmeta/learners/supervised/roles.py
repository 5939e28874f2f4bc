"""Which of a model's weights are frozen, which are only meta-trained, and which also adapt."""

from collections.abc import Sequence
from typing import NamedTuple

from distmeta.core.errors import InputError
from distmeta.core.trees import Path, by_path, picked
from distmeta.models.model import Pass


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

    paths = sorted(by_path(first.params), key=place)
    held = picked("FROZEN", frozen, paths)
    if fine_tune_from is not None:
        start = min(map(place, picked("FINE_TUNE_FROM", [fine_tune_from], paths)))
        held |= {path for path in paths if place(path) < start}
    for pattern in adapted or ():
        if picked("ADAPTED", [pattern], paths) <= held:
            raise InputError(f"ADAPTED has {pattern!r}, but all that it matches is frozen.")
    moving = set(paths) if adapted is None else picked("ADAPTED", adapted, paths)
    return Roles(frozenset(held), frozenset(held | (set(paths) - moving)))


def below(paths: frozenset[Path], layer: Path) -> frozenset[Path]:
    """The paths as that layer knows them."""
    return frozenset(path[len(layer) :] for path in paths if path[: len(layer)] == layer)
