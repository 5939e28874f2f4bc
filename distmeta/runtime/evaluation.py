"""Scores meta-parameters on fixed held-out episodes, sharded like training."""

import contextlib
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from distmeta.core.addresses import Addresses, first_step
from distmeta.core.errors import InputError
from distmeta.core.meta import Meta
from distmeta.core.scoring import Evaluate, Scores
from distmeta.core.source import Source, with_resident
from distmeta.core.target import Forms, Target, using
from distmeta.core.trees import PyTree
from distmeta.runtime import memory
from distmeta.runtime.feed import Resident
from distmeta.runtime.mesh import TASKS
from distmeta.runtime.plan import Plan, chunk_width, one_task
from distmeta.runtime.slots import Slots
from distmeta.runtime.state import addressed_key
from distmeta.runtime.step import over_chunk, over_slots

# An accelerator's chunk starts narrower than in training, as it only needs to fill the device.
_MAX_WIDTH = 256
_MEMORY_SHARE = 1 / 2  # Training's state and inputs stay where they are.


class Evaluator:
    """Works in batches that fill every device, and can stop between any two."""

    def __init__(self, plan: Plan, evaluate: Evaluate | None = None):
        self._plan, self._evaluate = plan, evaluate or plan.experiment.learner.evaluate
        self._programs: dict[tuple, tuple[Slots, Callable]] = {}

    def __call__(
        self, meta: Meta, split: str, episodes: int, between_batches: Callable[[], object]
    ) -> Scores:
        feed, seed = self._plan.feed, self._plan.experiment.data.seed
        shared, key = (meta, feed.resident(split)), addressed_key(np.uint32(seed), split)
        slots, score = self._program(shared, key, split, episodes)

        def addresses(batch: int) -> Addresses:
            return first_step(seed, split, batch * slots.tasks + slots.local_indices())

        def fetched(scores: PyTree) -> Scores:
            return jax.tree.map(lambda x: np.asarray(x)[: slots.tasks], scores)

        batches: list[Scores] = []
        running = None
        numbers = range(-(-episodes // slots.tasks))
        with contextlib.closing(feed.batches(slots, numbers, addresses)) as stream:
            for batch, sent in enumerate(stream):
                earlier, running = running, score(shared, sent, key, np.int32(batch * slots.tasks))
                batches += [] if earlier is None else [fetched(earlier)]
                between_batches()
        batches.append(fetched(running))
        return jax.tree.map(lambda *x: np.concatenate(x, dtype=np.float64)[:episodes], *batches)

    def first_episode(self, meta: Meta, split: str, episodes: int) -> Scores:
        """Scores one episode by the program for so many, which is then compiled only once."""
        feed, seed = self._plan.feed, self._plan.experiment.data.seed
        shared, key = (meta, feed.resident(split)), addressed_key(np.uint32(seed), split)
        slots, score = self._program(shared, key, split, episodes)
        sent = feed.repeated(first_step(seed, split, np.arange(1)), len(slots.local_indices()))
        scores = score(shared, slots.place(sent), key, np.int32(0))
        return jax.tree.map(lambda x: np.asarray(x, float)[:1], scores)

    def _program(
        self, shared: tuple, key: jax.Array, split: str, episodes: int
    ) -> tuple[Slots, Callable]:
        plan = self._plan
        name, training = next(iter(plan.slots.items()))
        chunks = training.chunks if plan.target.platform == "cpu" else 1

        def slots_of(width: int) -> Slots:
            return Slots.fit(
                plan.mesh, min(episodes, plan.mesh.shape[TASKS] * chunks * width), width
            )

        def arguments(slots: Slots) -> tuple:
            return shared, plan.feed.abstract(slots, split, training=False), key, np.int32(0)

        def compile(width: int) -> jax.stages.Compiled:
            return self._lowered(slots_of(width), arguments(slots_of(width))).compile()

        most = min(chunk_width(plan.target, plan.task_values[name]), _MAX_WIDTH)
        widest = slots_of(plan.experiment.chunk or most)
        shapes = widest, str(jax.tree.map(jax.typeof, arguments(widest)))
        if shapes not in self._programs:
            room = int(_MEMORY_SHARE * plan.usable_bytes)
            width, program, _ = memory.widest(compile, widest.width, 1, room)
            if program is None:
                raise InputError(
                    f"Even one {split} episode at a time does not fit a device's memory."
                )
            self._programs[shapes] = slots_of(width), program
        return self._programs[shapes]

    def _lowered(self, slots: Slots, arguments: tuple) -> jax.stages.Lowered:
        plan = self._plan

        def score_row(shared: tuple[Meta, Resident], chunks: PyTree) -> PyTree:
            meta, resident = shared

            def one(task: PyTree, key: jax.Array) -> PyTree:
                return self._evaluate(meta, with_resident(task, resident.shared), key)

            def score_chunk(chunk: tuple) -> PyTree:
                return over_chunk(slots, one, plan.feed.build(chunk[0], resident), chunk[1])

            return jax.tree.map(
                lambda x: jax.lax.collapse(x, 0, 2), jax.lax.map(score_chunk, chunks)
            )

        def score(shared: tuple, sent: PyTree, key: jax.Array, first: jax.Array) -> PyTree:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + slots.indices())
            sent = jax.tree.map(lambda x: x[0], sent)
            return over_slots(slots, score_row, PartitionSpec(TASKS))(shared, (sent, keys))

        whole = NamedSharding(plan.mesh, PartitionSpec())
        jitted = jax.jit(score, out_shardings=whole, compiler_options=plan.compiler_options)
        with plan.tracing(), using(_scanned(plan)):
            return jitted.lower(*arguments)


def metric_names(plan: Plan) -> list[str]:
    """The names of validation's metrics, found without compiling it."""
    experiment = plan.experiment
    task = with_resident(one_task(experiment, "val"), experiment.data.resident("val"))
    evaluate, key = experiment.learner.evaluate, jax.eval_shape(jax.random.key, 0)
    meta = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), plan.abstract_state.meta)
    with plan.tracing(), using(_scanned(plan)):
        return list(jax.eval_shape(evaluate, meta, task, key))


def _scanned(plan: Plan) -> Target:
    """Wide chunks hide the cost of a loop, and writing it out is slow to compile."""
    return plan.target._replace(forms=plan.target.forms | Forms(unroll=False))


def final(scores: Scores) -> Scores:
    """Each episode's score after its last inner step."""
    return {name: x if x.ndim == 1 else x[:, -1] for name, x in scores.items()}


def by_source(data: Source, split: str, scores: Scores) -> dict[str, np.ndarray]:
    """Marks the episodes of each part of a mixture. Other sources have none."""
    if data.origin is None:
        return {}
    episodes = np.arange(len(next(iter(scores.values()))))
    origins = data.origin(first_step(data.seed, split, episodes))
    return {str(part): origins == part for part in np.unique(origins)}


def mean_scores(data: Source, split: str, scores: Scores) -> dict[str, float]:
    """The means for the log, where the parts of a mixture appear as "part/metric"."""
    parts, last = by_source(data, split, scores).items(), final(scores).items()
    named = {f"{part}/{name}": x[own] for part, own in parts for name, x in last}
    return {name: float(np.mean(x)) for name, x in (final(scores) | named).items()}
