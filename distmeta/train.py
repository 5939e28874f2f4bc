"""The training loop, for every learner and any number of hosts."""

import contextlib
import functools
import logging
import shlex
from collections.abc import Iterator

import jax
from etils import epath

from distmeta import results
from distmeta.errors import Preempted
from distmeta.experiment import Experiment
from distmeta.named_arrays import named_arrays, unflatten
from distmeta.runtime import hosts, run_directory, signals, tuning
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
        compiled = tuning.chosen(plan, lowered, run_directory.last_topology(path), clock)
        plan = compiled.plan
        state, train_seconds, saved_step = _restore(plan, checkpoints)
        state = state or _initialise(plan, warm(), path)
        start = step = int(state.step)
        with hosts.together():
            run_directory.record_attempt(path, plan, recipe, start)
            metric_log = stack.enter_context(contextlib.closing(MetricLog(path, start)))
        log.info("%s", plan)

        progress = Progress(experiment, train_seconds, int(state.skipped), compiled.flops())
        stepper = Stepper(plan, compiled.checked(), start, clock, progress)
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

        def log_training(step: int) -> None:
            metric_log.write(step, "train", progress.report(step))

        def validate(state: State) -> dict[str, float]:
            scores = evaluator(state.meta, "val", experiment.eval_episodes, stop_if_asked)
            means = mean_scores(experiment.data, "val", scores)
            log.info("step %d validation  %s", step, brief(means))
            metric_log.write(step, "val", means)
            metric_log.check()
            checkpoints.rank(step, experiment.learner.score(means))
            return means

        pulse = clock.pulse()
        while True:
            step, now = stepper.step, pulse.now
            done = step == experiment.steps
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

                if scheduled or done:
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
            limit = min(trigger.next_step(step, experiment.steps) for trigger in triggers)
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


@contextlib.contextmanager
def _profiled(folder: epath.Path, step: int) -> Iterator[None]:
    with jax.profiler.trace(str(folder)):
        yield
    log.info(
        "Traced from step %d into %s. To see it: pip install xprof; xprof --logdir %s",
        *(step, folder, shlex.quote(str(folder))),
    )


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
