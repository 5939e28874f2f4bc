"""The ridge regression differentiable discriminator (Bertinetto et al. 2019)."""

import jax
import jax.numpy as jnp

from distmeta.core.checks import Positive, checked
from distmeta.core.episode import Episode, masked_mean, where
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.core.targets import has_ways
from distmeta.gradients.solvers.ridge import ridge
from distmeta.learners.few_shot.heads import Head, flat
from distmeta.learners.few_shot.method import Method
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.adapters import Module
from distmeta.models.model import Pass


@checked
def r2d2(
    model: Module | Network,
    penalty: Positive = 1.0,
    learn_penalty: bool = True,
    scale: Positive = 10.0,
    shared_targets: bool = False,
) -> Learner:
    """Fits a linear head to the support set's features by ridge regression, in closed form.

    The features are the input of the model's head, or its output if it has no such layer.

    Args:
      penalty: On the squared weights and intercept, beside the mean squared error.
      learn_penalty: Meta-learn its logarithm, starting from `penalty`.
      scale: The first value of the learned factor that turns the ridge's outputs into logits. In
        regression they are used as they are.
      shared_targets: Targets mean the same in every task, as in a table. The penalty then pulls
        towards meta-learned weights, and a class that the support set lacks may be predicted.
    """

    def add_factors(meta: Meta, first_pass: Pass, task: Episode) -> Meta:
        # As vectors, since not every optimizer takes a scalar.
        own = {"log_penalty": jnp.log(jnp.array([penalty]))} if learn_penalty else {}
        if has_ways(task.support_y):
            own["log_scale"] = jnp.log(jnp.array([scale]))
        if shared_targets:
            outputs = len(task.classes) if has_ways(task.support_y) else task.support_y[0].size
            own["prior"] = jnp.zeros((flat(first_pass.outputs).shape[1] + 1, outputs))
        return meta._replace(params=meta.params | own)

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        features, y = flat(problem.task.support_x), jnp.asarray(problem.task.support_y)
        x = jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)
        targets = y.reshape(len(y), -1) if problem.ways is None else jax.nn.one_hot(y, problem.ways)
        real = problem.real(problem.support)
        if problem.share is not None:
            x, targets = (a - problem.share * masked_mean(a, real, 0) for a in (x, targets))
        if real is not None:  # A row of zeros adds nothing to the normal equations.
            x, targets = where(real, x, 0), where(real, targets, 0)
        rows = len(x) if real is None else real.sum().clip(1)
        total = rows * (jnp.exp(meta.params["log_penalty"]) if learn_penalty else penalty)
        if shared_targets:
            weights = meta.params["prior"] + ridge(x, targets - x @ meta.params["prior"], total)
        else:
            weights = ridge(x, targets, total)
        if problem.ways is None:
            weights = weights.reshape(-1, *y.shape[1:])
            return Fit(Head(weights[:-1], weights[-1]))
        weights *= jnp.exp(meta.params["log_scale"])
        head = Head(weights[:-1], weights[-1])
        return Fit(head if shared_targets else head.only_for(y))

    return Method(
        name="r2d2",
        network=as_network(model),
        fit=fit,
        apply=lambda head, features, key: head(features),
        extend=add_factors,
        embeds=True,
        own_head=True,
        settings={
            "penalty": penalty,
            "learn_penalty": learn_penalty,
            "scale": scale,
            "shared_targets": shared_targets,
        },
        learned=["scale", "penalty"] if learn_penalty else ["scale"],
    ).learner()
