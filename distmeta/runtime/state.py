"""The one pytree that holds everything a run changes."""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from distmeta.core.addresses import tag
from distmeta.core.meta import Meta
from distmeta.core.trees import PyTree


class State(NamedTuple):
    step: jax.Array  # Outer steps done, and so the position in the data.
    meta: Meta
    optimizers: dict[str, PyTree]  # By objective.
    carries: dict[str, PyTree]  # By objective: `[slots, ...]`, or `[tasks, ...]` in a checkpoint.
    skipped: jax.Array  # Steps whose update was dropped for not being finite.
    skipped_in_a_row: jax.Array


def addressed_key(seed: ArrayLike, purpose: str, *numbers: ArrayLike) -> jax.Array:
    """The random key of a seed, a split or other purpose, a step and a global task index."""
    key = jax.random.key(seed)
    for number in (tag(purpose), *numbers):
        key = jax.random.fold_in(key, number)
    return key
