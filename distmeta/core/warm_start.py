"""Says which weights of another run a new one starts from."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from distmeta.core.checks import check_fields
from distmeta.core.errors import InputError


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """Names are like "block_0/kernel". A run's own checkpoint always comes first.

    Attributes:
      path: An export, or a run directory, which gives its best checkpoint. None loads nothing.
      only: Patterns of the weights to load, all of which must be there. By default, any that are.
      skip: Patterns of the weights that start afresh.
      rename: From the start of a name there to the start of its name here. Either may be "".
        The longest start that fits a name counts.
      unrelated_names: That run's classes or tasks are not those of the same names in this one.
    """

    path: str | os.PathLike | None = None
    only: Sequence[str] | None = None
    skip: Sequence[str] = ()
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unrelated_names: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        if self.path is None and (self.only is not None or self.skip or self.rename):
            raise InputError("WarmStart picks weights, but has no path. Set WARM_START.")
