"""Puts a family of problems, an optimizer network and a gradient estimator together."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from distmeta.core.checks import Count, EpisodeSteps, Positive, checked
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner, Prediction
from distmeta.core.meta import Meta
from distmeta.core.scoring import Metrics, Variant
from distmeta.core.source import WithResident
from distmeta.core.trees import PyTree
from distmeta.gradients.truncated import Advanced, Backprop, Estimator, Lifecycle, Window, truncated
from distmeta.learners.optimizers import descent
from distmeta.learners.optimizers.curriculum import Curriculum
from distmeta.learners.optimizers.imitation import Imitation, taught
from distmeta.learners.optimizers.networks.described import described
from distmeta.learners.optimizers.networks.network import Fixed, OptimizerNetwork
from distmeta.learners.optimizers.problems.problem import Problem, Problems, drawn, variants_of
from distmeta.learners.optimizers.problems.wrappers import population
from distmeta.learners.optimizers.scheduled import Scheduled, scheduled
from distmeta.learners.optimizers.tuned import tuned

MetaLoss = Literal["mean", "last", "log", "late"]
Length = EpisodeSteps | tuple[EpisodeSteps, EpisodeSteps] | Curriculum
ProblemOf = Callable[[WithResident, jax.Array], Problem]

_BACKPROP = Backprop()


@checked
def learned_optimizer(
    problem: Problems,
    network: OptimizerNetwork,
    estimator: Estimator = _BACKPROP,
    steps: Length = 100,
    eval_steps: EpisodeSteps | None = None,
    meta_loss: MetaLoss = "mean",
    tricks: Sequence[Callable[[Problems], Problems]] = (),
    imitation: Imitation | None = None,
    particles: Count = 1,
    best_so_far: bool = False,
    variants: Mapping[str, Problems] | None = None,
    longer: Count | None = 10,
    tuning_problems: Count | None = 32,
    loss_cap: Positive | None = None,
    schedule: bool = False,
) -> Learner:
    """Meta-trains the network to minimise the problems. Its data is a `problem_data` source.

    Args:
      steps: Of an episode in training. A pair gives the bounds of a log-uniform draw.
      eval_steps: Of a held-out problem. By default, the most in training.
      meta_loss: Of a window: its mean loss, its last, or the mean of their logarithms, for losses
        that are positive.
      tricks: Wrap the problems in training alone, as `RandomScaling` does.
      particles: Points that search each problem together, for the baselines too.
      best_so_far: Score the lowest loss that was seen, as in global optimization.
      variants: Other problems to test on. By default, those that the family names.
      longer: Also test for so many times `eval_steps`.
      tuning_problems: How many validation problems tune the baselines. None leaves those out.
      loss_cap: In training, no loss counts for more than so many times |its episode's first|.
        A window that diverges then counts too. With None it is dropped.
      schedule: Give every episode a warm-up and a cosine decay. The test then has a tuned rate,
        and AdamW, Muon and the untrained network as its baselines.
    """
    curriculum = steps if isinstance(steps, Curriculum) else None
    shortest, longest = _bounds(steps)
    eval_steps = eval_steps or longest
    variants = variants_of(problem) if variants is None else variants
    trained_on = functools.reduce(lambda inner, trick: trick(inner), tricks, problem)

    def problem_of(problems: Problems, task: WithResident, key: jax.Array) -> Problem:
        one = drawn(problems, jax.random.fold_in(key, 0), task.resident)
        return population(one, particles) if particles > 1 else one

    def run(
        problems: Problems, length: int, network: OptimizerNetwork, weights: PyTree, *at: PyTree
    ) -> Metrics:
        key = jax.random.fold_in(at[1], 1)
        return descent.curves(network, weights, problem_of(problems, *at), key, length, best_so_far)

    def test(problems: Problems, length: int) -> Variant:
        own = functools.partial(run, problems, length)
        if schedule:
            return scheduled(own, network, length, tuning_problems)
        variant = Variant(lambda meta, task, key: own(network, meta.params, task, key))
        if tuning_problems is None:
            return variant
        return variant._replace(baselines=tuned(own, tuning_problems))

    def evaluate(meta: Meta, task: WithResident, key: jax.Array) -> Metrics:
        metrics = longer = as_trained.evaluate(meta, task, key)
        if curriculum and longest > eval_steps:
            longer = test(problem, longest).evaluate(meta, task, key)
        return metrics | (curriculum.measured(longer["loss"]) if curriculum else {})

    def init(key: jax.Array, task: WithResident) -> Meta:
        weights = network.init(key)
        return Meta(weights, curriculum.start(weights) if curriculum else ())

    def check(task: PyTree) -> None:
        if not isinstance(task, WithResident):
            raise InputError("A learned optimizer needs problem_data, mnist or glyphs as its data.")
        # As concrete JAX arrays, a family can both look at the data and index it by traced values.
        task = jax.device_put(task)
        for problems in (trained_on, problem, *variants.values()):
            jax.eval_shape(functools.partial(check_problems, problems, task))

    def check_problems(problems: Problems, task: WithResident) -> None:
        key = jax.random.key(0)
        run = descent.begin(Fixed(), problem_of(problems, task, key), key)
        for loss in jax.tree.leaves(run.point.parts):
            if shape := loss.shape[particles > 1 :]:
                raise InputError(f"A problem's loss must be a scalar, but has shape {list(shape)}.")
        if problems is trained_on:
            network.check(run.point.params)
        network.start(run.point.params)

    as_trained, in_training = test(problem, eval_steps), functools.partial(problem_of, trained_on)
    second_order = getattr(estimator, "second_order", False)
    episodes = Lifecycle(
        lambda task, key: descent.begin(
            network, in_training(task, key), jax.random.fold_in(key, 1)
        ),
        functools.partial(
            _unroll,
            network,
            in_training,
            meta_loss,
            loss_cap,
            eval_steps if schedule else None,
            second_order,
        ),
        functools.partial(_length, steps),
        shortest,
        longest,
        slot=lambda task: task.own,
        capped=loss_cap is not None,
    )
    objectives = {"train": truncated(episodes, estimator)}
    if imitation:
        window = Backprop(estimator.window or _BACKPROP.window)
        for teacher in imitation.teachers:
            lessons = taught(episodes, in_training, network, teacher, imitation.span)
            objectives[f"imitate_{teacher.method}"] = truncated(lessons, window)
    tests = {name: test(problems, eval_steps) for name, problems in variants.items()}
    return Learner(
        init=init,
        objectives=objectives,
        evaluate=evaluate,
        baselines=as_trained.baselines,
        tuned=as_trained.tuned,
        variants=tests | ({"longer": test(problem, longer * eval_steps)} if longer else {}),
        check=check,
        choose=imitation.choose if imitation else Learner.choose,
        after_validation=curriculum.after_validation if curriculum else None,
        protocol=f"{'best' if best_so_far else 'last'} of {eval_steps:,} steps",
        settings={
            "problem": trained_on,
            "network": network,
            "estimator": estimator,
            "steps": steps,
            "eval_steps": eval_steps,
            "meta_loss": meta_loss,
            "imitation": imitation,
            "particles": particles,
            "best_so_far": best_so_far,
            "loss_cap": loss_cap,
            "schedule": schedule,
        },
        prediction=Prediction(kind="optimizer", record={"optimizer": described(network)}),
    )


def _unroll(
    network: OptimizerNetwork,
    problem_of: ProblemOf,
    meta_loss: MetaLoss,
    loss_cap: float | None,
    usual_steps: int | None,
    second_order: bool,
    weights: PyTree,
    run: descent.Descent,
    window: Window,
) -> tuple[jax.Array, Advanced]:
    run, (params, losses, sizes) = descent.advance(
        Scheduled(network, jnp.sqrt(usual_steps / window.end), window.end)
        if usual_steps
        else network,
        weights,
        problem_of(window.task, window.episode),
        run,
        window.steps,
        window.keys,
        lambda taken: (taken.point.params, taken.point.loss, taken.step_size),
        active=window.active,
        second_order=second_order,
    )
    terms = losses if loss_cap is None else jnp.fmin(losses, descent.cap(run, loss_cap))
    loss = _reduced(meta_loss, terms.reshape(len(terms), -1), window)
    loss += network.penalty(weights, params, losses, jax.random.fold_in(window.keys[0], 1))
    capped = jnp.where(abs(losses) < run.ceiling, losses, run.ceiling)
    metrics = {"loss": capped.mean(), "step_size": sizes.mean(where=window.active)}
    return loss, Advanced(run, metrics, (capped == run.ceiling).any() | ~jnp.isfinite(loss))


def _reduced(meta_loss: MetaLoss, losses: jax.Array, window: Window) -> jax.Array:
    """From `[steps, particles]`."""
    if meta_loss == "last":
        return losses[-1].mean()  # Past the episode's end, the parameters stand still.
    if meta_loss == "late":
        is_late = window.active & (window.steps >= 3 * window.end // 4)
        share = is_late.sum() / (window.end - 3 * window.end // 4)
        mean = jnp.where(is_late, losses.mean(1), 0).sum() / jnp.maximum(is_late.sum(), 1)
        return share * jnp.log(mean + 1e-8)
    terms = jnp.log(losses + 1e-8) if meta_loss == "log" else losses
    return jnp.where(window.active, terms.mean(1), 0).mean()


def _bounds(steps: Length) -> tuple[int, int]:
    if isinstance(steps, Curriculum):
        return steps.lengths[0], steps.lengths[-1]
    low, high = steps if isinstance(steps, tuple) else (steps, steps)
    if not 0 < low <= high:
        raise InputError(f"INNER_STEPS must be (shortest, longest), from 1 up, but is {steps}.")
    return low, high


def _length(steps: Length, meta: Meta, key: jax.Array) -> jax.Array | int:
    if isinstance(steps, Curriculum):
        return steps.length(meta.shared)
    low, high = _bounds(steps)
    return low if low == high else jnp.round(low * (high / low) ** jax.random.uniform(key))
