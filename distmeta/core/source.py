"""What a source of tasks must offer."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from distmeta.core.addresses import Addresses
from distmeta.core.scoring import Baselines, no_baselines

SPLITS = ("train", "val", "test")


class WithResident(NamedTuple):
    """The task that a learner sees if its source keeps arrays on the devices."""

    own: Any
    resident: Any


def with_resident(task: Any, resident: Any) -> Any:
    return task if resident is None else WithResident(task, resident)


class Rows(NamedTuple):
    """Examples that a user gives a trained model."""

    inputs: Any  # An array, or a pytree of them.
    columns: Any  # A polars frame of what stands before each one's answer.
    targets: Any = None  # Class names, or values in their own units.
    tasks: Any = None  # A polars series: the name of each one's task, if there are several.
    faults: Sequence[int] = ()  # Those that could not be read, and get no answer.
    format: Any = None  # Of a support set: how to read its queries, if it has a say in that.


class Format(Protocol):
    """Turns a user's files into inputs, as in training. It is a dataclass of plain values."""

    def support(self, data: Any, targets: Any = None) -> Rows: ...

    def queries(self, data: Any) -> Iterator[Rows]: ...


def saved_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the format that a run's `data.json` holds."""
    return {name: x for name, x in (record["preprocessing"] or {}).items() if name != "kind"}


class HeldOut(NamedTuple):
    """What a split's episodes are drawn from, if that is a limited sample, such as eight patients.

    Attributes:
      kind: Names them in results, in the plural.
      of: Gives `[tasks, k]`, the numbers of those that each address draws on.
      wider: A split that holds all of "val" and "test". It shows their spread if every episode of
        a split draws on the same ones.
    """

    kind: str
    of: Callable[[Addresses], np.ndarray]
    wider: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tasks:
    """What the loop draws from.

    Attributes:
      name: Names the data in results.
      sample: Returns NumPy arrays, with one task on the leading axis for each address. All its
        randomness must come from the addresses.
      thread_safe: Several threads may call `sample` at once, to keep an accelerator fed.
      resident: The NumPy arrays that all tasks of a split share, such as a data set to draw
        minibatches from. They are sent to each device once. All objectives get those of "train".
      seed: Fixes the evaluation episodes.
    """

    name: str
    sample: Callable[[Addresses], Any]
    thread_safe: bool = False
    resident: Callable[[str], Any] = lambda split: None
    seed: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    """Where the tasks come from, which keeps resumed runs and their scores honest.

    Attributes:
      split_name: Says how the data was divided, such as "vinyals".
      digest: Identifies the data and its division. A run refuses to resume if that changes.
      settings: Plain values that must not change either.
      members: The names of each split's classes or tasks.
      contents: By those names, a digest of each one's examples, which stays if it is renamed.
      held_out: Makes intervals cover new ones of those. Without it, episodes count as independent.
      origin: Names the part of a mixture that each address draws from.
    """

    split_name: str | None = None
    digest: str | None = None
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    members: Mapping[str, Sequence[str]] | None = None
    contents: Mapping[str, str] = dataclasses.field(default_factory=dict)
    held_out: HeldOut | None = None
    origin: Callable[[Addresses], np.ndarray] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """How files became inputs, so that a trained model can read new ones in the same way.

    Attributes:
      format: Is saved with the model.
      record: Plain values that are saved with it too.
      read_as: Takes a run's `data.json`, and gives this source with that run's scaling and other
        automatic choices. It refuses data that the run's weights cannot serve.
      outputs: The number of classes, if all tasks share them.
    """

    format: Format | None = None
    record: Mapping[str, object] = dataclasses.field(default_factory=dict)
    read_as: Callable[[Mapping[str, Any]], "Source"] | None = None
    outputs: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(Tasks, Provenance, Reading):
    """A distribution of tasks. It takes the fields of its three parts, and needs only two of them.

    Attributes:
      baselines: As a learner's, for methods that need only the data.
    """

    baselines: Baselines = no_baselines
