"""The held-out scores of a run's best checkpoint: `result.json`."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from etils import epath

from distmeta.checks import EpisodeCount, checked
from distmeta.data.addresses import first_step
from distmeta.data.source import Episode, Source
from distmeta.errors import InputError
from distmeta.experiment import Experiment, check_learner
from distmeta.independence import mixes_queries
from distmeta.learner import Evaluate, Learner, Meta, Scores
from distmeta.named_arrays import sha256, unflatten
from distmeta.runtime import earlier_run, hosts, run_directory
from distmeta.runtime.checkpoint_format import Saved
from distmeta.runtime.checkpoints import Checkpoints
from distmeta.runtime.evaluation import Evaluator
from distmeta.runtime.mesh import to_devices
from distmeta.runtime.plan import Plan, make_plan, one_task
from distmeta.runtime.storage import read_lines, resolve, to_json, write_whole
from distmeta.start import first_meta
from distmeta.summaries import Tests, summarised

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
    episodes: EpisodeCount | None = None,
) -> Run:
    """Scores the checkpoint in `workdir` that validated best. Writes nothing."""
    path = resolve(workdir)
    with hosts.together():
        for attempt in run_directory.attempts(path)[-1:]:
            experiment = earlier_run.read_as_in(path, experiment)
            earlier_run.check_data(path, experiment.data, split)
            _check_learned(attempt["settings"], experiment)
    with (
        jax.default_matmul_precision(experiment.matmul_precision),
        contextlib.closing(hosts.Clock(experiment.stall_seconds)) as clock,
    ):
        plan = make_plan(experiment)
        plan = plan.as_recorded(run_directory.last_topology(path)) or plan
        checkpoints = Checkpoints(path)
        if best := checkpoints.best():
            record = run_directory.read_record(path) | {"signature": checkpoints.signature(best[0])}
            check_learner(record, experiment.learner, _meta_of(best[1], plan))
        return score(plan, path, checkpoints, Evaluator(plan), split, episodes, clock.pulse)


def _meta_of(saved: Saved, plan: Plan) -> Meta:
    return unflatten(saved.arrays, plan.abstract_state.meta, "meta.")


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
    meta = _meta_of(best[1], plan)
    placed, learner = to_devices(meta, plan.abstract_state.meta), experiment.learner
    evaluator_of = functools.cache(functools.partial(Evaluator, plan))

    data = experiment.data
    untrained = learner.untrained if data.against_untrained else {}
    first = first_meta(plan, path) if untrained else None
    if untrained and first is None:
        log.warning("Leaving out %s, as WARM_START is gone.", ", ".join(untrained))

    def tested(split: str) -> Tests:
        def scorer(evaluate: Evaluate, meta: Meta | None, tuning: int | None = None) -> Scores:
            where = ("val", tuning) if tuning else (split, episodes)
            return evaluator_of(evaluate)(meta or plan.initial_meta(), *where, between_batches)

        scores = evaluator(placed, split, episodes, between_batches)
        baselines = {**learner.baselines(placed, scorer)}
        baselines |= {name: scorer(each, first) for name, each in untrained.items() if first}
        baselines |= _of_the_data(data, split, episodes, between_batches)
        variants = {}
        for number, (name, variant) in enumerate(learner.variants.items(), 1):
            log.info("Testing %s, variant %d of %d.", name, number, len(learner.variants))
            variants[name] = scorer(variant.evaluate, placed), variant.baselines(placed, scorer)
        return scores, baselines, variants

    log.info("Scoring step %d on %s episodes, with any baselines.", best[0], split)
    last_params = {k: x for k, x in latest[1].arrays.items() if k.startswith("meta.params")}
    with hosts.together():
        own = _protocol(experiment, meta, split), _stability(learner, path)
    protocol, stability = hosts.exchange(own)[0]
    result = {
        "step": best[0],
        "split": split,
        "episodes": episodes,
        "protocol": protocol,
        "data": data.name,
        "class_split": data.split_name,
        "forecast": data.record.get("forecast"),
        **summarised(tested, data, split, episodes),
        "curve_every": learner.curve_every,
        "stability": stability,
        "last_step": latest[0],
        "train_seconds": latest[1].train_seconds,
        "params_sha256": sha256(last_params),
    }
    return Run(meta, result)


def _protocol(experiment: Experiment, meta: Meta, split: str) -> str:
    """The one that really runs."""
    learner, task = experiment.learner, one_task(experiment, split)
    if learner.protocol == "inductive" and isinstance(task, Episode):
        is_mixed = mixes_queries(learner, meta, task.support_x, task.support_y)
        return "transductive" if is_mixed else "inductive"
    return learner.protocol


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
