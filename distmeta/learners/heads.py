"""Linear heads that a learner builds for each task, so that they fit any number of classes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from distmeta.learner import PyTree
from distmeta.learners.network import Network

# The logit of a class that has no example. Minus infinity would make its loss term 0 x inf.
_ABSENT = -1e9


class Head(NamedTuple):
    kernel: jax.Array  # [features, *outputs]
    bias: jax.Array

    def __call__(self, features: jax.Array) -> jax.Array:
        return jnp.tensordot(flat(features), self.kernel, 1) + self.bias

    def only_for(self, labels: jax.Array) -> "Head":
        """Never predicts a class that is not among the labels."""
        present = (labels[:, None] == jnp.arange(len(self.bias))).any(0)
        return self._replace(bias=jnp.where(present, self.bias, _ABSENT))


def flat(features: jax.Array) -> jax.Array:
    return jax.lax.collapse(features, 1)


def nearest_prototype(features: jax.Array, labels: jax.Array, ways: int) -> Head:
    """Its logits are minus the squared distance to each class's mean, plus `|features|^2`."""
    members = jax.nn.one_hot(labels, ways, dtype=features.dtype)
    prototypes = flat(features).T @ members / jnp.maximum(members.sum(0), 1)
    return Head(2 * prototypes, -jnp.square(prototypes).sum(0)).only_for(labels)


def run_with_head(
    network: Network, weights: tuple[PyTree, Head], *inputs: jax.Array, averages: PyTree
) -> jax.Array:
    """`Network.run`, with a head in place of the network's own."""
    body, head = weights
    return head(network.run(body, *inputs, averages=averages, headless=True))
