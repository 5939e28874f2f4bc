"""Random test functions, which need no data."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from distmeta.core.checks import Count, Positive, Rate
from distmeta.core.trees import PyTree
from distmeta.learners.optimizers.problems.problem import Family, Problem


@dataclasses.dataclass(frozen=True)
class Quadratic(Family):
    """The mean of |W x - y|^2 over a batch of systems, with standard normal W and y."""

    dimensions: Count = 10
    batch: Count = 32

    def __call__(self, key: jax.Array, data: PyTree) -> Problem:
        shape = self.batch, self.dimensions
        system = jax.random.normal(key, (self.dimensions + 1, *shape))
        columns, y = system[:-1], system[-1]

        def loss(params: PyTree, key: jax.Array) -> jax.Array:
            product = jnp.einsum("jbi,bj->bi", columns, params["x"])
            return jnp.sum((product - y) ** 2) / self.batch

        return Problem(lambda key: {"x": 0.01 * jax.random.normal(key, shape)}, loss)

    def variants(self) -> Mapping[str, Family]:
        return {"wider": dataclasses.replace(self, dimensions=2 * self.dimensions)}


@dataclasses.dataclass(frozen=True)
class Rastrigin(Family):
    """The sum of z^2 + 10 (1 - cos 2 pi z) over z = x - optimum. Its minimum is 0.

    Attributes:
      box: Each coordinate starts uniformly within so far of 0.
      shift: And that of the optimum lies within so far, so that it cannot be learned by heart.
    """

    dimensions: Count = 10
    box: Positive = 3.0
    shift: Rate = 2.0

    def __call__(self, key: jax.Array, data: PyTree) -> Problem:
        def uniform(key: jax.Array, limit: float) -> jax.Array:
            return jax.random.uniform(key, (self.dimensions,), float, -limit, limit)

        optimum = uniform(key, self.shift)

        def loss(params: PyTree, key: jax.Array) -> jax.Array:
            z = params["x"] - optimum
            return jnp.sum(z**2 + 10 * (1 - jnp.cos(2 * jnp.pi * z)))

        return Problem(lambda key: {"x": uniform(key, self.box)}, loss)

    def variants(self) -> Mapping[str, Family]:
        return {"wider": dataclasses.replace(self, dimensions=2 * self.dimensions)}
