"""Problems that are made of other problems."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from distmeta.core.checks import Count, Rate
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree
from distmeta.learners.optimizers.problems.problem import (
    Family,
    Problem,
    Problems,
    drawn,
    variants_of,
)


@dataclasses.dataclass(frozen=True)
class Sum(Family):
    """Several problems at once. Each has its parameters under its name, and a curve of its own."""

    parts: Mapping[str, Problems]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.parts:
            raise InputError("Sum.parts is empty.")

    def __call__(self, key: jax.Array, data: PyTree) -> Problem:
        def keys(key: jax.Array) -> list[tuple[str, jax.Array]]:
            return list(
                zip(sorted(self.parts), jax.random.split(key, len(self.parts)), strict=True)
            )

        parts = {name: drawn(self.parts[name], own, data) for name, own in keys(key)}
        return Problem(
            lambda key: {name: parts[name].init(own) for name, own in keys(key)},
            lambda x, key: {name: parts[name].loss(x[name], own) for name, own in keys(key)},
        )

    def variants(self) -> Mapping[str, Family]:
        """Each changes the parts that have it."""
        changes: dict[str, dict[str, Problems]] = {}
        for name, part in sorted(self.parts.items()):
            for kind, variant in variants_of(part).items():
                changes.setdefault(kind, {})[name] = variant
        return {kind: Sum({**self.parts, **changed}) for kind, changed in changes.items()}


@dataclasses.dataclass(frozen=True)
class RandomScaling(Family):
    """x -> f(c x) from x0 / c, where log c is uniform within `spread` of 0.

    Attributes:
      each: Every coordinate has a c of its own, as for RNNprop. Celo2 has one for the problem.
    """

    problem: Problems
    spread: Rate = 3.0
    each: bool = True

    def __call__(self, key: jax.Array, data: PyTree) -> Problem:
        own, key = jax.random.split(key)
        init, loss = drawn(self.problem, key, data)
        uniform = optax.tree.random_like(own, jax.eval_shape(init, key), jax.random.uniform)
        if not self.each:
            uniform = jax.tree.map(lambda _: jax.random.uniform(own), uniform)
        factors = jax.tree.map(lambda u: jnp.exp(self.spread * (2 * u - 1)), uniform)
        return Problem(
            lambda key: optax.tree.div(init(key), factors),
            lambda params, key: loss(optax.tree.mul(factors, params), key),
        )


@dataclasses.dataclass(frozen=True)
class ConvexCompanion(Family):
    """Adds an easy problem, whose coordinates are named `companion`, beside the `main` one."""

    problem: Problems
    dimensions: Count = 20

    def __call__(self, key: jax.Array, data: PyTree) -> Problem:
        def bowl(key: jax.Array, data: PyTree) -> Problem:
            centre = jax.random.uniform(key, (self.dimensions,), float, -1, 1)
            return Problem(
                lambda key: jnp.zeros_like(centre),
                lambda z, key: jnp.minimum((z - centre) ** 2, 10).mean(),
            )

        return Sum({"main": self.problem, "companion": RandomScaling(bowl, 1.0)})(key, data)


def population(problem: Problem, particles: int) -> Problem:
    """Several points of one problem, on a new first axis of the parameters and the loss."""
    return Problem(
        lambda key: jax.vmap(problem.init)(jax.random.split(key, particles)),
        jax.vmap(problem.loss, (0, None)),
    )
