"""The training loop, for every learner and any number of hosts."""

import contextlib
import functools
import logging

import jax
from etils import epath

from distmeta import results
from distmeta.errors import Preempted
from distmeta.experiment import Experiment
from distmeta.named_arrays import named_arrays, unflatten
from distmeta.runtime import hosts, run_directory, signals
from distmeta.runtime.checkpoint_format import Saved
from distmeta.runtime.checkpoints import Checkpoints
from distmeta.runtime.evaluation import Evaluator, mean_scores
from distmeta.runtime.mesh import to_devices, to_host
from distmeta.runtime.metric_log import MetricLog
from distmeta.runtime.periodic import ActionRunner, Trigger
from distmeta.runtime.plan import Plan, make_plan
from distmeta.runtime.progress import Progress, brief
from distmeta.runtime.run_directory import NO_RECIPE, Recipe
from distmeta.runtime.state import State
from distmeta.runtime.step import lower_steps
from distmeta.runtime.stepper import Stepper
from distmeta.runtime.storage import resolve, to_json, write_whole
from distmeta.warm_start import Loaded

log = logging.getLogger(__name__)

_PROFILED_STEPS = 5


def meta_train(
    experiment: Experiment, workdir: epath.PathLike, recipe: Recipe = NO_RECIPE
) -> results.Run:
    """Trains, or resumes the run in `workdir`, then tests the checkpoint that validated best.

    Raises:
      InputError: The experiment is invalid, or `workdir` holds a different one.
      Preempted: SIGTERM or Ctrl-C stopped the run after saving it.
    """
    path = resolve(workdir)
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.deferred())
        stack.enter_context(jax.default_matmul_precision(experiment.matmul_precision))
        clock = stack.enter_context(contextlib.closing(hosts.Clock(experiment.stall_seconds)))

        # Whatever can be wrong with the input shows here, before anything is written or compiled.
        with hosts.together():
            plan = make_plan(experiment)
            lowered = lower_steps(plan)
        warm = functools.cache(
            lambda: experiment.warm_start.read(plan.abstract_state.meta, experiment.data)
        )
        if not run_directory.attempts(path):
            warm()
        stack.enter_context(run_directory.claimed(path, plan, recipe))
        checkpoints = Checkpoints(path, experiment.keep_checkpoints)
        stack.callback(checkpoints.close)
        with hosts.together():
            checkpoints.clear_unfinished()
        state, train_seconds, saved_step = _restore(plan, checkpoints)
        state = state or _initialise(plan, warm(), path)
        start = step = int(state.step)
        with hosts.together():
            run_directory.record_attempt(path, plan, recipe, start)
            metric_log = stack.enter_context(contextlib.closing(MetricLog(path, start)))
        log.info("%s", plan)

        progress = Progress(experiment, train_seconds)
        stepper = Stepper(plan, lowered.compile(), start, clock, progress)
        stack.callback(stepper.close)
        evaluator = Evaluator(plan)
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

        pulse = clock.pulse()
        while True:
            done = step == experiment.steps
            if (log_due(step, pulse.now) or done) and step > start:
                metric_log.write(step, "train", progress.report(step, int(state.skipped)))

            # Saving comes before validation, so one that is cut short is redone on resume.
            scheduled = validation_due(step, pulse.now) and step > 0
            save = save_due(step, pulse.now) and step > 0
            if (save or scheduled or done or pulse.stop) and step != saved_step:
                metric_log.upload()
                arrays = named_arrays(plan.portable(state))
                checkpoints.save(step, Saved(arrays, progress.train_seconds))
                saved_step = step
            stop_if_asked(pulse)

            if scheduled or done:
                scores = evaluator(state.meta, "val", experiment.eval_episodes, stop_if_asked)
                means = mean_scores(experiment.data, "val", scores)
                log.info("step %d validation  %s", step, brief(means))
                metric_log.write(step, "val", means)
                checkpoints.rank(step, experiment.learner.score(means))
                if scheduled and (hook := experiment.learner.after_validation):
                    meta, halt = hook(to_host(state.meta), step, means)
                    state = state._replace(meta=to_devices(meta, plan.abstract_state.meta))
                    done = done or halt

            for action in actions:
                if action.due(step, pulse.now):
                    meta = to_host(state.meta)
                    if hosts.is_leader():
                        action.run(step, meta)
            if done:
                break

            now = clock.pulse().now
            for trigger in triggers:
                trigger.finished(step, now)
            limit = min(trigger.next_step(step, experiment.steps) for trigger in triggers)
            if profile_due(step, now):
                with jax.profiler.trace(str(path / "profile")):
                    state, pulse = stepper.advance(state, min(limit, step + _PROFILED_STEPS))
            else:
                state, pulse = stepper.advance(state, limit)
            step = int(state.step)

        if start == 0 < step and progress.idle:
            log.warning(
                "No step trained on %s. Raise STEPS.", " or ".join(map(repr, sorted(progress.idle)))
            )
        finish_background_work()
        metric_log.upload()
        run = results.score(plan, path, checkpoints, evaluator, "test", None, stop_if_asked)
        with hosts.together():
            results.write(path, plan, run)
        return run


def dry_run(experiment: Experiment, workdir: epath.PathLike, recipe: Recipe) -> Plan:
    """Makes the checks that `meta_train` starts with, and writes nothing."""
    path, plan = resolve(workdir), make_plan(experiment)
    lower_steps(plan)
    if not run_directory.attempts(path):
        experiment.warm_start.read(plan.abstract_state.meta, experiment.data)
    run_directory.check_fits(path, plan, recipe)
    return plan


def _initialise(plan: Plan, warm: Loaded | None, path: epath.Path) -> State:
    if warm is None:
        return plan.initial_state()
    like = plan.abstract_state.meta
    arrays = named_arrays(to_host(plan.initial_meta()), "meta.") | warm.arrays
    with hosts.together():
        if hosts.is_leader():
            write_whole(path / "warm_start.json", to_json(warm.report, indent=2))
    meta = jax.tree.unflatten(jax.tree.structure(like), arrays.values())
    return plan.initial_state(to_devices(meta, like))


def _restore(plan: Plan, checkpoints: Checkpoints) -> tuple[State | None, float, int | None]:
    """The state, the seconds that went into it, and its step, if there is a checkpoint."""
    if (latest := checkpoints.latest()) is None:
        return None, 0.0, None
    step, saved = latest
    state = plan.placed(unflatten(saved.arrays, plan.abstract_portable()))
    log.info("Resuming from step %d.", step)
    return state, saved.train_seconds, step
