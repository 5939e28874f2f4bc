"""The held-out scores of a run's best checkpoint: `result.json`."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from etils import epath

from distmeta.checks import Count, checked
from distmeta.data.addresses import first_step
from distmeta.data.record import saved_format
from distmeta.data.source import SPLITS, Source
from distmeta.errors import InputError, some
from distmeta.experiment import Experiment, check_digests
from distmeta.learner import Evaluate, Learner, Meta, Scores
from distmeta.named_arrays import sha256, unflatten
from distmeta.runtime import hosts, run_directory
from distmeta.runtime.checkpoints import Checkpoints
from distmeta.runtime.evaluation import Evaluator, by_source, final, interval, intervals
from distmeta.runtime.mesh import to_devices
from distmeta.runtime.plan import Plan, make_plan, one_task
from distmeta.runtime.storage import read_lines, resolve, to_json, write_whole

_BASELINE_BATCH = 250

log = logging.getLogger(__name__)


class Run(NamedTuple):
    meta: Meta  # Of the checkpoint that validated best, in NumPy.
    result: dict[str, Any]  # As in `result.json`.


@checked
def evaluate(
    experiment: Experiment,
    workdir: epath.PathLike,
    split: Literal["train", "val", "test"] = "test",
    episodes: Count | None = None,
) -> Run:
    """Scores the checkpoint in `workdir` that validated best. Writes nothing."""
    path = resolve(workdir)
    with hosts.together():
        for attempt in run_directory.attempts(path)[-1:]:
            record = json.loads((path / "data.json").read_bytes())
            _check_split(attempt["data"], record["members"], experiment.data, split)
            experiment = dataclasses.replace(
                experiment, data=_as_in_training(experiment.data, record)
            )
            _check_learned(attempt["settings"], experiment)
            check_digests(record, experiment.learner)
    with (
        jax.default_matmul_precision(experiment.matmul_precision),
        contextlib.closing(hosts.Clock(experiment.stall_seconds)) as clock,
    ):
        plan = make_plan(experiment)
        plan = plan.as_recorded(run_directory.last_topology(path)) or plan
        return score(plan, path, Checkpoints(path), Evaluator(plan), split, episodes, clock.pulse)


def _as_in_training(data: Source, record: dict[str, Any]) -> Source:
    """Other data must be scaled as the model is used to, and not by a fit of its own."""
    saved = saved_format(record)
    if getattr(saved, "backbone_sha256", None) != getattr(data.format, "backbone_sha256", None):
        raise InputError("BACKBONE must be the one that the run was trained with.")
    if data.read_as and type(saved) is type(data.format) and saved != data.format:
        return data.read_as(saved)
    return data


def _check_split(
    trained_on: dict[str, Any], members: dict[str, list[str]] | None, data: Source, split: str
) -> None:
    if members and data.members:
        used = {name for part in SPLITS[: SPLITS.index(split)] for name in members[part]}
        if seen := sorted(used.intersection(data.members[split])):
            raise InputError(
                f"The {split} split now holds {some(seen)}, which the run has trained or validated "
                "on. Use the same data, DATA_SEED and shares, or data with other names."
            )
        return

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


def _check_learned(trained_with: dict[str, str], experiment: Experiment) -> None:
    settings = experiment.settings()
    for name in (f"learner.{name}" for name in experiment.learner.learned):
        if name in trained_with and trained_with[name] != settings[name]:
            raise InputError(
                f"{name} is {settings[name]}, but was {trained_with[name]} in training. It only "
                "gives a first value, and the checkpoint holds the one that was learned."
            )


def score(
    plan: Plan,
    path: epath.Path,
    checkpoints: Checkpoints,
    evaluator: Evaluator,
    split: str,
    episodes: int | None,
    between_batches: Callable[[], object],
) -> Run:
    experiment = plan.experiment
    episodes = episodes or experiment.eval_episodes
    latest, best = checkpoints.latest(), checkpoints.best()
    if latest is None or best is None:
        raise InputError("The run has no intact checkpoint yet. Train it first.")
    meta = unflatten(best[1].arrays, plan.abstract_state.meta, "meta.")
    placed, learner = to_devices(meta, plan.abstract_state.meta), experiment.learner
    evaluator_of = functools.cache(functools.partial(Evaluator, plan))

    def scorer(evaluate: Evaluate, meta: Meta | None, tuning: int | None = None) -> Scores:
        where = ("val", tuning) if tuning else (split, episodes)
        return evaluator_of(evaluate)(meta or plan.initial_meta(), *where, between_batches)

    log.info("Scoring step %d on %s episodes, with any baselines.", best[0], split)
    scores = evaluator(placed, split, episodes, between_batches)
    baselines = {**learner.baselines(placed, scorer)}
    if experiment.data.against_untrained:
        baselines |= {name: scorer(each, None) for name, each in learner.untrained.items()}
    baselines |= _of_the_data(experiment.data, split, episodes, between_batches)
    variants = {}
    for number, (name, variant) in enumerate(learner.variants.items(), 1):
        log.info("Testing %s, variant %d of %d.", name, number, len(learner.variants))
        variants[name] = _compared(
            scorer(variant.evaluate, placed), variant.baselines(placed, scorer)
        )
    last_params = {k: x for k, x in latest[1].arrays.items() if k.startswith("meta.params")}
    result = {
        "step": best[0],
        "split": split,
        "episodes": episodes,
        "protocol": learner.protocol,
        "data": experiment.data.name,
        "class_split": experiment.data.split_name,
        **_compared(scores, baselines),
        "by_source": {
            part: {"episodes": len(next(iter(own.values()))), "metrics": intervals(own)}
            for part, own in by_source(experiment.data, split, scores).items()
        },
        "variants": variants,
        "curve_every": learner.curve_every,
        "stability": hosts.exchange(_stability(learner, path) if hosts.is_leader() else None)[0],
        "last_step": latest[0],
        "train_seconds": latest[1].train_seconds,
        "params_sha256": sha256(last_params),
    }
    return Run(meta, result)


def _compared(scores: Scores, baselines: Mapping[str, Scores]) -> dict[str, Any]:
    def curves(scores: Scores) -> dict[str, list]:
        return {name: list(map(interval, x.T)) for name, x in scores.items() if x.ndim > 1}

    return {
        "metrics": intervals(scores),
        "by_inner_step": curves(scores),
        "baselines": {name: intervals(each) for name, each in baselines.items()},
        "gains": {
            name: intervals({k: x - other[k] for k, x in final(scores).items() if k in other})
            for name, other in zip(baselines, map(final, baselines.values()), strict=True)
        },
        "baselines_by_inner_step": {
            name: found for name, each in baselines.items() if (found := curves(each))
        },
    }


def _stability(learner: Learner, path: epath.Path) -> dict[str, float] | None:
    """The best validation score, and the mean of those after it: a tuner's measure of a run."""
    lines = [line for line in read_lines(path / "metrics.jsonl") if line["split"] == "val"]
    scores = np.array(
        [learner.score({k: np.nan if x is None else x for k, x in line.items()}) for line in lines]
    )
    if not np.isfinite(scores).any():
        return None
    best, *later = scores[np.nanargmax(scores) :].tolist()
    mean = float(np.mean(later or best))
    return {"best": best, "deviation": best - mean, "score": mean}


def _of_the_data(
    data: Source, split: str, episodes: int, between_batches: Callable[[], object]
) -> dict[str, Scores]:
    """The baselines that need no learner."""
    if not data.baselines:
        return {}
    batches = []
    for indices in np.array_split(np.arange(episodes), -(-episodes // _BASELINE_BATCH)):
        tasks = data.sample(first_step(data.seed, split, indices))
        batches.append(data.baselines(tasks))
        between_batches()
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def write(path: epath.Path, plan: Plan, run: Run) -> None:
    if not hosts.is_leader():
        return
    write_whole(path / "result.json", to_json(run.result, indent=2))
    if run.result["by_inner_step"]:
        from distmeta.plot import adaptation_png  # matplotlib is slow to import.

        task = one_task(plan.experiment, run.result["split"])
        png = adaptation_png(plan.experiment.learner, run.meta, run.result, task)
        write_whole(path / "adaptation.png", png)
