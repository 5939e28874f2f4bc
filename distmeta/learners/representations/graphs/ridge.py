"""Ridge-penalised regression on fixed features of the nodes, whose weights are meta-learned."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from distmeta.core.errors import InputError
from distmeta.core.learner import Learner, Objective, Outcome, Prediction
from distmeta.core.meta import Meta
from distmeta.core.scoring import Metrics
from distmeta.core.source import WithResident
from distmeta.core.trees import PyTree
from distmeta.data.graphs.tasks import NodeFeatures
from distmeta.gradients.solvers.ridge import ridge
from distmeta.learners.representations.graphs.scores import by_auc_and_f1, plain_classifiers, scored

_KNOTS = 8  # Of the filter over the spectrum.
_REWEIGHTINGS = 4


class Fitted(NamedTuple):
    weights: jax.Array
    intercept: jax.Array

    def log_odds(self, x: jax.Array) -> jax.Array:
        return x @ self.weights + self.intercept


def graph_ridge() -> Learner:
    """Learns from a `graph` with a `spectrum` how much each kind of feature says of a new label."""

    def init(key: jax.Array, task: WithResident) -> Meta:
        kinds = dict.fromkeys(NodeFeatures._fields, jnp.zeros(()))
        params = {"kinds": kinds, "filter": jnp.zeros(_KNOTS)}
        return Meta(params | {"scale": jnp.zeros(()), "offset": jnp.zeros(())}, task.resident)

    def evaluate(meta: Meta, task: WithResident, key: jax.Array) -> Metrics:
        own = task.own
        nodes = jnp.concatenate([own.positives, own.negatives, own.queries])
        x = weighted(meta.params, jax.tree.map(lambda x: x[nodes], meta.shared), own.label)
        positives, negatives = len(own.positives), len(own.negatives)
        support, queries = jnp.split(x, [positives + negatives])
        found = fitted(meta.params, support, jnp.arange(len(support)) < positives)
        # It says yes where the evidence favours that, however rare the label is.
        return scored(found.log_odds(queries), own.answers, math.log(positives / negatives))

    def contribute(meta: Meta, carry: PyTree, task: WithResident, key: jax.Array) -> tuple:
        metrics = evaluate(meta, task, key)
        return metrics["loss"], Outcome(metrics)

    def check(task: PyTree) -> None:
        if not isinstance(getattr(task, "resident", None), NodeFeatures):
            raise InputError("graph_ridge needs a graph as its data, with graph.spectrum set.")

    others = plain_classifiers(lambda meta: meta.shared.spectrum)
    return Learner(
        init=init,
        objectives={"train": Objective(contribute, returns_loss=True, sparse=True)},
        evaluate=evaluate,
        baselines=lambda meta, score: {name: score(each, meta) for name, each in others.items()},
        untrained={"untrained": evaluate},
        check=check,
        score=by_auc_and_f1,
        protocol="new labels",
        prediction=Prediction(kind="graph"),
    )


def weighted(params: PyTree, rows: NodeFeatures, hidden: jax.Array | int = -1) -> jax.Array:
    """`[nodes, features]`, without the known label `hidden`, which would give its episode away.

    The ridge's penalty is 1, so a larger weight is a smaller penalty on that kind of feature.
    """
    spectrum, labels, nearby, degree = (x.astype(float) for x in rows)
    places = jnp.linspace(0, _KNOTS - 1, spectrum.shape[1])
    spectrum *= jnp.exp(jnp.interp(places, jnp.arange(_KNOTS), params["filter"]))
    spectrum *= jax.lax.rsqrt(jnp.sum(spectrum**2, 1, keepdims=True) + 1e-12)
    shown = jnp.arange(labels.shape[1]) != hidden
    parts = NodeFeatures(spectrum, labels * shown, nearby * shown, degree)._asdict()
    return jnp.hstack([x * jnp.exp(params["kinds"][name]) for name, x in parts.items()])


def fitted(params: PyTree, x: jax.Array, y: jax.Array) -> Fitted:
    """Logistic regression by reweighted ridge, which stays calibrated for any size of support."""
    share = y.mean()
    prior = jnp.log(share / (1 - share))
    fit = Fitted(jnp.zeros(x.shape[1]), prior)
    for _ in range(_REWEIGHTINGS):
        chances = jax.nn.sigmoid(odds := fit.log_odds(x))
        counts = jnp.maximum(chances * (1 - chances), 1e-3)
        table = jnp.column_stack([x, odds + (y - chances) / counts])
        # Centring leaves the intercept without a penalty.
        centre = jnp.average(table, 0, counts)
        table = (table - centre) * jnp.sqrt(counts)[:, None]
        weights = ridge(table[:, :-1], table[:, -1], 1.0)
        fit = Fitted(weights, centre[-1] - centre[:-1] @ weights)
    scale = jnp.exp(params["scale"])
    return Fitted(scale * fit.weights, prior + scale * (fit.intercept - prior) + params["offset"])
