"""Runs an optimizer as people train: at a tuned rate, with a warm-up and a cosine decay."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from distmeta.core.meta import Meta
from distmeta.core.scoring import Evaluate, Metrics, Scorer, Scores, Variant
from distmeta.core.trees import PyTree
from distmeta.learners.optimizers.networks.network import Fixed, OptimizerNetwork, Seen
from distmeta.learners.optimizers.tuned import Run, sweep


def schedule(peak: ArrayLike, steps: ArrayLike) -> optax.Schedule:
    """A warm-up for 5% of the steps, then a cosine. Unlike optax's, its length may be traced."""
    warm_up = jnp.asarray(steps) // 20

    def rate(step: ArrayLike) -> jax.Array:
        decayed = jnp.clip((step - warm_up) / (steps - warm_up), 0, 1)
        return jnp.minimum((step + 1) / (warm_up + 1), (1 + jnp.cos(jnp.pi * decayed)) / 2) * peak

    return rate


@dataclasses.dataclass(frozen=True)
class Scheduled(OptimizerNetwork):
    """Multiplies the steps of a network by a `schedule`. It is made while tracing."""

    network: OptimizerNetwork
    peak: Any
    steps: Any

    def init(self, key: jax.Array) -> PyTree:
        return self.network.init(key)

    def start(self, params: PyTree) -> PyTree:
        return self.network.start(params)

    def update(self, weights: PyTree, state: PyTree, seen: Seen) -> tuple[PyTree, PyTree]:
        updates, state = self.network.update(weights, state, seen)
        return optax.tree.scale(schedule(self.peak, self.steps)(seen.step), updates), state


def scheduled(run: Run, network: OptimizerNetwork, steps: int, problems: int | None) -> Variant:
    """Every contender's rate gets the same search, on so many validation problems."""

    def at_peak(network: OptimizerNetwork, meta: Meta, task: PyTree, key: jax.Array) -> Metrics:
        return run(Scheduled(network, meta.shared, steps), meta.params, task, key)

    @functools.cache  # The same function is compiled once.
    def evaluate_of(network: OptimizerNetwork) -> Evaluate:
        return functools.partial(at_peak, network)

    def tuned(network: OptimizerNetwork, meta: Meta, score: Scorer) -> Scores:
        def at(power: np.ndarray, tuning: int | None) -> Scores:
            factor = np.float32(10.0 ** power.item() / getattr(network, "rate", 1))
            return score(evaluate_of(network), Meta(meta.params, factor), tuning)

        power = sweep(lambda power: at(power, problems)["loss"][:, -1:].mean(0), 1)
        scores = at(power, None)
        return scores | {"rate": np.full(len(scores["loss"]), 10.0**power)}

    def baselines(meta: Meta, score: Scorer) -> dict[str, Scores]:
        found = {name: tuned(Fixed(name), Meta({}), score) for name in ("adamw", "muon")}
        first = score.first_meta()
        return found | ({"untrained": tuned(network, first, score)} if first else {})

    def evaluate(meta: Meta, task: PyTree, key: jax.Array) -> Metrics:
        return at_peak(network, Meta(meta.params, 1.0), task, key)

    if problems is None:
        return Variant(evaluate)
    return Variant(evaluate, baselines, functools.partial(tuned, network))
