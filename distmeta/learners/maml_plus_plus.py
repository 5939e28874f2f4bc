"""MAML++ (Antoniou, Edwards and Storkey 2019)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from distmeta.checks import Natural, checked
from distmeta.data.source import Episode
from distmeta.errors import InputError
from distmeta.learner import Learner, Meta, Objective, Outcome, PyTree
from distmeta.learners.few_shot import FewShotProblem, Fit, Method, Observe, unobserved
from distmeta.learners.inner_loop import InnerLoop, descend
from distmeta.learners.network import Network, as_network
from distmeta.models.forward import Pass
from distmeta.optimizers.inner import scale_by_rates

_FIVE_STEPS = InnerLoop(rate=0.1, steps=5)


@checked
def maml_plus_plus(
    model: nn.Module | Network,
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
        weights = flatten_dict(meta.params["model"])
        norms = {
            path: jnp.stack([weights.pop(path)] * inner.steps)
            for path in list(weights)
            if path[:-1] in first_pass.norms and path[-1] != "kernel"
        }
        rates = {path: jnp.full(inner.steps, inner.first_rate, float) for path in weights}
        parts = {"model": weights, "norms": norms, "rates": rates}
        return Meta({k: unflatten_dict(v) for k, v in parts.items()}, jnp.zeros((), jnp.int32))

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe, inner: InnerLoop = inner) -> Fit:
        def at(part: str, step: jax.Array) -> PyTree:
            return jax.tree.map(lambda x: jnp.take(x, step, 0, mode="clip"), meta.params[part])

        rates, norms = functools.partial(at, "rates"), functools.partial(at, "norms")
        optimizer = optax.chain(inner.at(1.0), scale_by_rates(rates))
        weights = meta.params["model"]
        return descend(inner, problem, weights, observe, optimizer=optimizer, fixed=norms)

    def gradient_in_phase(start: int, meta: Meta, task: Episode, key: jax.Array) -> tuple:
        loop = (
            dataclasses.replace(inner, mode="first_order") if start < first_order_until else inner
        )

        def loss(params: PyTree) -> tuple[jax.Array, Outcome]:
            problem = method.problem(Meta(params), task, key, training=True)
            if start >= multi_step_until:
                last = problem.scores(fit(Meta(params), problem, unobserved, loop).weights)
                return last["loss"], Outcome(last)
            each = fit(Meta(params), problem, problem.scores, loop).after
            weights = step_weights(inner.steps, meta.shared / multi_step_until)
            return weights @ each["loss"], Outcome(jax.tree.map(lambda x: x[-1], each))

        return jax.grad(loss, has_aux=True)(meta.params)

    def contribute(meta: Meta, carry: PyTree, task: Episode, key: jax.Array) -> tuple:
        # Each phase is compiled by itself, so that it pays only for what it uses.
        starts = sorted({0, multi_step_until, first_order_until})
        phases = [functools.partial(gradient_in_phase, start) for start in starts]
        phase = jnp.sum(meta.shared >= jnp.array(starts)) - 1
        return jax.lax.switch(phase, phases, meta, task, key)

    method = Method(
        name="maml_plus_plus",
        network=as_network(model),
        fit=fit,
        extend=add_steps,
        settings={
            "inner": inner,
            "multi_step_until": multi_step_until,
            "first_order_until": first_order_until,
        },
        learned=["inner.rate"],
    )
    # The shared state counts outer steps.
    return method.learner(Objective(contribute, update_shared=lambda step, _: step + 1))


def step_weights(steps: int, progress: jax.Array) -> jax.Array:
    """Each inner step's share of the loss: equal at progress 0, and nearly all the last's at 1."""
    early = jnp.maximum(1 - progress, 0.03) / steps
    return jnp.full(steps, early).at[-1].set(1 - (steps - 1) * early)
