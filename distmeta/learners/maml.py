"""Model-agnostic meta-learning (Finn, Abbeel and Levine 2017), with the exact gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.typing import ArrayLike

from distmeta.checks import Natural, Rate, checked
from distmeta.data.source import Episode
from distmeta.gradients.unrolled import Mode, unroll
from distmeta.learner import Learner, Meta, Metrics, Objective, Outcome, PyTree
from distmeta.learners.supervised import check_outputs, check_support, scores
from distmeta.models.forward import forward, initial_params


@checked
def maml(
    model: nn.Module,
    inner_rate: Rate = 0.01,
    inner_steps: Natural = 1,
    eval_inner_steps: Natural | None = None,
    transductive: bool = False,
    mode: Mode = "mixed",
) -> Learner:
    """Learns initial weights from which a few steps of gradient descent fit a new task.

    Args:
      model: Maps a batch of inputs to logits or values.
      inner_rate: The step size, on the mean support loss.
      inner_steps: Steps of adaptation in training.
      eval_inner_steps: Steps of adaptation in evaluation and `adapt`, if they differ.
      transductive: Normalise the queries by their own statistics, as the paper does, so that they
        inform one another. By default the support set gives the statistics.
      mode: "reverse" uses no forward-mode derivative. It gives the same gradient, but keeps the
        activations of every inner step.
    """
    test_steps = inner_steps if eval_inner_steps is None else eval_inner_steps
    descend = functools.partial(unroll, optimizer=optax.sgd(inner_rate), mode=mode)

    def support_loss(params: PyTree, inputs: tuple) -> jax.Array:
        x, y, key = inputs
        return scores(forward(model, params, x, key), y)["loss"]

    @jax.jit
    def predict(adapted: tuple, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        params, support_x = adapted
        return forward(model, params, x, key, None if transductive else support_x)

    def query_scores(task: Episode, params: PyTree, key: jax.Array | None = None) -> Metrics:
        return scores(predict((params, task.support_x), task.query_x, key), task.query_y)

    def init(key: jax.Array, task: Episode) -> Meta:
        params = initial_params(model, key, task.support_x)
        check_outputs(forward(model, params, task.support_x).shape, task.support_y)
        return Meta(params)

    def query_loss(meta: Meta, carry: PyTree, task: Episode, key: jax.Array) -> tuple:
        def inputs(step: jax.Array) -> tuple:
            return task.support_x, task.support_y, jax.random.fold_in(key, step)

        params, _ = descend(support_loss, meta.params, inputs, steps=inner_steps)
        metrics = query_scores(task, params, jax.random.fold_in(key, inner_steps))
        return metrics["loss"], Outcome(metrics)

    def evaluate(meta: Meta, task: Episode, key: jax.Array) -> Metrics:
        inputs = (task.support_x, task.support_y, None)
        observe = functools.partial(query_scores, task)
        params, before = descend(
            support_loss, meta.params, lambda _: inputs, steps=test_steps, observe=observe
        )
        return jax.tree.map(jnp.append, before, observe(params))

    @jax.jit
    def fit(meta: Meta, x: jax.Array, y: jax.Array) -> tuple:
        params, _ = descend(support_loss, meta.params, lambda _: (x, y, None), steps=test_steps)
        return params, x

    def adapt(meta: Meta, x: ArrayLike, y: ArrayLike) -> tuple:
        x, y = jnp.asarray(x), np.asarray(y)
        check_support(jax.eval_shape(functools.partial(forward, model), meta.params, x).shape, y)
        return fit(meta, x, y)

    return Learner(
        init=init,
        objectives={"train": Objective(query_loss, returns_loss=True)},
        evaluate=evaluate,
        adapt=adapt,
        predict=lambda adapted, x: predict(adapted, jnp.asarray(x)),
        protocol="transductive" if transductive else "inductive",
        settings={
            "model": model,
            "inner_rate": inner_rate,
            "inner_steps": inner_steps,
            "eval_inner_steps": test_steps,
            "transductive": transductive,
        },
    )
