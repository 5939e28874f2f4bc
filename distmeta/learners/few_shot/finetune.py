"""The baseline without meta-learning: supervised pretraining, then fine-tuning on each task."""

import jax
import jax.numpy as jnp

from distmeta.core.checks import checked
from distmeta.core.episode import Episode, concatenate, queries_of
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner, Outcome
from distmeta.core.meta import Meta
from distmeta.core.targets import has_ways
from distmeta.learners.few_shot.heads import Head, WithHead, flat
from distmeta.learners.few_shot.inner_loop import Adaptation, InnerLoop, adapt
from distmeta.learners.few_shot.method import Method, OuterStep
from distmeta.learners.few_shot.problem import (
    FewShotProblem,
    Fit,
    Observe,
    joint,
    penalty_of,
    total_loss,
)
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.adapters import Module
from distmeta.models.model import Pass

_TEN_STEPS = InnerLoop(steps=10)


@checked
def finetune(model: Module | Network, inner: InnerLoop | Adaptation = _TEN_STEPS) -> Learner:
    """Trains one model on the examples of all training tasks, and adapts only in evaluation.

    With classes, it learns to tell all the training classes apart, and each new task gets a head
    of zeros. With other targets, it fits all tasks at once and keeps its head. The inner loop
    fine-tunes every weight.
    """
    network = as_network(model)

    def zero_head(features: jax.Array, outputs: int) -> Head:
        return Head(jnp.zeros((flat(features).shape[1], outputs)), jnp.zeros(outputs))

    def add_classifier(meta: Meta, first_pass: Pass, task: Episode) -> Meta:
        if not has_ways(task.support_y):
            return meta
        if task.classes is None or task.class_count is None:
            raise InputError(
                "finetune pretrains on all classes at once, so the source's episodes must give "
                "`classes` and `class_count`."
            )
        classifier = zero_head(first_pass.outputs, int(task.class_count))
        return meta._replace(params={**meta.params, "classifier": classifier._asdict()})

    def pretraining_loss(meta: Meta, problem: FewShotProblem) -> tuple[jax.Array, Outcome]:
        task, parts = problem.task, (problem.support, queries_of(problem.task))
        done, y = problem.episode_pass(has_ways(task.support_y)), concatenate([x.y for x in parts])
        outputs, mask = done.outputs, joint([x.mask for x in parts], *parts)
        if has_ways(y):
            outputs = Head(**meta.params["classifier"])(outputs)
            y = jnp.where(y >= 0, jnp.asarray(task.classes)[y], y)
        metrics = network.scores(outputs, y, mask, task.units)
        if (penalty := penalty_of(done, joint(list(map(problem.real, parts)), *parts))) is not None:
            metrics["penalty"] = penalty
        return total_loss(metrics), Outcome(metrics)

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        weights = problem.weights
        if problem.ways is not None:
            features = problem.features(weights)
            weights = WithHead(
                weights, zero_head(features, problem.ways).only_for(problem.support.y)
            )
        return adapt(inner, problem, weights, observe)

    return Method(
        name="finetune",
        network=network,
        fit=fit,
        extend=add_classifier,
        own_head=True,
        settings={"inner": inner},
    ).learner(OuterStep(pretraining_loss, returns_loss=True, adapts=False))
