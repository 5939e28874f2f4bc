"""Linear heads that a learner builds for each task, so that they fit any number of classes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from distmeta.core.trees import PyTree

# The logit of a class that has no example. Minus infinity would make its loss term 0 x inf.
ABSENT = -1e9


class Head(NamedTuple):
    kernel: jax.Array  # [features, *outputs]
    bias: jax.Array

    def __call__(self, features: jax.Array) -> jax.Array:
        return jnp.tensordot(flat(features), self.kernel, 1) + self.bias

    def only_for(self, labels: jax.Array) -> "Head":
        """Never predicts a class that is not among the labels."""
        present = (labels[:, None] == jnp.arange(len(self.bias))).any(0)
        return self._replace(bias=jnp.where(present, self.bias, ABSENT))


class WithHead(NamedTuple):
    """Fitted weights: a model's, with a head in place of its own."""

    body: PyTree
    head: Head


def flat(features: PyTree) -> jax.Array:
    """`[examples, values]`."""
    return jnp.hstack(
        [x.reshape(len(x), math.prod(x.shape[1:])) for x in jax.tree.leaves(features)]
    )


def nearest_prototype(features: jax.Array, labels: jax.Array, ways: int) -> Head:
    """Its logits are minus the squared distance to the class means, plus `|features|^2`."""
    features = flat(features)
    members = jax.nn.one_hot(labels, ways, dtype=features.dtype)  # All zero for padding.
    prototypes = features.T @ members / jnp.maximum(members.sum(0), 1)
    return Head(2 * prototypes, -jnp.square(prototypes).sum(0)).only_for(labels)
