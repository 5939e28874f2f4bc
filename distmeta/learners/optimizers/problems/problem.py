"""One problem, and a family to draw problems from."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax

from distmeta.core.checks import check_fields
from distmeta.core.trees import PyTree


class Problem(NamedTuple):
    init: Callable[[jax.Array], PyTree]  # From a key to the first parameters.
    # From the parameters and a new key to a scalar, or to a dict of scalars that are added up.
    loss: Callable[[PyTree, jax.Array], PyTree]


@dataclasses.dataclass(frozen=True)
class Family(abc.ABC):
    """A distribution of problems."""

    def __post_init__(self) -> None:
        check_fields(self)

    @abc.abstractmethod
    def __call__(self, key: jax.Array, data: PyTree) -> Problem:
        """`data` holds the arrays of the source's split, if it has any."""

    def variants(self) -> Mapping[str, "Problems"]:
        """Related families, to test on."""
        return {}


# An `(init, loss)` pair, or any function like `Family.__call__`.
Problems = tuple[Callable, Callable] | Callable[[jax.Array, PyTree], tuple[Callable, Callable]]


def drawn(problems: Problems, key: jax.Array, data: PyTree) -> Problem:
    return Problem(*(problems(key, data) if callable(problems) else problems))


def variants_of(problems: Problems) -> Mapping[str, Problems]:
    return problems.variants() if isinstance(problems, Family) else {}
