"""The state that all tasks share."""

from typing import NamedTuple

from distmeta.core.trees import PyTree


class Meta(NamedTuple):
    """What all tasks share."""

    params: PyTree  # The meta-parameters.
    shared: PyTree = ()  # State that has no gradient; see `Objective.update_shared`.
