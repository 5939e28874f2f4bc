"""The size of classification episodes, in training and in evaluation."""

import dataclasses
from typing import NamedTuple

from distmeta.checks import Shots, check_fields
from distmeta.data.augmentation import Augmentation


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
    """

    ways: Shots = 5
    shots: Shots = 1
    queries: Shots = 5
    train_ways: Shots | None = None
    train_shots: Shots | None = None
    train_queries: Shots | None = None
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        check_fields(self)

    def size(self, training: bool) -> Size:
        if not training:
            return Size(self.ways, self.shots, self.queries)
        return Size(
            self.train_ways or self.ways,
            self.train_shots or self.shots,
            self.train_queries or self.queries,
        )


FIVE_WAY_ONE_SHOT = Sampling()
