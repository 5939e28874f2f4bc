"""Training on live episodes that last longer than an outer step, a window of steps at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from distmeta.core.checks import Count, check_fields
from distmeta.core.errors import InputError
from distmeta.core.learner import Objective, Outcome
from distmeta.core.meta import Meta
from distmeta.core.scoring import Metrics
from distmeta.core.trees import PyTree, is_finite

_GOLDEN = (math.sqrt(5) - 1) / 2


class Window(NamedTuple):
    """What the unrolls of one outer step have in common, however their meta-parameters differ."""

    task: PyTree
    episode: jax.Array  # A key that lasts for the episode.
    keys: jax.Array  # [window]: a new one for each step.
    steps: jax.Array  # [window]: counted from the start of the episode.
    end: jax.Array  # The episode's number of steps.

    @property
    def active(self) -> jax.Array:
        return self.steps < self.end


class Advanced(NamedTuple):
    live: PyTree  # The state of the episode.
    metrics: Metrics
    diverged: jax.Array


# From the meta-parameters and a live state, to the window's loss and what became of that state.
Unroll = Callable[[PyTree, PyTree], tuple[jax.Array, Advanced]]


@runtime_checkable
class Estimator(Protocol):
    """A way to get a meta-gradient from a window. It may keep more than the one live state."""

    @property
    def window(self) -> int | None:
        """The window's inner steps. None means a whole episode."""

    def keep(self, params: PyTree, live: PyTree) -> PyTree:
        """What it keeps at the start of an episode."""

    def estimate(
        self, unroll: Unroll, params: PyTree, kept: PyTree, key: jax.Array
    ) -> tuple[PyTree, Advanced]: ...


@dataclasses.dataclass(frozen=True)
class Backprop:
    """Truncated backpropagation: exact within a window, and blind to what follows it.

    Attributes:
      second_order: For a learned optimizer, differentiate the problem's gradients too. By default
        they are constants.
    """

    window: Count = 20
    second_order: bool = False

    def __post_init__(self) -> None:
        check_fields(self)

    def keep(self, params: PyTree, live: PyTree) -> PyTree:
        return live

    def estimate(
        self, unroll: Unroll, params: PyTree, kept: PyTree, key: jax.Array
    ) -> tuple[PyTree, Advanced]:
        return jax.grad(unroll, has_aux=True)(params, kept)


class Lifecycle(NamedTuple):
    """How episodes start, go on and end."""

    begin: Callable[[PyTree, jax.Array], PyTree]  # `(task, episode key) -> live`
    unroll: Callable[[PyTree, PyTree, Window], tuple[jax.Array, Advanced]]
    length: Callable[[Meta, jax.Array], jax.Array | int]  # `(meta, key) ->` its inner steps.
    shortest: int
    longest: int
    slot: Callable[[PyTree], jax.Array]  # `task ->` its index among those of the outer step.
    capped: bool = False  # The loss has a bound, so a window that diverges still counts.


class Carry(NamedTuple):
    kept: PyTree
    episode: jax.Array  # The data of its key.
    age: jax.Array
    end: jax.Array


def truncated(episodes: Lifecycle, estimator: Estimator) -> Objective:
    """Each outer step takes every slot's episode one window further.

    An episode that diverges is replaced at once, and adds nothing unless its loss is capped.
    """
    size = estimator.window or episodes.longest
    if (estimator.window or 0) > episodes.shortest:
        raise InputError(
            f"A window of {size} steps is longer than an episode of {episodes.shortest}. Lower "
            "WINDOW, or make the episodes longer."
        )

    def fresh(meta: Meta, task: PyTree, key: jax.Array) -> Carry:
        episode, length_key = jax.random.split(key)
        kept = estimator.keep(meta.params, episodes.begin(task, episode))
        # An episode that starts out broken has no steps. Its state must still be fit to save.
        end = jnp.where(is_finite(kept), jnp.int32(episodes.length(meta, length_key)), 0)
        kept = jax.tree.map(jnp.nan_to_num, kept)
        return Carry(kept, jax.random.key_data(episode), jnp.int32(0), end)

    def staggered(meta: Meta, task: PyTree, key: jax.Array) -> Carry:
        """First episodes are cut short, so that each outer step sees a spread of ages."""
        slot = fresh(meta, task, key)
        windows = slot.end // size
        dropped = jnp.int32(episodes.slot(task) * _GOLDEN % 1 * windows)
        return slot._replace(end=slot.end - dropped * size)

    def contribute(meta: Meta, slot: Carry, task: PyTree, key: jax.Array) -> tuple[PyTree, Outcome]:
        window_key, estimator_key, next_key = jax.random.split(key, 3)
        steps, episode = slot.age + jnp.arange(size), jax.random.wrap_key_data(slot.episode)
        window = Window(task, episode, jax.random.split(window_key, size), steps, slot.end)
        gradient, (kept, metrics, diverged) = estimator.estimate(
            lambda params, live: episodes.unroll(params, live, window),
            meta.params,
            slot.kept,
            estimator_key,
        )
        unusable = ~is_finite(gradient) | (slot.end == 0)
        diverged |= unusable | ~is_finite(kept)
        dropped = unusable if episodes.capped else diverged
        gradient = jax.tree.map(lambda g: jnp.where(dropped, 0, g), gradient)
        metrics = {name: jnp.where(jnp.isfinite(x), x, 0) for name, x in metrics.items()}
        older = slot._replace(kept=kept, age=slot.age + size)
        over = diverged | (older.age >= slot.end)
        slot = jax.lax.cond(over, lambda: fresh(meta, task, next_key), lambda: older)
        return gradient, Outcome({**metrics, "diverged": diverged}, slot, failed=diverged)

    return Objective(contribute, init_carry=staggered)
