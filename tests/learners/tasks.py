"""Small tasks, and ways to look at a learner's work on one."""

import jax
import numpy as np

from distmeta import Episode, Meta

KEY = jax.random.key(0)


def images(side, ways=3, queries=2, dtype=np.float32):
    rng = np.random.default_rng(side)
    support, query = (rng.random((n, side, side, 1), dtype) for n in (ways, ways * queries))
    return Episode(support, np.arange(ways), query, np.arange(ways).repeat(queries))


def vectors(ways=3, shots=2, size=4):
    rng = np.random.default_rng(ways)
    y = np.arange(ways).repeat(shots)
    support, query = (rng.normal(size=(len(y), size)) + y[:, None] for _ in range(2))
    return Episode(support.astype("f"), y, query.astype("f"), y, np.arange(ways), np.int32(ways))


def values(rows=6, size=3):
    rng = np.random.default_rng(0)
    shapes = (rows, size), (rows, 1), (4, size), (4, 1)
    return Episode(*(rng.normal(size=shape).astype("f") for shape in shapes))


def random_meta(learner, task, dtype=np.float32):
    """Weights of both signs everywhere, so that some batch-norm scales are negative."""
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(lambda: learner.init(KEY, task))
    params = jax.tree.map(lambda x: (0.5 * rng.normal(size=x.shape)).astype(dtype), shapes.params)
    return Meta(params, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes.shared))


def first_meta(learner, task):
    return jax.jit(lambda: learner.init(KEY, task))()


def loss_of(learner, task, shared=()):
    contribute = learner.objectives["train"].contribute
    return lambda params: contribute(Meta(params, shared), (), task, KEY)[0]


def contribution(learner, meta, task, key=KEY):
    """The meta-gradient and the outcome of one task, however the learner gives them."""
    objective = learner.objectives["train"]

    def contribute(params, shared):
        return objective.contribute(Meta(params, shared), (), task, key)

    return jax.jit(jax.grad(contribute, has_aux=True) if objective.returns_loss else contribute)(
        *meta
    )


def gradient(learner, meta, task):
    return contribution(learner, meta, task)[0]
