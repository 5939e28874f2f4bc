"""MAML++ (Antoniou, Edwards and Storkey 2019)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

from distmeta.core.checks import Natural, checked
from distmeta.core.episode import Episode
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner, Outcome
from distmeta.core.meta import Meta
from distmeta.core.trees import Path, PyTree, by_path, selected
from distmeta.learners.few_shot.inner_loop import InnerLoop, descend
from distmeta.learners.few_shot.method import Method, OuterStep
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe, total_loss, unobserved
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.adapters import Module
from distmeta.models.model import Pass
from distmeta.optimizers.inner import scale_by_rates

_FIVE_STEPS = InnerLoop(rate=0.1, steps=5)


@checked
def maml_plus_plus(
    model: Module | Network,
    inner: InnerLoop = _FIVE_STEPS,
    multi_step_until: Natural = 5000,
    first_order_until: Natural = 0,
) -> Learner:
    """MAML with a learned rate for each array and inner step, and batch norm for each step.

    Batch norm's scales and offsets do not adapt. Steps beyond the trained ones reuse the last
    step's rates and norms.

    Args:
      multi_step_until: Before this outer step, the query loss counts after every inner step, with
        its weight moving to the last.
      first_order_until: Before this outer step, the meta-gradient is first-order.
    """
    if not inner.steps:
        raise InputError("maml_plus_plus learns a rate for each inner step. Set INNER_STEPS to 1+.")

    def add_steps(meta: Meta, first_pass: Pass, task: Episode) -> Meta:
        def is_norm(path: Path) -> bool:
            return path[:-1] in first_pass.norms and path[-1] != "kernel"

        weights = selected(first_pass.params, lambda path: not is_norm(path))
        norms = jax.tree.map(
            lambda x: jnp.stack([x] * inner.steps), selected(first_pass.params, is_norm)
        )
        rates = jax.tree.map(lambda _: jnp.full(inner.steps, inner.first_rate, float), weights)
        return Meta({"model": weights, "norms": norms, "rates": rates}, jnp.zeros((), jnp.int32))

    def at(meta: Meta, part: str, step: ArrayLike) -> PyTree:
        return jax.tree.map(lambda x: jnp.take(x, step, 0, mode="clip"), meta.params[part])

    def with_norms(meta: Meta, weights: PyTree, step: ArrayLike) -> PyTree:
        if not (norms := by_path(at(meta, "norms", step))):
            return weights
        return unflatten_dict(flatten_dict(weights) | norms)

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe, inner: InnerLoop = inner) -> Fit:
        rates = scale_by_rates(lambda step: problem.moving(at(meta, "rates", step)))
        optimizer, at_step = optax.chain(inner.at(1.0), rates), functools.partial(with_norms, meta)
        return descend(
            inner, problem, problem.weights, observe, optimizer=optimizer, at_step=at_step
        )

    def contribute(meta: Meta, first: FewShotProblem) -> tuple[PyTree, Outcome]:
        def loss(start: int, params: PyTree) -> tuple[jax.Array, Outcome]:
            is_exact = start >= first_order_until
            loop = inner if is_exact else dataclasses.replace(inner, mode="first_order")
            problem = dataclasses.replace(first, weights=params["model"])
            if start >= multi_step_until:
                last = problem.scores(fit(Meta(params), problem, unobserved, loop).weights)
                return total_loss(last), Outcome(last)
            each = fit(Meta(params), problem, problem.scores, loop).after
            weights = step_weights(inner.steps, meta.shared / multi_step_until)
            return weights @ total_loss(each), Outcome(jax.tree.map(lambda x: x[-1], each))

        # Each phase is compiled by itself, so that it pays only for what it uses.
        starts = sorted({0, multi_step_until, first_order_until})
        phases = [jax.grad(functools.partial(loss, start), has_aux=True) for start in starts]
        return jax.lax.switch(jnp.sum(meta.shared >= jnp.array(starts)) - 1, phases, meta.params)

    method = Method(
        name="maml_plus_plus",
        network=as_network(model),
        fit=fit,
        extend=add_steps,
        model_weights=lambda meta: with_norms(meta, meta.params["model"], 0),
        settings={
            "inner": inner,
            "multi_step_until": multi_step_until,
            "first_order_until": first_order_until,
        },
        learned=["inner.rate"],
    )
    # The shared state counts outer steps.
    return method.learner(OuterStep(contribute, update_shared=lambda step, _: step + 1))


def step_weights(steps: int, progress: jax.Array) -> jax.Array:
    """Each inner step's share of the loss: equal at progress 0, and nearly all the last's at 1."""
    early = jnp.maximum(1 - progress, 0.03) / steps
    return jnp.full(steps, early).at[-1].set(1 - (steps - 1) * early)
