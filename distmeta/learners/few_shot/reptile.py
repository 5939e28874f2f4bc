"""Reptile (Nichol, Achiam and Schulman 2018)."""

import dataclasses
import functools

import jax
import optax

from distmeta.core.checks import checked
from distmeta.core.episode import Episode, queries_of, with_examples
from distmeta.core.learner import Learner, Outcome
from distmeta.core.meta import Meta
from distmeta.core.trees import PyTree
from distmeta.learners.few_shot.inner_loop import InnerLoop, descend, minibatch
from distmeta.learners.few_shot.method import Method, OuterStep
from distmeta.learners.few_shot.model_state import in_type_of
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe, unobserved
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.adapters import Module
from distmeta.models.model import Pass

_FIVE_STEPS = InnerLoop(steps=5)


@checked
def reptile(
    model: Module | Network, inner: InnerLoop = _FIVE_STEPS, keep_moments: bool = True
) -> Learner:
    """Moves the initial weights towards the adapted ones: the meta-gradient is their difference.

    The paper's outer step is plain gradient descent, at a rate that falls from 1 to 0.

    Args:
      keep_moments: Start each task's inner optimizer from the mean state in which the last outer
        step's tasks left theirs. That is the parallel form of the paper's one lasting optimizer.
    """
    inner = dataclasses.replace(inner, mode="first_order")

    def add_moments(meta: Meta, first_pass: Pass, task: Episode) -> Meta:
        state = inner.at(inner.first_rate).init(meta.params["model"])
        return Meta(meta.params, state if keep_moments else ())

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        state = meta.shared if keep_moments else None
        return descend(inner, problem, meta.params["model"], observe, state=state)

    def contribute(meta: Meta, problem: FewShotProblem) -> tuple[PyTree, Outcome]:
        adapted = fit(meta, problem, unobserved)
        # The queries serve only the log, so one minibatch is enough to normalise them.
        batch = minibatch(inner, problem, inner.steps)
        task = with_examples(problem.task, batch, queries_of(problem.task))
        metrics = dataclasses.replace(problem, task=task).scores(adapted.weights)
        gradient = optax.tree.sub(meta.params, {"model": adapted.weights})
        return gradient, Outcome(metrics, statistics=adapted.state if keep_moments else ())

    method = Method(
        name="reptile",
        network=as_network(model),
        fit=fit,
        adapts_some=False,
        extend=add_moments,
        settings={"inner": inner, "keep_moments": keep_moments},
    )
    return method.learner(
        OuterStep(contribute, update_shared=functools.partial(jax.tree.map, in_type_of))
    )
