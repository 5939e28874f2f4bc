"""The training loop, for every learner and any number of hosts."""

import contextlib
import functools
import logging
import shlex
from collections.abc import Callable, Iterator

import jax
from etils import epath

from distmeta.core.errors import Preempted
from distmeta.core.experiment import Experiment
from distmeta.core.meta import Meta
from distmeta.core.named_arrays import named_arrays
from distmeta.core.periodic import ActionRunner, Trigger
from distmeta.runtime import hosts, signals, tuning
from distmeta.runtime.evaluation import Evaluator, mean_scores
from distmeta.runtime.mesh import to_devices, to_host
from distmeta.runtime.plan import Plan
from distmeta.runtime.state import State
from distmeta.runtime.step import lower_steps
from distmeta.storage import run_directory
from distmeta.storage.cache import cache_path
from distmeta.storage.checkpoint_format import Saved
from distmeta.storage.checkpoints import Checkpoints
from distmeta.storage.compiled import kept_with
from distmeta.storage.files import resolve
from distmeta.storage.metric_log import MetricLog
from distmeta.storage.run_directory import NO_RECIPE, Recipe
from distmeta.training import attempts, results
from distmeta.training.progress import Progress, brief
from distmeta.training.start import begin, planned
from distmeta.training.stepper import Stepper

log = logging.getLogger(__name__)

_PROFILED_STEPS = 5


def meta_train(
    experiment: Experiment,
    workdir: epath.PathLike,
    recipe: Recipe = NO_RECIPE,
    *,
    continue_from: epath.PathLike | None = None,
) -> results.Run:
    """Trains, or resumes the run in `workdir`, then tests the checkpoint that validated best.

    Args:
      continue_from: A run whose last step a new `workdir` goes on from, under this experiment's
        code and settings. That run stays as it is.

    Raises:
      InputError: The experiment is invalid, or `workdir` holds a different one.
      Preempted: SIGTERM or Ctrl-C stopped the run after saving it.
    """
    run = train_phase(experiment, workdir, recipe, continue_from)
    assert run is not None
    return run


def train_phase(
    experiment: Experiment,
    workdir: epath.PathLike,
    recipe: Recipe,
    continue_from: epath.PathLike | None,
) -> results.Run | None:
    """As `meta_train`, but it stops with no result where the schedules change their length."""
    path = resolve(workdir)
    end, length = recipe.phases[0] if recipe.phases else (experiment.steps, experiment.steps)
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.deferred())
        stack.enter_context(jax.default_matmul_precision(experiment.matmul_precision))
        clock = stack.enter_context(contextlib.closing(hosts.Clock(experiment.stall_seconds)))

        # Whatever can be wrong with the input shows here, before anything is written or compiled.
        origin = planned(experiment, path, continue_from)
        with hosts.together():
            lowered = lower_steps(origin.plan)
        stack.enter_context(attempts.claimed(path, origin.plan, recipe))
        stack.enter_context(kept_with(path, origin.plan.target.platform))
        checkpoints = Checkpoints(path, experiment.keep_checkpoints)
        stack.callback(checkpoints.close)
        with hosts.together():
            checkpoints.clear_unfinished()
        recorded = run_directory.last_topology(path)
        compiled = tuning.chosen(origin.plan, lowered, recorded, clock, cache_path("forms"))
        plan, experiment = compiled.plan, compiled.plan.experiment
        log.info("%s", plan)
        evaluator = Evaluator(plan)
        state, train_seconds, saved_step = begin(
            origin, compiled, path, recipe, checkpoints, evaluator, clock
        )
        start = step = int(state.step)
        with hosts.together():
            metric_log = stack.enter_context(contextlib.closing(MetricLog(path, start)))

        progress = Progress(experiment, train_seconds, int(state.skipped), compiled.flops())
        sign = _signer(plan, recipe)
        stepper = Stepper(plan, compiled.checked(), start, clock, progress)
        stack.callback(stepper.close)
        actions = [ActionRunner(action) for action in experiment.actions]
        log_due, save_due = Trigger(experiment.log_every), Trigger(experiment.checkpoint_every)
        validation_due, profile_due = Trigger(experiment.eval_every), Trigger(experiment.profile)
        triggers = [log_due, save_due, validation_due, profile_due, *(a.due for a in actions)]

        def finish_background_work() -> None:
            checkpoints.wait()
            for action in actions:
                action.wait()

        def stop_if_asked(pulse: hosts.Pulse | None = None) -> None:
            if (pulse or clock.pulse()).stop:
                finish_background_work()
                raise Preempted(f"Stopped and saved at step {step}. Run it again to resume.")

        def log_training(step: int) -> None:
            metric_log.write(step, "train", progress.report(step))

        def validate(state: State) -> dict[str, float]:
            scores = evaluator(state.meta, "val", experiment.eval_episodes, stop_if_asked)
            means = mean_scores(experiment.data, "val", scores)
            log.info("step %d validation  %s", step, brief(means))
            metric_log.write(step, "val", means)
            metric_log.check()
            checkpoints.rank(step, experiment.score(means), sign(state.meta))
            return means

        pulse = clock.pulse()
        clock.be_patient(False)
        while True:
            step, now = stepper.step, pulse.now
            done = step == end
            if (log_due(step, now) or done) and step > start:
                stepper.afterwards(functools.partial(log_training, step))
            scheduled = validation_due(step, now) and step > 0
            save = (save_due(step, now) and step > 0) or scheduled or done or pulse.stop
            due_actions = [action for action in actions if action.due(step, now)]
            profiling = profile_due(step, now)

            # Only these need the devices to have caught up.
            if save or due_actions or profiling:
                stepper.finish(state)
                metric_log.check()

                # Saving comes before validation, so one that is cut short is redone on resume.
                if save and step != saved_step:
                    metric_log.upload()
                    arrays = named_arrays(plan.portable(state))
                    checkpoints.save(step, Saved(arrays, progress.train_seconds))
                    saved_step = step
                stop_if_asked(pulse)

                if scheduled or (done and end in (length, experiment.steps)):
                    means = validate(state)
                    if scheduled and (hook := experiment.learner.after_validation):
                        meta, halt = hook(to_host(state.meta), step, means)
                        state = state._replace(meta=to_devices(meta, plan.abstract_state.meta))
                        done = done or halt
                for action in due_actions:
                    meta = to_host(state.meta)
                    if hosts.is_leader():
                        action.run(step, meta)
                if done:
                    break
                now = clock.pulse().now

            for trigger in triggers:
                trigger.finished(step, now)
            limit = min(trigger.next_step(step, end) for trigger in triggers)
            if profiling:
                with _profiled(path / "profile", step):
                    state, pulse = stepper.advance(state, min(limit, step + _PROFILED_STEPS))
                    stepper.finish(state)
            else:
                state, pulse = stepper.advance(state, limit)

        if start == 0 < step and progress.idle:
            log.warning(
                "No step trained on %s. Raise STEPS.", " or ".join(map(repr, sorted(progress.idle)))
            )
        clock.be_patient(True)  # The test restores weights, and compiles its baselines.
        finish_background_work()
        metric_log.upload()
        if end < experiment.steps:
            return None
        run = results.score(plan, path, checkpoints, evaluator, "test", None, stop_if_asked)
        with hosts.together():
            results.write(path, plan, run)
        return run


def dry_run(
    experiment: Experiment,
    workdir: epath.PathLike,
    recipe: Recipe,
    continue_from: epath.PathLike | None = None,
) -> Plan:
    """Makes the checks of `meta_train` that need no compiling, and writes nothing."""
    path = resolve(workdir)
    plan = planned(experiment, path, continue_from).plan
    lower_steps(plan)
    attempts.check_fits(path, plan, recipe)
    return plan


def _signer(plan: Plan, recipe: Recipe) -> Callable[[Meta], list[float] | None]:
    """A recipe without code of the user's says all about its model, and needs no signature."""
    signature, task = (
        plan.experiment.learner.prediction.signature,
        next(iter(plan.examples.values())),
    )
    if signature is None or not any(hosts.exchange(bool(not recipe.text or recipe.code()))):
        return lambda meta: None
    sign = jax.jit(lambda meta: signature(meta, task))
    return lambda meta: to_host(sign(meta)).tolist()


@contextlib.contextmanager
def _profiled(folder: epath.Path, step: int) -> Iterator[None]:
    with jax.profiler.trace(str(folder)):
        yield
    log.info(
        "Traced from step %d into %s. To see it: pip install xprof; xprof --logdir %s",
        *(step, folder, shlex.quote(str(folder))),
    )
