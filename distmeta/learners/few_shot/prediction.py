"""A trained few-shot method at work on new examples."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.episode import (
    UNPADDED,
    Episode,
    Examples,
    count,
    support_of,
    take,
    with_examples,
)
from distmeta.core.episode_shapes import check_examples_match
from distmeta.core.errors import InputError
from distmeta.core.learner import Prediction
from distmeta.core.meta import Meta
from distmeta.core.patterns import made_up_inputs
from distmeta.core.targets import has_ways, is_whole
from distmeta.core.trees import PyTree
from distmeta.learners.few_shot import padding
from distmeta.learners.few_shot.checks import check_examples, is_shipped
from distmeta.learners.few_shot.heads import flat
from distmeta.learners.few_shot.parts import MethodParts
from distmeta.learners.supervised.network import Network
from distmeta.models.model import Conditions


class Fitted(NamedTuple):
    """What `adapt` gives, for `predict`."""

    meta: Meta
    task: Episode  # The support set, which batch norm goes on using.
    weights: PyTree


def prediction_of(method: MethodParts) -> Prediction:
    @jax.jit
    def fit(meta: Meta, task: Episode) -> Fitted:
        problem, _ = method.problem(meta, task, jax.random.key(0), training=False)
        return Fitted(meta, task, method.fitted(meta, problem).weights)

    @jax.jit
    def predict(fitted: Fitted, x: PyTree) -> PyTree:
        meta, task, weights = fitted
        blank = jax.tree.map(jnp.zeros_like, take(task.support_y, np.zeros(count(x), int)))
        task = with_examples(task, support_of(task), Examples(x, blank, UNPADDED))
        problem, _ = method.problem(meta, task, jax.random.key(0), training=False)
        if method.embeds and method.network.transductive:  # The queries change the support's too.
            weights = method.fitted(meta, problem).weights
        return problem.query_answer(weights).outputs

    return Prediction(
        adapt=lambda meta, *support, **named: fit(meta, _as_episode(method, *support, **named)),
        predict=lambda fitted, x: predict(fitted, _as_arrays(x)),
        independent=is_shipped(method.fit, method.network.module),
        signature=functools.partial(_signature, method),
    )


def _as_episode(
    method: MethodParts, x: PyTree, y: PyTree, ways: int | None = None, mask: Any = None
) -> Episode:
    """A checked support set as an episode. With a `mask`, `ways` beyond its labels are unused."""
    x, classes = _as_arrays(x), np.arange(ways) if ways else None
    if any(
        isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(y)
    ):  # There is nothing to check.
        return _alone(Examples(x, y, UNPADDED if mask is None else mask), classes)
    support = Examples(x, _as_arrays(y, np.asarray), None if mask is None else np.asarray(mask))
    check_examples_match("support", support)
    if not count(support.y):
        raise InputError("The support set needs one example at least.")
    support = support_of(padding.without_void(_alone(support, None), method.network.void_label))
    if has_ways(support.y):
        largest = support.y[... if mask is None else support.mask].max()
        classes = np.arange(ways or largest + 1)
        classes = classes if mask is None else np.where(classes <= largest, classes, -1)
    check_examples(method, support, classes, in_training=False)
    has_void = any(is_whole(a) and a.min() < 0 for a in jax.tree.leaves(support.y))
    return _alone(
        support if mask is not None or has_void else support._replace(mask=UNPADDED), classes
    )


def _signature(method: MethodParts, meta: Meta, task: Episode) -> jax.Array:
    """The model's outputs for made-up inputs, small and large."""
    network = Network(method.network.module, head=method.network.head)
    x, headless = made_up_inputs(task.support_x), method.is_headless(task.support_y)
    conditions = Conditions(jax.random.key(0))
    with jax.default_matmul_precision("highest"):
        done = network.forward(
            method.model_weights(meta), method.split(meta)[1], x, conditions, headless
        )
    outputs = flat(done.outputs)
    return jnp.concatenate([outputs[:, 0], abs(outputs).mean(1)])


def _alone(support: Examples, classes: Any) -> Episode:
    """An episode with no queries."""
    x, y = take(support[:2], slice(0))
    return Episode(*support[:2], x, y, classes, support_mask=support.mask, query_mask=UNPADDED)


def _as_arrays(tree: PyTree, convert: Callable = jnp.asarray) -> PyTree:
    """A list is taken for the rows of one array."""
    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, list))
