"""The size of classification episodes, in training and in evaluation."""

import dataclasses
from typing import NamedTuple

from distmeta.core.checks import Shots, check_fields
from distmeta.core.errors import InputError
from distmeta.data.episodes.augmentation import Augmentation


class Size(NamedTuple):
    ways: int
    shots: int
    queries: int


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How episodes are drawn from classes.

    Attributes:
      ways: Classes in an episode.
      shots: Support examples of each class.
      queries: Query examples of each class.
      train_ways: The same three for training, where they differ. They leave evaluation's episodes
        as they are.
      augmentation: Of training images.
      min_ways: Makes each episode's size vary, as in Meta-Dataset (Triantafillou et al. 2020).
        `ways` and `queries` are then the most, and `shots` is the most that a class adds to the
        size of the support set. Episodes are padded to the largest size.
      max_support: With `min_ways`, the most examples in a support set.
    """

    ways: Shots = 5
    shots: Shots = 1
    queries: Shots = 5
    train_ways: Shots | None = None
    train_shots: Shots | None = None
    train_queries: Shots | None = None
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)
    min_ways: Shots | None = None
    max_support: Shots = 500

    def __post_init__(self) -> None:
        check_fields(self)
        ways = self.size(False).ways, self.size(True).ways
        if self.min_ways and not self.min_ways <= min(ways) <= max(ways) <= self.max_support:
            raise InputError(
                f"WAYS and TRAIN_WAYS, {ways}, must lie between MIN_WAYS ({self.min_ways}) and "
                f"Sampling.max_support ({self.max_support})."
            )

    def least(self, training: bool) -> Size:
        """What the data must be able to give."""
        return Size(self.min_ways, 1, 1) if self.min_ways else self.size(training)

    def size(self, training: bool) -> Size:
        if not training:
            return Size(self.ways, self.shots, self.queries)
        return Size(
            self.train_ways or self.ways,
            self.train_shots or self.shots,
            self.train_queries or self.queries,
        )


FIVE_WAY_ONE_SHOT = Sampling()
