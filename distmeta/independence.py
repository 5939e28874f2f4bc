"""Finds out whether a learner's answer to one query depends on the others, and undoes that."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.learner import Learner, Meta, PyTree


def mixes_queries(learner: Learner, meta: Meta, x: np.ndarray, y: np.ndarray, *ways: Any) -> bool:
    """As hand-written normalisation over the batch does. The support set serves as the queries."""
    if learner.independent or learner.adapt is None or learner.predict is None:
        return False
    adapted, blank = learner.adapt(meta, x, y, *ways), np.zeros_like(x)
    both, first, second = (
        np.split(np.asarray(learner.predict(adapted, np.concatenate(halves)), float), 2)
        for halves in ((x, x), (x, blank), (blank, x))
    )
    tolerance = 1e-5 * np.abs(both).max(initial=0, where=np.abs(both) < 1e8)  # Not absent classes'.
    return not np.allclose(both, [first[0], second[1]], 1e-5, tolerance, equal_nan=True)


def one_query_at_a_time(learner: Learner) -> Learner:
    """Each query then has only the support set for company."""
    adapt, predict = learner.adapt, learner.predict
    assert adapt is not None
    assert predict is not None

    @jax.jit
    def answers(fitted: tuple[PyTree, jax.Array], queries: jax.Array) -> jax.Array:
        adapted, support = fitted
        return jax.lax.map(lambda x: predict(adapted, jnp.concat([support, x[None]]))[-1], queries)

    return dataclasses.replace(
        learner, adapt=lambda meta, x, *rest: (adapt(meta, x, *rest), x), predict=answers
    )
