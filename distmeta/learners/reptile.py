"""Reptile (Nichol, Achiam and Schulman 2018)."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from distmeta.checks import checked
from distmeta.data.source import Episode
from distmeta.learner import Learner, Meta, Objective, Outcome, PyTree
from distmeta.learners.few_shot import FewShotProblem, Fit, Method, Observe, unobserved
from distmeta.learners.inner_loop import InnerLoop, descend, minibatch
from distmeta.learners.network import Network, as_network
from distmeta.models.forward import Pass

_FIVE_STEPS = InnerLoop(steps=5)


@checked
def reptile(
    model: nn.Module | Network, inner: InnerLoop = _FIVE_STEPS, keep_moments: bool = True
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

    def contribute(meta: Meta, carry: PyTree, task: Episode, key: jax.Array) -> tuple:
        problem = method.problem(meta, task, key, training=True)
        adapted = fit(meta, problem, unobserved)
        # The queries serve only the log, so one minibatch is enough to normalise them.
        x, _ = minibatch(inner, problem, inner.steps)
        metrics = dataclasses.replace(problem, task=task._replace(support_x=x)).scores(
            adapted.weights
        )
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
    return method.learner(Objective(contribute, update_shared=_in_own_types))


def _in_own_types(state: PyTree, mean: PyTree) -> PyTree:
    """An optimizer's count of steps comes back from averaging as a float."""

    def cast(old: jax.Array, new: jax.Array) -> jax.Array:
        return (new.round() if jnp.issubdtype(old.dtype, jnp.integer) else new).astype(old.dtype)

    return jax.tree.map(cast, state, mean)
