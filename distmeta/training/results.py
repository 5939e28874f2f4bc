"""The held-out scores of a run's best checkpoint: `result.json`."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from etils import epath

from distmeta.core.addresses import Addresses, first_step
from distmeta.core.checks import EpisodeCount, checked
from distmeta.core.episode import Episode, real_rows, take
from distmeta.core.errors import InputError
from distmeta.core.experiment import Experiment, check_learner
from distmeta.core.independence import mixes_queries
from distmeta.core.meta import Meta
from distmeta.core.named_arrays import sha256, unflatten
from distmeta.core.scoring import Evaluate, Scores
from distmeta.runtime import hosts
from distmeta.runtime.evaluation import Evaluator
from distmeta.runtime.mesh import to_devices
from distmeta.runtime.plan import Plan, make_plan, one_task
from distmeta.storage import run_directory
from distmeta.storage.checkpoint_format import Saved
from distmeta.storage.checkpoints import Checkpoints
from distmeta.storage.files import resolve, to_json, write_whole
from distmeta.training import earlier_run
from distmeta.training.start import first_meta
from distmeta.training.summaries import Tests, summarised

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
    data, evaluator_of = experiment.data, functools.cache(functools.partial(Evaluator, plan))
    first = functools.cache(functools.partial(first_meta, plan, path))

    def tested(split: str) -> Tests:
        scorer = _Scorer(data.seed, split, episodes, evaluator_of, first, between_batches)
        if learner.tuned:
            scores = learner.tuned(placed, scorer)
        else:
            scores = evaluator(placed, split, episodes, between_batches)
        baselines = {**learner.all_baselines(placed, scorer), **data.baselines(placed, scorer)}
        variants = {}
        for number, (name, variant) in enumerate(learner.variants.items(), 1):
            log.info("Testing %s, variant %d of %d.", name, number, len(learner.variants))
            own = (
                variant.tuned(placed, scorer) if variant.tuned else scorer(variant.evaluate, placed)
            )
            variants[name] = own, variant.baselines(placed, scorer)
        # One that does not apply to such tasks gives no metric.
        return scores, {name: each for name, each in baselines.items() if each}, variants

    log.info("Scoring step %d on %s episodes, with any baselines.", best[0], split)
    last_params = {k: x for k, x in latest[1].arrays.items() if k.startswith("meta.params")}
    with hosts.together():
        own = _protocol(experiment, meta, split), _stability(experiment, path)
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
        rows = slice(None) if (real := real_rows(task.support_mask)) is None else real
        is_mixed = mixes_queries(learner, meta, *take((task.support_x, task.support_y), rows))
        return "transductive" if is_mixed else "inductive"
    return learner.protocol


def _stability(experiment: Experiment, path: epath.Path) -> dict[str, float] | None:
    """The best validation score, and the mean of those after it: a tuner's measure of a run."""
    scores = np.array(list(map(experiment.score, run_directory.validations(path))))
    if not np.isfinite(scores).any():
        return None
    best, *later = scores[np.nanargmax(scores) :].tolist()
    mean = float(np.mean(later or best))
    return {"best": best, "deviation": best - mean, "score": mean}


@dataclasses.dataclass(frozen=True)
class _Scorer:
    """The `Scorer` of one split."""

    seed: int
    split: str
    episodes: int
    evaluator_of: Callable[[Evaluate], Evaluator]
    first_meta: Callable[[], Meta | None]
    between_batches: Callable[[], object]

    def __call__(self, evaluate: Evaluate, meta: Meta | None, tuning: int | None = None) -> Scores:
        if (meta := meta or self.first_meta()) is None:
            log.warning("Leaving out a baseline without training, as WARM_START is gone.")
            return {}
        where = ("val", tuning) if tuning else (self.split, self.episodes)
        return self.evaluator_of(evaluate)(meta, *where, self.between_batches)

    def on_host(self, score: Callable[[Addresses], Mapping[str, Scores]]) -> Mapping[str, Scores]:
        batches, count = [], -(-self.episodes // _BASELINE_BATCH)
        for indices in np.array_split(np.arange(self.episodes), count):
            batches.append(score(first_step(self.seed, self.split, indices)))
            self.between_batches()
        return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def write(path: epath.Path, plan: Plan, run: Run) -> None:
    if not hosts.is_leader():
        return
    write_whole(path / "result.json", to_json(run.result, indent=2))
    if run.result["by_inner_step"]:
        from distmeta.training.plot import adaptation_png  # matplotlib is slow to import.

        task = one_task(plan.experiment, run.result["split"])
        png = adaptation_png(plan.experiment.learner, run.meta, run.result, task)
        write_whole(path / "adaptation.png", png)
