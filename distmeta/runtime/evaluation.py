"""Scores meta-parameters on fixed held-out episodes, sharded like training."""

import contextlib
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from distmeta.data.addresses import first_step
from distmeta.data.pipeline import prefetched
from distmeta.data.source import Source, joined
from distmeta.learner import Evaluate, Meta, PyTree, Scores
from distmeta.runtime.mesh import TASKS
from distmeta.runtime.plan import Plan
from distmeta.runtime.state import addressed_key
from distmeta.runtime.step import over_chunk, over_slots


class Evaluator:
    """Works in batches the size of a training step, so that it can stop between any two."""

    def __init__(self, plan: Plan, evaluate: Evaluate | None = None):
        self._data, self._resident = plan.experiment.data, plan.resident
        self._slots = slots = next(iter(plan.slots.values()))

        def score_row(shared: tuple[Meta, PyTree], chunks: PyTree) -> PyTree:
            def one(task: PyTree, key: jax.Array) -> PyTree:
                meta, resident = shared
                chosen = evaluate or plan.experiment.learner.evaluate
                return chosen(meta, joined(task, resident), key)

            scores = jax.lax.map(lambda chunk: over_chunk(slots, one, *chunk), chunks)
            return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), scores)

        def score(shared: tuple, block: PyTree, key: jax.Array, first: jax.Array) -> PyTree:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + slots.indices())
            tasks = jax.tree.map(lambda x: x[0], block)
            return over_slots(slots, score_row, PartitionSpec(TASKS))(shared, (tasks, keys))

        self._score = jax.jit(score, out_shardings=NamedSharding(plan.mesh, PartitionSpec()))

    def __call__(
        self, meta: Meta, split: str, episodes: int, between_batches: Callable[[], object]
    ) -> Scores:
        data, slots = self._data, self._slots
        key = addressed_key(np.uint32(data.seed), split)

        def draw(batch: int) -> PyTree:
            return slots.draw(
                data, data.seed, split, np.zeros(1, int), training=False, first=batch * slots.tasks
            )

        shared, batches = (meta, self._resident(split)), []
        with contextlib.closing(prefetched(draw, range(-(-episodes // slots.tasks)))) as blocks:
            for batch, block in enumerate(blocks):
                scores = self._score(shared, block, key, np.int32(batch * slots.tasks))
                batches.append(jax.tree.map(lambda x: np.asarray(x)[: slots.tasks], scores))
                between_batches()
        return jax.tree.map(lambda *x: np.concatenate(x, dtype=np.float64)[:episodes], *batches)


def final(scores: Scores) -> Scores:
    """Each episode's score after its last inner step."""
    return {name: x if x.ndim == 1 else x[:, -1] for name, x in scores.items()}


def by_source(data: Source, split: str, scores: Scores) -> dict[str, Scores]:
    """The scores of each part of a mixture. Other sources have none."""
    if data.origin is None:
        return {}
    episodes = np.arange(len(next(iter(scores.values()))))
    origins = data.origin(first_step(data.seed, split, episodes))
    return {
        str(part): {name: x[origins == part] for name, x in scores.items()}
        for part in np.unique(origins)
    }


def mean_scores(data: Source, split: str, scores: Scores) -> dict[str, float]:
    """For the log, where the parts of a mixture appear as "part/metric"."""
    parts = by_source(data, split, final(scores)).items()
    named = {f"{part}/{name}": x for part, some in parts for name, x in some.items()}
    return {name: float(np.mean(x)) for name, x in (final(scores) | named).items()}


def interval(values: np.ndarray) -> dict[str, float]:
    """The mean over episodes, and the half-width of its 95% confidence interval."""
    with np.errstate(invalid="ignore", over="ignore"):
        spread = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
        return {"mean": float(values.mean()), "ci95": float(1.96 * spread)}


def intervals(scores: Scores) -> dict[str, dict[str, float]]:
    return {name: interval(x) for name, x in final(scores).items()}
