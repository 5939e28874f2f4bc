"""Implicit MAML (Rajeswaran, Finn, Kakade and Levine 2019), as its equations give it."""

import dataclasses

import jax
import optax

from distmeta.core.checks import Count, Positive, Rate, checked
from distmeta.core.learner import Learner, Outcome
from distmeta.core.meta import Meta
from distmeta.core.trees import PyTree
from distmeta.gradients.implicit import implicit_gradient
from distmeta.learners.few_shot.inner_loop import InnerLoop, descend
from distmeta.learners.few_shot.method import Method, OuterStep
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe, total_loss, unobserved
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.adapters import Module
from distmeta.optimizers.inner import pull_towards

_SIXTEEN_STEPS = InnerLoop(steps=16)


@checked
def imaml(
    model: Module | Network,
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
        optimizer = optax.chain(
            pull_towards(problem.moving(start), strength), inner.at(inner.first_rate)
        )
        return descend(inner, problem, start, observe, optimizer=optimizer)

    def contribute(meta: Meta, problem: FewShotProblem) -> tuple[PyTree, Outcome]:
        def support_loss(weights: PyTree) -> jax.Array:
            return problem.support_loss(weights, problem.support, inner.steps)

        def query_loss(weights: PyTree) -> tuple[jax.Array, Outcome]:
            metrics = problem.scores(weights)
            return total_loss(metrics), Outcome(metrics)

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
    return method.learner(OuterStep(contribute))
