"""Tasks that are rows of one array, so that a device can put them together."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from distmeta.data.addresses import Addresses


class Picks(NamedTuple):
    """A batch of tasks before they are built. Each array has the tasks on its first axis."""

    rows: Any  # Arrays of row numbers or, once they are taken, of the examples.
    rest: Any  # All else that was drawn, such as how to turn each image.


@dataclasses.dataclass(frozen=True, eq=False)
class Indexed:
    """A `Source.sample` in three steps, of which only the first must run on a host.

    Attributes:
      examples: `[examples, ...]`, perhaps mapped from a file.
      draw: Takes all the randomness, in NumPy.
      build: Makes tasks of the examples, with the same bits in NumPy as in JAX.
    """

    examples: np.ndarray
    draw: Callable[[Addresses], Picks]
    build: Callable[[Picks], Any]

    def __call__(self, addresses: Addresses) -> Any:
        return self.build(self.take(self.draw(addresses)))

    @property
    def flat(self) -> np.ndarray:
        """The examples for a device. A TPU would pad a short last axis, such as the colours."""
        return self.examples.reshape(len(self.examples), -1)

    def take(self, picks: Picks, flat: jax.Array | None = None) -> Picks:
        """From a device's copy of `flat`, or else on the host."""

        def take(rows: Any) -> Any:
            if flat is None:
                return np.take(self.examples, rows, axis=0)
            return flat[rows].reshape(*rows.shape, *self.examples.shape[1:])

        return picks._replace(rows=jax.tree.map(take, picks.rows))
