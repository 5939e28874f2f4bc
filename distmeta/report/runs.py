"""Reads runs, and groups those that differ only in their seed."""

import json
import os
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from scipy.special import stdtrit

from distmeta.errors import InputError
from distmeta.runtime.storage import read_lines, resolve

Point = dict[str, Any]  # A `mean` and a `ci95`, either of which may be None.

_SEEDS = ("SEED", "Experiment.seed", "seed")


class Run(NamedTuple):
    name: str
    attempt: dict[str, Any]  # The last.
    lines: list[dict[str, Any]]
    result: dict[str, Any] | None

    @property
    def seed(self) -> str:
        return self.attempt["settings"]["seed"]

    @property
    def config(self) -> dict[str, str]:
        """All that decides what is learned, but the seed, under the names that a user sets."""
        attempt = self.attempt
        named = attempt["bindings"] or attempt["settings"]
        config = {attempt["macros"].get(name, name): value for name, value in named.items()}
        config |= {"STEPS": str(attempt["steps"]), "data": attempt["data"]["name"]}
        config["data digest"] = (attempt["data"]["digest"] or "")[:12]
        return {name: value for name, value in config.items() if name not in _SEEDS}

    def curve(self, split: str, metric: str) -> tuple[list[int], list[float]]:
        lines = [x for x in self.lines if x["split"] == split and x.get(metric) is not None]
        return [line["step"] for line in lines], [line[metric] for line in lines]


def read_runs(workdirs: Sequence[str]) -> list[Run]:
    paths = list(dict.fromkeys(map(resolve, workdirs)))
    shared = os.path.commonpath([f"/{path.parent}" for path in paths])
    runs = []
    for path in paths:
        if not path.is_dir() or not (attempts := read_lines(path / "attempts.jsonl")):
            raise InputError(f"{path} is not a run directory: it holds no attempts.jsonl.")
        file = path / "result.json"
        result = json.loads(file.read_bytes()) if file.exists() else None
        lines = read_lines(path / "metrics.jsonl")
        runs.append(Run(os.path.relpath(f"/{path}", shared), attempts[-1], lines, result))
    return runs


def grouped(runs: Sequence[Run]) -> list[list[Run]]:
    """A second run with the same seed is no new evidence, so it starts another group."""
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            if group[0].config == run.config and run.seed not in [other.seed for other in group]:
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def pooled(points: Sequence[Point]) -> Point:
    """The mean over seeds. Its interval joins their spread with that of the shared episodes."""
    if len(points) == 1:
        return points[0]
    if any(point["mean"] is None for point in points):
        return {"mean": None, "ci95": None}
    means, count = [point["mean"] for point in points], len(points)
    seeds = stdtrit(count - 1, 0.975) * statistics.stdev(means) / count**0.5
    episodes = statistics.fmean(point["ci95"] or 0 for point in points)
    return {"mean": statistics.fmean(means), "ci95": float(seeds**2 + episodes**2) ** 0.5}
