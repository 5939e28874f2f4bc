"""How an episode on a graph is scored, and the plain classifiers that a learner must beat."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from distmeta.core.meta import Meta
from distmeta.core.scoring import Evaluate, Metrics
from distmeta.core.source import WithResident
from distmeta.data.graphs.tasks import Nodes
from distmeta.gradients.solvers.logistic import logistic


def scored(log_odds: jax.Array, answers: jax.Array, threshold: float = 0.0) -> Metrics:
    """One episode's metrics. A tie counts half in the AUC, and the precision of no guess is 0."""
    has, guessed = answers == 1, log_odds > threshold
    order = (1 + jnp.sign(log_odds[:, None] - log_odds)) / 2
    right = jnp.sum(has & guessed)
    return {
        "loss": optax.sigmoid_binary_cross_entropy(log_odds, answers).mean(),
        "auc": order.mean(where=has[:, None] & ~has),
        "precision": right / jnp.maximum(guessed.sum(), 1),
        "recall": right / has.sum(),
        "f1": 2 * right / (guessed.sum() + has.sum()),
    }


def by_auc_and_f1(means: Mapping[str, float]) -> float:
    return means["auc"] + means["f1"]


def plain_classifiers(table_of: Callable[[Meta], jax.Array] | None) -> dict[str, Evaluate]:
    """Those that need embeddings take them from that table."""

    def evaluate(
        classify: Callable, meta: Meta, task: Nodes | WithResident, key: jax.Array
    ) -> Metrics:
        own = task.own if isinstance(task, WithResident) else task
        nodes = [own.positives, own.negatives, own.queries]
        rows = [table_of(meta)[x].astype(float) for x in nodes] if table_of else nodes
        return scored(classify(*rows), own.answers)

    named = {"always_positive": lambda *rows: jnp.ones(len(rows[-1]))}
    named |= {"prototypes": _prototypes, "logistic": _logistic} if table_of else {}
    return {name: functools.partial(evaluate, each) for name, each in named.items()}


def _prototypes(positives: jax.Array, negatives: jax.Array, queries: jax.Array) -> jax.Array:
    far, near = (jnp.sum((queries - x.mean(0)) ** 2, -1) for x in (negatives, positives))
    return far - near


def _logistic(positives: jax.Array, negatives: jax.Array, queries: jax.Array) -> jax.Array:
    y = jnp.arange(len(positives) + len(negatives)) < len(positives)
    return logistic(jnp.vstack([positives, negatives]), y.astype(int), queries, 2)[:, 1]
