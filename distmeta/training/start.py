"""Where an attempt starts: afresh, from other weights, or from a checkpoint of the same run."""

import json
import logging
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from distmeta.core.errors import InputError
from distmeta.core.experiment import Experiment
from distmeta.core.meta import Meta
from distmeta.core.named_arrays import named_arrays, unflatten
from distmeta.core.patterns import patterned
from distmeta.core.scoring import check_ranking
from distmeta.data.episodes import leaks
from distmeta.runtime import fitting, hosts
from distmeta.runtime.evaluation import Evaluator, final, metric_names
from distmeta.runtime.mesh import to_devices, to_host
from distmeta.runtime.plan import Plan, make_plan
from distmeta.runtime.state import State
from distmeta.storage import run_directory
from distmeta.storage.checkpoints import Checkpoints
from distmeta.storage.files import read_lines, resolve, to_json, write_whole
from distmeta.storage.probe_comparison import CHAOS, NUDGE, differences, is_same_setup
from distmeta.storage.run_directory import WARM_WEIGHTS, Recipe, validations
from distmeta.training import attempts, earlier_run, earlier_weights
from distmeta.training.earlier_weights import Loaded
from distmeta.training.intervals import over_episodes
from distmeta.training.probe import Prober

log = logging.getLogger(__name__)

_NUDGES = 3


class Origin(NamedTuple):
    """What is known of the start before anything is compiled."""

    plan: Plan
    run: epath.Path | None  # The directory whose latest checkpoint is next, if there is one.
    warm: Loaded | None


class Start(NamedTuple):
    state: State
    train_seconds: float
    saved_step: int | None  # If this run directory has the state already.


def origin_of(path: epath.Path, continue_from: epath.PathLike | None) -> epath.Path | None:
    """A run's own checkpoint always comes first."""
    if run_directory.attempts(path):
        return path
    if continue_from is None:
        return None
    if not run_directory.attempts(other := resolve(continue_from)):
        raise InputError(f"There is nothing to continue: {other} holds no trained checkpoint.")
    return other


def planned(
    experiment: Experiment,
    path: epath.Path,
    continue_from: epath.PathLike | None,
    is_for_this_host: bool = True,
) -> Origin:
    """Plans the run, and finds what it starts from. All hosts call this together."""
    with hosts.together():
        if run := origin_of(path, continue_from):
            experiment = earlier_run.read_as_in(run, experiment)
        if run and run != path:
            earlier_run.check_data(run, experiment.data, "test")
            attempts.check_length(experiment.steps, run_directory.saved_step(run))
    with hosts.together():
        plan = make_plan(experiment)
        if is_for_this_host:
            fitting.check_host(plan)
        check_ranking(experiment.rank_by or experiment.learner.score, metric_names(plan))
    return Origin(plan, run, None if run else _read_warm_start(plan))


def begin(
    origin: Origin,
    step: fitting.Step,
    path: epath.Path,
    recipe: Recipe,
    checkpoints: Checkpoints,
    evaluator: Evaluator,
    clock: hosts.Clock,
) -> Start:
    """Checks that the run still computes what it did, records the attempt, and places the state."""
    plan, other = step.plan, origin.run if origin.run != path else None
    latest = checkpoints.latest()
    saved_step, warm = latest and latest[0], origin.warm
    if latest is None and other and (latest := Checkpoints(other).latest()) is None:
        raise InputError(f"There is nothing to continue: {other} has no intact checkpoint.")
    if latest is None and origin.run:  # All its checkpoints are damaged.
        warm = _read_warm_start(plan)
    portable = latest and unflatten(latest[1].arrays, plan.abstract_portable())

    prober = Prober(plan, step.checked(), evaluator)
    attempt = attempts.describe_attempt(plan, recipe, latest[0] if latest else 0)
    is_rough = plan.experiment.matmul_precision != "highest" or step.has_half_precision()
    attempt |= {"low_precision": is_rough, "probe": prober.whole()}
    attempt |= {"continued_from": str(other)} if other else {}
    attempt = json.loads(to_json(attempt))
    if earlier := hosts.exchange(run_directory.attempts(path))[0]:
        if "probe" in earlier[-1]:
            _check_probe(path, earlier[-1], attempt, prober)
        is_exact = all(is_same_setup(each, attempt) for each in earlier)
        _check_validation(path, plan, checkpoints, evaluator, clock, is_exact)
        _rank_again(path, plan.experiment, checkpoints)

    with hosts.together():
        used = leaks.recorded(run_directory.read_record(origin.run)) if origin.run else {}
    with hosts.together():
        attempts.record_attempt(path, plan, recipe, attempt, warm.used if warm else used)
        if hosts.is_leader():
            _keep_warm_start(path, warm, other)
    if latest is None or portable is None:
        return Start(plan.initial_state(warm and _warmed(plan, warm.arrays)), 0.0, None)
    log.info("Resuming from step %d%s.", latest[0], f" of {other}" if other else "")
    return Start(plan.placed(portable), latest[1].train_seconds, saved_step)


def first_meta(plan: Plan, path: epath.Path) -> Meta | None:
    """What the run began with. None if that was a warm start, whose weights are now gone."""
    if (path / WARM_WEIGHTS).exists():
        return _warmed(plan, safetensors.numpy.load((path / WARM_WEIGHTS).read_bytes()))
    if not (path / "warm_start.json").exists():
        return plan.initial_meta()
    try:  # The first release kept no copy.
        warm = _read_warm_start(plan)
    except InputError:
        return None
    return warm and _warmed(plan, warm.arrays)


def _read_warm_start(plan: Plan) -> Loaded | None:
    experiment = plan.experiment
    return earlier_weights.read(
        experiment.warm_start, plan.abstract_state.meta, experiment.learner, experiment.data
    )


def _warmed(plan: Plan, loaded: dict[str, np.ndarray]) -> Meta:
    like = plan.abstract_state.meta
    first = named_arrays(to_host(plan.initial_meta()), "meta.")
    arrays = [loaded.get(name, x) for name, x in first.items()]
    return to_devices(jax.tree.unflatten(jax.tree.structure(like), arrays), like)


def _keep_warm_start(path: epath.Path, warm: Loaded | None, other: epath.Path | None) -> None:
    """The baselines without training begin from it too, even once its source is gone."""
    if warm:
        arrays = {name: np.array(x, order="C") for name, x in warm.arrays.items()}
        write_whole(path / WARM_WEIGHTS, safetensors.numpy.save(arrays))
        write_whole(path / "warm_start.json", to_json(warm.report, indent=2))
    elif not run_directory.attempts(path):
        for name in (WARM_WEIGHTS, "warm_start.json"):
            (path / name).unlink(missing_ok=True)
            if other and (other / name).exists():
                write_whole(path / name, (other / name).read_bytes())


def _rank_again(path: epath.Path, experiment: Experiment, checkpoints: Checkpoints) -> None:
    """A learner's `score` may have changed, and earlier scores must compare with new ones."""
    scores = {line["step"]: experiment.score(line) for line in validations(path)}
    for step, score in hosts.exchange(checkpoints.outdated(scores))[0]:
        checkpoints.rank(step, score, checkpoints.signature(step))


def _check_probe(
    path: epath.Path, last: dict[str, Any], attempt: dict[str, Any], prober: Prober
) -> None:
    if not any(hosts.exchange(bool(differences(last, attempt)))):
        return
    # A chaotic learner makes much of a rounding error, so see how much before blaming the code.
    nudged = [prober.learner(number) for number in range(1, 1 + _NUDGES)]
    with hosts.together():
        if changes := differences(last, attempt, nudged):
            raise attempts.changed(path, "code, rates or data, as a fixed probe shows", changes)


def _check_validation(
    path: epath.Path,
    plan: Plan,
    checkpoints: Checkpoints,
    evaluator: Evaluator,
    clock: hosts.Clock,
    is_exact: bool,
) -> None:
    """The best checkpoint must score as it did. Some changes show only at trained weights."""
    if (best := checkpoints.best()) is None:
        return
    like = plan.abstract_state.meta
    meta = unflatten(best[1].arrays, like, "meta.")

    def validated(params: Any) -> dict[str, Any]:
        placed = to_devices(meta._replace(params=params), like)
        scores = evaluator(placed, "val", plan.experiment.eval_episodes, clock.stop_if_asked)
        return {name: over_episodes(x) for name, x in final(scores).items()}

    def changes(
        line: dict[str, Any], now: dict[str, Any], nudged: dict[str, Any]
    ) -> dict[str, tuple]:
        found = {}
        for name in (name for name in now if line.get(name) is not None):
            mean, before = now[name]["mean"], line[name]
            # Other versions and devices may draw or round otherwise, but not beyond chance.
            slack = 1e-4 * abs(before) if is_exact else now[name]["ci95"] + 0.01 * abs(before)
            if abs(mean - before) > slack + CHAOS * abs(nudged[name]["mean"] - mean):
                found[f"validation {name} at step {best[0]}"] = before, mean
        return found

    lines = [x for x in read_lines(path / "metrics.jsonl") if x["split"] == "val"]
    for line in hosts.exchange([x for x in lines if x["step"] == best[0]])[0]:
        now = validated(meta.params)
        if changes(line, now, now):
            by = jax.device_get(patterned(meta.params))
            nudged = validated(
                jax.tree.map(lambda x, y: (x + NUDGE * y * x).astype(x.dtype), meta.params, by)
            )
            if found := changes(line, now, nudged):
                raise attempts.changed(path, "code or data", found)
