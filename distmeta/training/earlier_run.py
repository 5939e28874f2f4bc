"""Fits an experiment's data to the weights of a run, for resuming or scoring it."""

import dataclasses
from typing import Any

from etils import epath

from distmeta.core.errors import InputError, some
from distmeta.core.experiment import Experiment
from distmeta.core.source import Source
from distmeta.data.episodes import leaks
from distmeta.storage import run_directory


def read_as_in(path: epath.Path, experiment: Experiment) -> Experiment:
    """The data must be scaled as the model is used to, and not by a fit of its own."""
    data = experiment.data
    for attempt in run_directory.attempts(path)[-1:]:
        if data.read_as and attempt["data"]["name"] == data.name:
            data = data.read_as(run_directory.read_record(path))
    return dataclasses.replace(experiment, data=data)


def check_data(path: epath.Path, data: Source, split: str) -> None:
    """Refuses data on which that split's score would mislead."""
    trained_on, record = run_directory.attempts(path)[-1]["data"], run_directory.read_record(path)
    backbone = (record["preprocessing"] or {}).get("backbone_sha256")
    if backbone != getattr(data.format, "backbone_sha256", None):
        raise InputError("BACKBONE must be the one that the run was trained with.")
    if data.digest and (data.digest, data.split_name) == (
        trained_on["digest"],
        trained_on["split"],
    ):
        return
    used = leaks.recorded(record)
    # A published set keeps its name, so there the name of the split says the most.
    if not (used and data.members and data.held_out):
        _check_split_names(trained_on, data)
    if seen := leaks.seen(used, data, split):
        raise InputError(
            f"The {split} split now holds {some(seen)}, which the run has trained or validated "
            "on. Use the same data, DATA_SEED and shares. If these only share their names with "
            "the run's, rename them."
        )


def _check_split_names(trained_on: dict[str, Any], data: Source) -> None:
    def parts(name: str, split: str | None) -> dict[str, str]:
        """A mixture joins the names of its sources, and of their splits."""
        return dict(zip(name.split("+"), (split or "none").split("+"), strict=False))

    old, new = parts(trained_on["name"], trained_on["split"]), parts(data.name, data.split_name)
    for name in sorted(old.keys() & new.keys()):
        if old[name] != new[name]:
            raise InputError(
                f"The run was trained on the split {old[name]!r} of {name}, but that is now split "
                f"by {new[name]!r}, so held-out classes may have been trained on. Use the same "
                "DATA_SEED, shares and class lists."
            )
