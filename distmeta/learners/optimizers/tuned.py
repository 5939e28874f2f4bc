"""The hand-written optimizers that a learned one must beat, each at its best rate."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.meta import Meta
from distmeta.core.scoring import Baselines, Metrics, Scorer, Scores
from distmeta.core.trees import PyTree
from distmeta.learners.optimizers.networks.network import METHODS, OptimizerNetwork, Seen

NAMES = ("sgd", "momentum", "rmsprop", "adam")
Run = Callable[[OptimizerNetwork, PyTree, PyTree, jax.Array], Metrics]  # Its weights, task and key.

# In powers of ten. After the decades, the sweep looks to both sides of the best so far.
_DECADES = range(-5, 3)
_REFINEMENTS = (1 / 2, 1 / 4, 1 / 8)


@dataclasses.dataclass(frozen=True)
class _AnyOfThem(OptimizerNetwork):
    """Any of `NAMES`, picked by its weights, so that all can share a program and minibatches."""

    def init(self, key: jax.Array) -> PyTree:
        return 0, 0.0

    def start(self, params: PyTree) -> PyTree:
        return [METHODS[name](1.0).init(params) for name in NAMES]

    def update(self, weights: PyTree, state: PyTree, seen: Seen) -> tuple[PyTree, PyTree]:
        which, rate = weights
        pairs = [
            METHODS[name](rate).update(seen.gradient, state[i]) for i, name in enumerate(NAMES)
        ]
        updates, states = zip(*pairs, strict=True)
        return jax.tree.map(functools.partial(jax.lax.select_n, which), *updates), list(states)


def tuned(run: Run, problems: int) -> Baselines:
    """Picks the rates by the last loss on validation."""

    def evaluate(rates: Meta, task: PyTree, key: jax.Array) -> Metrics:
        weights = jnp.arange(len(NAMES)), rates.params
        return jax.vmap(lambda own: run(_AnyOfThem(), own, task, key))(weights)

    def baselines(meta: Meta, score: Scorer) -> dict[str, Scores]:
        def at(powers: np.ndarray, tuning: int | None) -> Scores:
            return score(evaluate, Meta(np.float32(10.0**powers)), tuning)

        powers = sweep(lambda powers: at(powers, problems)["loss"][..., -1].mean(0), len(NAMES))
        scores = at(powers, None)
        scores["rate"] = np.tile(10.0**powers, (len(scores["loss"]), 1))
        return {name: {k: x[:, i] for k, x in scores.items()} for i, name in enumerate(NAMES)}

    return baselines


def sweep(
    losses: Callable[[np.ndarray], np.ndarray], count: int, decades: range = _DECADES
) -> np.ndarray:
    """The log-rates that make each of `losses(log-rates)` lowest, for `count` methods at once."""
    tried = [np.full(count, float(power)) for power in decades]
    found = list(map(losses, tried))

    def best() -> np.ndarray:
        return np.choose(np.argmin(found, 0), tried)

    for distance in _REFINEMENTS:
        tried += (near := [best() - distance, best() + distance])
        found += map(losses, near)
    return best()
