"""What a source of tasks must offer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from distmeta.data.addresses import Addresses

SPLITS = ("train", "val", "test")


class Episode(NamedTuple):
    """A task's labelled examples. Inputs of type uint8 are images, scaled to [0, 1] later."""

    support_x: Any  # [support examples, ...]
    support_y: Any
    query_x: Any  # [query examples, ...]
    query_y: Any
    # A source of classes may also number them across episodes, as supervised pretraining needs.
    classes: Any = None  # [ways]: the number of each label's class.
    class_count: Any = None  # How many such numbers there are in the split.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """A distribution of tasks.

    Attributes:
      name: Names the data in results.
      sample: Returns NumPy arrays, with one task on the leading axis for each address. All its
        randomness must come from the addresses.
      origin: Names the part of a mixture that each address draws from.
      seed: Fixes the evaluation episodes.
      split_name: Says how the data was divided, such as "vinyals".
      digest: Identifies the data and its division. A run refuses to resume if that changes.
      settings: Plain values that must not change either.
    """

    name: str
    sample: Callable[[Addresses], Any]
    origin: Callable[[Addresses], np.ndarray] | None = None
    seed: int = 0
    split_name: str | None = None
    digest: str | None = None
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
