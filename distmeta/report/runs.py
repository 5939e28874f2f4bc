"""Reads runs, and groups those that differ only in their seed."""

import json
import math
import os
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from scipy.special import stdtrit

from distmeta.core.errors import InputError
from distmeta.storage import lengths
from distmeta.storage.files import read_lines, resolve
from distmeta.storage.probe_comparison import differences

Point = dict[str, Any]  # A `mean` and a `ci95`, either of which may be None.

_SEEDS = ("SEED", "Experiment.seed", "seed")


class LoggedRun(NamedTuple):
    name: str
    attempt: dict[str, Any]  # The last.
    lines: list[dict[str, Any]]
    result: dict[str, Any] | None
    history: dict[str, str]  # What sets it apart from a run that had its last settings throughout.

    @property
    def is_extended(self) -> bool:
        """Whether it has trained on since its result."""
        last = self.result["last_step"] if self.result else math.inf
        return any(line["step"] > last for line in self.lines)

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
        config |= self.history
        config["data digest"] = (attempt["data"]["digest"] or "")[:12]
        return {name: value for name, value in config.items() if name not in _SEEDS}

    def curve(self, split: str, metric: str) -> tuple[list[int], list[float]]:
        lines = [x for x in self.lines if x["split"] == split and x.get(metric) is not None]
        return [line["step"] for line in lines], [line[metric] for line in lines]


def read_runs(workdirs: Sequence[str]) -> list[LoggedRun]:
    paths = list(dict.fromkeys(map(resolve, workdirs)))
    shared = os.path.commonpath([f"/{path.parent}" for path in paths])
    runs = []
    for path in paths:
        if not path.is_dir() or not (attempts := read_lines(path / "attempts.jsonl")):
            raise InputError(f"{path} is not a run directory: it holds no attempts.jsonl.")
        file = path / "result.json"
        result = json.loads(file.read_bytes()) if file.exists() else None
        lines = read_lines(path / "metrics.jsonl")
        name = os.path.relpath(f"/{path}", shared)
        runs.append(LoggedRun(name, attempts[-1], lines, result, _history(attempts)))
    return _with_computations(runs)


def _history(attempts: list[dict[str, Any]]) -> dict[str, str]:
    steps = attempts[-1]["steps"]
    phases = lengths.shortened(lengths.taken(attempts, steps), steps)
    found = {lengths.MACRO: phases, "continued from": attempts[0].get("continued_from")}
    return {name: str(value) for name, value in found.items() if value}


def _with_computations(runs: list[LoggedRun]) -> list[LoggedRun]:
    """Runs with the same settings may have had other code or rates. That becomes a setting too."""

    def alike(a: LoggedRun, b: LoggedRun) -> bool:
        if a.result and b.result and a.result.get("interval") != b.result.get("interval"):
            return False
        if a.is_extended or b.is_extended:
            return False
        if "probe" in a.attempt and "probe" in b.attempt:
            return not differences(a.attempt, b.attempt)
        return bool(a.attempt["bindings"] and b.attempt["bindings"])  # A program's rate is unknown.

    named = []
    for run in runs:
        peers = [other for other in runs if other.config == run.config]
        first = next(other for other in peers if other is run or alike(other, run))
        if any(other is not peers[0] and not alike(peers[0], other) for other in peers):
            run = run._replace(history=run.history | {"computes": f"as {first.name}"})
        named.append(run)
    return named


def grouped(runs: Sequence[LoggedRun]) -> list[list[LoggedRun]]:
    """A second run with the same seed is no new evidence, so it starts another group."""
    groups: list[list[LoggedRun]] = []
    for run in runs:
        for group in groups:
            if group[0].config == run.config and run.seed not in [other.seed for other in group]:
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def pooled(points: Sequence[Point]) -> Point:
    """The mean over seeds. Its interval joins their spread with that of the shared test."""
    if len(points) == 1:
        return points[0]
    if any(point["mean"] is None for point in points):
        return {"mean": None, "ci95": None}
    means, count = [point["mean"] for point in points], len(points)
    seeds = stdtrit(count - 1, 0.975) * statistics.stdev(means) / count**0.5
    if any(point["ci95"] is None for point in points):
        return {"mean": statistics.fmean(means), "ci95": None}
    episodes = statistics.fmean(point["ci95"] for point in points)
    return {"mean": statistics.fmean(means), "ci95": float(seeds**2 + episodes**2) ** 0.5}
