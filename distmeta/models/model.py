"""The model protocol: all that a supervised learner knows about a model, whatever its library."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from distmeta.core.episode import Sequences, count
from distmeta.core.errors import InputError
from distmeta.core.trees import Path, PyTree, by_path

Running = Literal["ignore", "update", "read"]
State = dict[str, PyTree]  # What a model keeps beside its weights, by collection.


class Statistics(NamedTuple):
    """Where batch norm finds its mean and variance."""

    rows: int | None = None  # In the first so many examples; by default, in all.
    running: Running = "ignore"  # Or in their running averages, if this is "read".
    real: jax.Array | None = None  # [examples]: False for padding, which never counts.

    def for_input(self, x: jax.Array, examples: int, layer: Path) -> "Statistics":
        """These statistics for a layer whose rows may hold other axes too, such as time."""
        rows, remainder = divmod(len(x) * (self.rows or examples), examples)
        if remainder or (self.real is not None and len(x) % examples):
            raise InputError(
                f"The input of {'/'.join(layer)} must have the examples on its first axis."
            )
        real = None if self.real is None else self.real.repeat(len(x) // examples)
        return Statistics(rows, self.running, real)

    def mask(self, x: jax.Array, given: jax.Array | None) -> jax.Array | None:
        """The mask for flax's batch norm, to which the model may have `given` a mask of its own."""
        counted = self.real
        if self.rows is not None and self.rows < len(x):
            counted = (jnp.arange(len(x)) < self.rows) & (True if counted is None else counted)
        if counted is None:
            return given
        return jnp.expand_dims(counted, range(1, x.ndim)) & (True if given is None else given)


class Conditions(NamedTuple):
    """How a learner wants one pass to run."""

    key: jax.Array  # For the first weights, or for any randomness of the pass.
    training: bool = False  # Dropout is on.
    statistics: Statistics = Statistics()
    head: Path | None = None  # The layer whose input is wanted as the features.


@dataclasses.dataclass
class Pass:
    """What one run of a model gave, and what it met on the way."""

    outputs: PyTree = None
    params: PyTree = None  # Only `init` makes them.
    state: State = dataclasses.field(default_factory=dict)
    penalties: list[jax.Array] = dataclasses.field(default_factory=list)
    features: PyTree = None  # None unless the head was asked for, and met.
    head: Any = None  # The head as a model of its own, if it alone turns those into the outputs.
    layers: list[Path] = dataclasses.field(default_factory=list)  # In the order of their calls.
    norms: list[Path] = dataclasses.field(default_factory=list)  # The batch norms among them.

    def calls_of(self, layer: Path | None) -> int:
        return sum(path == layer for path in self.layers)


class Model(Protocol):
    def init(self, x: PyTree, conditions: Conditions) -> Pass:
        """A first pass over inputs like `x`, which makes the weights and the state."""

    def run(self, params: PyTree, state: State, x: PyTree, conditions: Conditions) -> Pass: ...


def arguments(function: Callable, x: PyTree, conditions: Conditions) -> tuple[PyTree, dict]:
    """The input of a model's function, and the keyword arguments that it asks for by name."""
    accepted, real = inspect.signature(function).parameters, conditions.statistics.real
    offered: dict[str, Any] = {"deterministic": not conditions.training}
    offered |= dict.fromkeys(("train", "training", "is_training"), conditions.training)
    if "example_mask" in accepted:
        offered["example_mask"] = jnp.ones(count(x), bool) if real is None else real
    if isinstance(x, Sequences):
        if "mask" not in accepted:
            raise InputError(
                "These sequences differ in length, so the model must take an argument `mask`. It "
                "is [examples, time], and False after a sequence has ended."
            )
        x, offered["mask"] = x
    return x, {name: value for name, value in offered.items() if name in accepted}


def check_no_lost_penalty(variables: PyTree, remedy: str) -> None:
    """Refuses what looks like a term of the loss, among variables that are not added to it."""
    for path in by_path(variables):
        if "loss" in "/".join(path).lower():
            raise InputError(
                f"The model keeps {'/'.join(path)}, which nothing would add to the loss. {remedy} "
                "If it is no penalty, give it a name without the word loss."
            )
