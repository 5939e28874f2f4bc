"""Learning to take the steps of hand-written optimizers (Chen et al. 2020)."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from distmeta.core.checks import Count, Range, check_fields
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree
from distmeta.gradients.truncated import Advanced, Lifecycle, Window
from distmeta.learners.optimizers import descent
from distmeta.learners.optimizers.networks.network import Fixed, OptimizerNetwork
from distmeta.learners.optimizers.problems.problem import Problem


@dataclasses.dataclass(frozen=True)
class Imitation:
    """Some outer steps follow a teacher's episodes. Each teacher has its own outer optimizer state.

    Attributes:
      share: The probability of such a step, or a schedule of it.
      span: The network learns to go as far in one step as a teacher does in so many.
    """

    teachers: Sequence[Fixed] = (Fixed("adam"),)
    share: Annotated[float, Range(0, 1)] | optax.Schedule = 0.3
    span: Count = 1

    def __post_init__(self) -> None:
        check_fields(self)
        methods = [teacher.method for teacher in self.teachers]
        if not methods or len(set(methods)) < len(methods):
            raise InputError(f"Imitation needs teachers of different methods, but has {methods}.")

    def choose(self, key: jax.Array, step: jax.Array) -> jax.Array:
        """0 for the network's own episodes, or else a teacher's number, by turns."""
        share = self.share(step) if callable(self.share) else self.share
        return jnp.where(jax.random.uniform(key) < share, 1 + step % len(self.teachers), 0)


def taught(
    episodes: Lifecycle,
    problem_of: Callable[[PyTree, jax.Array], Problem],
    network: OptimizerNetwork,
    teacher: Fixed,
    span: int,
) -> Lifecycle:
    """The teacher optimizes, and the network is scored on its answers to the same gradients."""

    def begin(task: PyTree, key: jax.Array) -> PyTree:
        run = descent.begin(teacher, problem_of(task, key), jax.random.fold_in(key, 1))
        return run, network.start(run.point.params)

    def unroll(weights: PyTree, live: PyTree, window: Window) -> tuple[jax.Array, Advanced]:
        problem = problem_of(window.task, window.episode)

        def step(live: PyTree, inputs: tuple) -> tuple[PyTree, jax.Array]:
            (run, state), (number, key) = live, inputs
            guess, state = network.update(weights, state, run.seen(number))
            numbers, keys = span * number + jnp.arange(span), jax.random.split(key, span)
            run, updates = descent.advance(
                teacher, {}, problem, run, numbers, keys, lambda taken: taken.updates
            )
            error = jax.tree.map(lambda a, b: a - b.sum(0), guess, updates)
            return (run, state), optax.tree.norm(error, squared=True) / optax.tree.size(error) / 2

        (run, state), errors = jax.lax.scan(step, live, (window.steps, window.keys))
        loss = jnp.where(window.active, errors, 0).sum()
        diverged = ~(abs(run.point.loss).max() < run.ceiling)
        return loss, Advanced((run, state), {"loss": loss}, diverged)

    return episodes._replace(begin=begin, unroll=unroll)
