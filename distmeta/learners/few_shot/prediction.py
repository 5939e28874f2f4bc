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
    is_mask,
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
from distmeta.learners.few_shot.checks import check_examples, is_shipped, own_code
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
        ignores_padding=is_shipped(*own_code(method)),
        signature=functools.partial(_signature, method),
        void_label=method.network.void_label,
        own_loss=method.network.loss is not None,
    )


def _as_episode(
    method: MethodParts, x: PyTree, y: PyTree, ways: int | None = None, mask: Any = None
) -> Episode:
    """A checked support set as an episode."""
    x = _as_arrays(x)
    if any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(y)):  # Nothing can be checked.
        return _with_ways(method, _alone(Examples(x, y, UNPADDED if mask is None else mask)), ways)
    support = Examples(x, _as_arrays(y, np.asarray), None if mask is None else np.asarray(mask))
    check_examples_match("support", support)
    if not count(support.y):
        raise InputError("The support set needs one example at least.")
    task = padding.without_void(_alone(support), method.network.void_label)
    y = task.support_y
    if mask is None and not any(is_whole(a) and a.min() < 0 for a in jax.tree.leaves(y)):
        task = task._replace(support_mask=UNPADDED)
    if has_ways(y):
        labels = y[... if mask is None else support.mask]
        if ways is not None and labels.max() >= ways:
            raise InputError(f"With ways={ways}, no label can be {labels.max()}. Number from 0.")
        ways = ways or (labels.max() + 1 if method.is_headless(y) else None)
    task = _with_ways(method, task, ways)
    check_examples(method, support_of(task), task.classes)
    return task


def _with_ways(method: MethodParts, task: Episode, ways: int | None) -> Episode:
    """If a fixed head has outputs to spare, they become unused ways."""
    if ways is None:
        return task
    is_fixed = method.has_labels(task) and not method.is_headless(task.support_y)
    width = method.network.layout(task.support_x).first.outputs.shape[-1] if is_fixed else ways
    if width <= ways:
        return task._replace(classes=np.arange(ways))
    classes = np.where(np.arange(width) < ways, np.arange(width), -1)
    mask = task.support_mask if is_mask(task.support_mask) else None
    return task._replace(classes=classes, support_mask=mask)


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


def _alone(support: Examples) -> Episode:
    """An episode with no queries."""
    x, y = take(support[:2], slice(0))
    return Episode(*support[:2], x, y, support_mask=support.mask, query_mask=UNPADDED)


def _as_arrays(tree: PyTree, convert: Callable = jnp.asarray) -> PyTree:
    """A list is taken for the rows of one array."""
    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, list))
