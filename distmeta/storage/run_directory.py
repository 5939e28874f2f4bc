"""Reads what a run directory records about its launches."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from etils import epath

from distmeta.storage.files import read_lines

CODE, WARM_WEIGHTS = "code.zip", "warm_start.safetensors"


class Recipe(NamedTuple):
    """The config that an experiment was built from. It is empty for one built in Python."""

    text: str
    bindings: dict[str, str]  # Those that must not change on resume, with their values.
    macros: dict[str, str]  # The name under which a user sets a binding, where there is one.
    code: Callable[[], bytes] = bytes  # An archive of the user's modules that are loaded.
    phases: tuple[tuple[int, int], ...] = ()  # Those of `lengths` that are still to come.


NO_RECIPE = Recipe("", {}, {})


def attempts(path: epath.Path) -> list[dict[str, Any]]:
    """The record of each launch. A directory with no trained checkpoint or result counts as new."""
    folder = path / "checkpoints"
    names = [checkpoint.name for checkpoint in folder.iterdir()] if folder.is_dir() else []
    saved = any(name != "0" and not name.endswith("-tmp") for name in names)
    return read_lines(path / "attempts.jsonl") if saved or (path / "result.json").exists() else []


def saved_step(path: epath.Path) -> int:
    """The latest, by its name alone."""
    folder = path / "checkpoints"
    names = [checkpoint.name for checkpoint in folder.iterdir()] if folder.is_dir() else []
    return max((int(name) for name in names if name.isdigit()), default=0)


def read_record(path: epath.Path) -> dict[str, Any]:
    return json.loads((path / "data.json").read_bytes())


def validations(path: epath.Path) -> list[dict[str, Any]]:
    """The log's lines of validation, with NaN where a metric was not finite."""
    lines = [line for line in read_lines(path / "metrics.jsonl") if line["split"] == "val"]
    return [{name: math.nan if x is None else x for name, x in line.items()} for line in lines]


def last_topology(path: epath.Path) -> dict[str, Any] | None:
    return next((attempt["topology"] for attempt in attempts(path)[-1:]), None)
