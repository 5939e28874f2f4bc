"""Finds out whether a learner's answer to one query depends on the others, and undoes that."""

import dataclasses
from typing import Any

import jax
import numpy as np

from distmeta.core.episode import concatenate, take
from distmeta.core.learner import Learner, Prediction
from distmeta.core.meta import Meta
from distmeta.core.trees import PyTree


def mixes_queries(learner: Learner, meta: Meta, x: PyTree, y: PyTree, *more: Any) -> bool:
    """Whether answers depend on other queries, as under hand-written normalisation over the batch.

    The support set serves as the queries.
    """
    if learner.prediction.independent or learner.prediction.adapt is None:
        return False
    adapted = learner.adapt(meta, x, y, *more)
    blank = jax.tree.map(lambda x: x if x.dtype == bool else np.zeros_like(x), x)  # Masks stay.

    def answers(*halves: PyTree) -> list[np.ndarray]:
        outputs = jax.tree.leaves(learner.predict(adapted, concatenate(halves)))
        return np.split(np.hstack([np.reshape(a, (len(a), -1)) for a in outputs], dtype=float), 2)

    both, first, second = answers(x, x), answers(x, blank), answers(blank, x)
    tolerance = 1e-5 * np.abs(both).max(initial=0, where=np.abs(both) < 1e8)  # Not absent classes'.
    return not np.allclose(both, [first[0], second[1]], 1e-5, tolerance, equal_nan=True)


def one_query_at_a_time(learner: Learner) -> Learner:
    """The same learner, but each query has only the support set for company."""

    def adapt(meta: Meta, x: PyTree, *rest: Any) -> tuple[PyTree, PyTree]:
        return learner.adapt(meta, x, *rest), x

    @jax.jit
    def predict(fitted: tuple[PyTree, PyTree], queries: PyTree) -> PyTree:
        def answer(query: PyTree) -> PyTree:
            return take(learner.predict(adapted, concatenate([support, take(query, None)])), -1)

        adapted, support = fitted
        return jax.lax.map(answer, queries)

    return dataclasses.replace(learner, prediction=Prediction(adapt=adapt, predict=predict))
