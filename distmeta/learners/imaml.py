"""Implicit MAML (Rajeswaran, Finn, Kakade and Levine 2019), as its equations give it."""

import dataclasses

import jax
import optax
from flax import linen as nn

from distmeta.checks import Count, Positive, Rate, checked
from distmeta.data.source import Episode
from distmeta.gradients.implicit import implicit_gradient
from distmeta.learner import Learner, Meta, Objective, Outcome, PyTree
from distmeta.learners.few_shot import FewShotProblem, Fit, Method, Observe, unobserved
from distmeta.learners.inner_loop import InnerLoop, descend
from distmeta.learners.network import Network, as_network
from distmeta.optimizers.inner import pull_towards

_SIXTEEN_STEPS = InnerLoop(steps=16)


@checked
def imaml(
    model: nn.Module | Network,
    inner: InnerLoop = _SIXTEEN_STEPS,
    strength: Positive = 2.0,
    cg_steps: Count = 5,
    damping: Rate = 0.0,
) -> Learner:
    """Adapts by minimising `support loss + strength / 2 * |weights - initial weights|^2`.

    The meta-gradient comes from the minimum alone, so memory does not grow with the inner steps.

    Args:
      strength: Of the pull towards the initial weights: the paper's lambda.
      cg_steps: Iterations of conjugate gradients, at most.
      damping: Added to the diagonal of the system that they solve.
    """
    inner = dataclasses.replace(inner, mode="first_order")

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        start = meta.params["model"]
        optimizer = optax.chain(pull_towards(start, strength), inner.at(inner.first_rate))
        return descend(inner, problem, start, observe, optimizer=optimizer)

    def contribute(meta: Meta, carry: PyTree, task: Episode, key: jax.Array) -> tuple:
        problem = method.problem(meta, task, key, training=True)

        def support_loss(weights: PyTree) -> jax.Array:
            outputs = problem.apply(weights, task.support_x, problem.dropout_key(inner.steps), None)
            return problem.support_loss(outputs, task.support_y, problem.share)

        def query_loss(weights: PyTree) -> tuple[jax.Array, Outcome]:
            metrics = problem.scores(weights)
            return metrics["loss"], Outcome(metrics)

        minimum = fit(meta, problem, unobserved).weights
        gradient, outcome = jax.grad(query_loss, has_aux=True)(minimum)
        gradient = implicit_gradient(support_loss, minimum, gradient, strength, damping, cg_steps)
        return {"model": gradient}, outcome

    method = Method(
        name="imaml",
        network=as_network(model),
        fit=fit,
        adapts_some=False,
        settings={"inner": inner, "strength": strength, "cg_steps": cg_steps, "damping": damping},
    )
    return method.learner(Objective(contribute))
