"""The baseline without meta-learning: supervised pretraining, then fine-tuning on each task."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.checks import checked
from distmeta.data.source import Episode
from distmeta.errors import InputError
from distmeta.learner import Learner, Meta, Objective, Outcome, PyTree
from distmeta.learners.few_shot import FewShotProblem, Fit, Method, Observe
from distmeta.learners.heads import Head, flat, run_with_head
from distmeta.learners.inner_loop import Adaptation, InnerLoop, adapt
from distmeta.learners.network import Network, as_network
from distmeta.learners.supervised import is_class
from distmeta.models.forward import Pass

_TEN_STEPS = InnerLoop(steps=10)


@checked
def finetune(model: nn.Module | Network, inner: InnerLoop | Adaptation = _TEN_STEPS) -> Learner:
    """Trains one model on the examples of all training tasks, and adapts only in evaluation.

    With classes, it learns to tell all the training classes apart, and each new task gets a head
    of zeros. With values, it regresses on all tasks at once and keeps its head. The inner loop
    fine-tunes every weight.
    """
    network = as_network(model)

    def zero_head(features: jax.Array, outputs: int) -> Head:
        return Head(jnp.zeros((flat(features).shape[1], outputs)), jnp.zeros(outputs))

    def add_classifier(meta: Meta, first_pass: Pass, task: Episode) -> Meta:
        if not is_class(task.support_y):
            return meta
        if task.classes is None or task.class_count is None:
            raise InputError(
                "finetune pretrains on all classes at once, so the source's episodes must give "
                "`classes` and `class_count`."
            )
        classifier = zero_head(first_pass.outputs, int(task.class_count))
        return meta._replace(params={**meta.params, "classifier": classifier._asdict()})

    def pretraining_loss(meta: Meta, carry: PyTree, task: Episode, key: jax.Array) -> tuple:
        x, y = (task.support_x, task.query_x), jnp.concatenate([task.support_y, task.query_y])
        done = network.run_episode(meta.params["model"], *x, key, meta.shared, is_class(y))
        outputs = done.outputs
        if is_class(y):
            outputs, y = Head(**meta.params["classifier"])(outputs), jnp.asarray(task.classes)[y]
        metrics = network.scores(outputs, y, task.units)
        return metrics["loss"], Outcome(metrics, statistics=network.averages(done))

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        weights = meta.params["model"]
        if problem.ways is not None:
            x, y = problem.task.support_x, problem.task.support_y
            features = network.run(weights, x, averages=problem.averages, headless=True)
            weights = weights, zero_head(features, problem.ways).only_for(y)
        return adapt(inner, problem, weights, observe)

    def apply(weights: PyTree, *inputs: jax.Array, averages: PyTree) -> jax.Array:
        if isinstance(weights, tuple):
            return run_with_head(network, weights, *inputs, averages=averages)
        return network.run(weights, *inputs, averages=averages)

    method = Method(
        name="finetune",
        network=network,
        fit=fit,
        apply=apply,
        extend=add_classifier,
        own_head=True,
        settings={"inner": inner},
    )
    objective = Objective(pretraining_loss, returns_loss=True, update_shared=lambda _, new: new)
    return method.learner(objective, can_average=True)
