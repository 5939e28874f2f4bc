"""Tasks that are rows of one array, so that a device can put them together."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from distmeta.core.addresses import Addresses


class Picks(NamedTuple):
    """A batch of tasks before they are built. Each array has the tasks on its first axis."""

    rows: Any  # Arrays of row numbers or, once they are taken, of the examples.
    rest: Any  # All else that was drawn, such as how to turn each image.


@dataclasses.dataclass(frozen=True, eq=False)
class Indexed:
    """A `Source.sample` in three steps, of which only the first must run on a host.

    Attributes:
      examples: `[examples, ...]`, perhaps mapped from a file, or a pytree of such arrays.
      draw: Takes all the randomness, in NumPy.
      build: Makes tasks of the examples, with the same bits in NumPy as in JAX.
    """

    examples: Any
    draw: Callable[[Addresses], Picks]
    build: Callable[[Picks], Any]

    def __call__(self, addresses: Addresses) -> Any:
        return self.build(self.take(self.draw(addresses)))

    @property
    def flat(self) -> Any:
        """The examples for a device. A TPU would pad a short last axis, such as the colours."""
        return jax.tree.map(lambda x: x.reshape(len(x), -1), self.examples)

    def take(self, picks: Picks, flat: Any = None) -> Picks:
        """Looks the rows up in a device's copy of `flat`, or else on the host."""

        def take(rows: Any) -> Any:
            if flat is None:
                return jax.tree.map(lambda x: np.take(x, rows, axis=0), self.examples)
            return jax.tree.map(
                lambda x, like: x[rows].reshape(*rows.shape, *like.shape[1:]), flat, self.examples
            )

        return picks._replace(rows=jax.tree.map(take, picks.rows))
