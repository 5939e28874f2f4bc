"""Opens a learned representation: a subspace's features, or a rule that learns some."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from distmeta.core.checks import Count, Seed, check
from distmeta.core.episode import scaled
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree
from distmeta.data.matrices.entries import States
from distmeta.learners.representations.subspace import features
from distmeta.learners.representations.unsupervised.base import EPSILON, Layer, new_network
from distmeta.learners.representations.unsupervised.rule import UnsupervisedRule
from distmeta.storage.stored import Stored


@dataclasses.dataclass(frozen=True)
class SubspaceModel:
    weights: PyTree

    @classmethod
    def of(cls, found: Stored) -> "SubspaceModel":
        return cls(found.params["features"])

    def features(self, points: Any = None) -> np.ndarray:
        """`[states, rank]`: the whole table, or a network's at these `[states, coordinates]`."""
        if "table" in self.weights:
            if points is not None:
                raise InputError("These features are a table. Call features(), and index that.")
            return self.weights["table"]
        width = len(self.weights.get("dense_0", self.weights["head"])["kernel"])
        if np.shape(points)[-1:] != (width,):
            raise InputError(f"These features are a network. Give it points as [states, {width}].")
        with jax.default_matmul_precision("highest"):
            return np.asarray(features(self.weights, States(None, np.asarray(points, np.float32))))


@dataclasses.dataclass(frozen=True)
class RuleModel:
    rule: UnsupervisedRule
    weights: PyTree
    widths: Sequence[int]
    batch: int
    steps: int

    @classmethod
    def of(cls, found: Stored) -> "RuleModel":
        rule = UnsupervisedRule(**found.record["rule"])
        return cls(rule, found.params, **found.record["rule_use"])

    def fit(
        self, x: Any, steps: int | None = None, widths: Sequence[int] | None = None, seed: int = 0
    ) -> Callable[[Any], np.ndarray]:
        """Trains a new network on unlabelled examples, and returns it as a function to features.

        That function normalises by the statistics of `x`, so no input affects another.
        """
        steps = self.steps if steps is None else steps
        widths = self.widths if widths is None else widths
        for setting in (
            ("steps", steps, Count),
            ("widths", widths, Sequence[Count]),
            ("seed", seed, Seed),
        ):
            check(*setting)
        x = _flat(x)

        @jax.jit
        def trained(x: jax.Array, key: jax.Array) -> list[Layer]:
            def step(network: PyTree, key: jax.Array) -> tuple[PyTree, None]:
                batch = x[jax.random.randint(key, (self.batch,), 0, len(x))]
                return self.rule.apply({"params": self.weights}, network, batch), None

            key, other = jax.random.split(key)
            network = new_network(key, [x.shape[1], *widths, self.rule.outputs])
            return jax.lax.scan(step, network, jax.random.split(other, steps))[0]

        with jax.default_matmul_precision("highest"):
            network = jax.device_get(trained(x, jax.random.key(seed)))
        layers = []
        for layer in network:
            outputs = x @ layer.forward
            scale = 1 / np.sqrt(outputs.var(0) + EPSILON)
            layers.append((layer.forward * scale, layer.bias - outputs.mean(0) * scale))
            x = _through(layers[-1:], x)
        return lambda new: _through(layers, _flat(new, len(layers[0][0])))


def _through(layers: Sequence[tuple[np.ndarray, np.ndarray]], x: np.ndarray) -> np.ndarray:
    return functools.reduce(lambda x, layer: np.maximum(x @ layer[0] + layer[1], 0), layers, x)


def _flat(given: Any, width: int | None = None) -> np.ndarray:
    x = np.asarray(given)
    if x.ndim < 2 or not x.size or x.dtype.kind not in "biuf" or not np.isfinite(x).all():
        raise InputError(
            f"The examples must be rows of finite numbers, but are {x.dtype}{list(x.shape)}."
        )
    if width not in (None, x[0].size):
        raise InputError(
            f"The network takes {width} values an example, but these have {x[0].size}."
        )
    return scaled(x).reshape(len(x), -1).astype(np.float32)
