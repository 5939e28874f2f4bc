"""What an optimizer network is, and the hand-written optimizers in that form."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from distmeta.core.checks import Rate, check_fields
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree, by_path
from distmeta.optimizers.matrices import muon

FixedMethod = Literal["sgd", "momentum", "nesterov", "rmsprop", "adam", "adamw", "muon"]

METHODS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    "rmsprop": optax.rmsprop,
    "adam": optax.adam,
    "adamw": functools.partial(optax.adamw, b2=0.95),
    "muon": muon,
}


class Seen(NamedTuple):
    """What an optimizer is told before a step."""

    gradient: PyTree
    params: PyTree
    step: jax.Array  # From 0, over the episode.
    loss: jax.Array | None = None  # Of each particle, if there are several. Optax gives none.


@dataclasses.dataclass(frozen=True)
class OptimizerNetwork(abc.ABC):
    """An optimizer whose `weights` are meta-parameters. They must not depend on the problem."""

    def __post_init__(self) -> None:
        check_fields(self)

    @abc.abstractmethod
    def init(self, key: jax.Array) -> PyTree:
        """The first weights."""

    @abc.abstractmethod
    def start(self, params: PyTree) -> PyTree:
        """The state at the start of an episode."""

    @abc.abstractmethod
    def update(self, weights: PyTree, state: PyTree, seen: Seen) -> tuple[PyTree, PyTree]:
        """What to add to the parameters, and the next state."""

    def weight_shapes(self) -> PyTree:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def check(self, params: PyTree) -> None:  # noqa: B027
        """Raises `InputError` if it cannot be meta-trained on parameters of these shapes."""

    def penalty(
        self, weights: PyTree, params: PyTree, losses: jax.Array, key: jax.Array
    ) -> jax.Array | float:
        """Joins the mean loss of a window, given the parameters and losses of each step."""
        return 0.0


@dataclasses.dataclass(frozen=True)
class Fixed(OptimizerNetwork):
    """One of optax's optimizers, with nothing to learn."""

    method: FixedMethod = "adam"
    rate: Rate = 0.01

    def init(self, key: jax.Array) -> PyTree:
        return {}

    def start(self, params: PyTree) -> PyTree:
        return METHODS[self.method](self.rate).init(params)

    def update(self, weights: PyTree, state: PyTree, seen: Seen) -> tuple[PyTree, PyTree]:
        return METHODS[self.method](self.rate).update(seen.gradient, state, seen.params)


def by_leaf(step: Callable[..., tuple], seen: Seen, state: PyTree) -> tuple[PyTree, PyTree]:
    """Applies `step(path, gradient, parameter, state) -> (update, state)` to each array."""
    if seen.params is None:
        raise InputError("This optimizer needs the parameters: update(gradient, state, params).")
    structure: Any = jax.tree.structure(seen.gradient)
    others = structure.flatten_up_to(seen.params), structure.flatten_up_to(state)
    pairs = [
        step(path, jnp.asarray(gradient, float), jnp.asarray(x, float), own)
        for (path, gradient), x, own in zip(by_path(seen.gradient).items(), *others, strict=True)
    ]
    return structure.unflatten([p[0] for p in pairs]), structure.unflatten([p[1] for p in pairs])


def new_layer(key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
    kernel = nn.initializers.lecun_normal()(key, (inputs, outputs))
    return {"kernel": kernel, "bias": nn.initializers.zeros(key, (outputs,))}


def dense(layer: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """A layer on `[features, coordinates]`. With the long axis last, what follows is vectorised."""
    return layer["kernel"].T @ x + layer["bias"][:, None]
