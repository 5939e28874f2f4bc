"""Keeps a model's state, such as a power iteration's, in `Meta.shared` beside a method's own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from distmeta.core.trees import PyTree
from distmeta.learners.supervised.network import Network
from distmeta.models.model import State


class Shared(NamedTuple):
    own: PyTree
    model: State


def packed(network: Network, own: PyTree, state: State) -> PyTree:
    """Running averages alone, or a method's state alone, stand bare, as checkpoints hold them."""
    if network.running_statistics and state.keys() <= {"batch_stats"}:
        return state.get("batch_stats", {})
    return Shared(own, state) if state else own


def unpacked(network: Network, shared: PyTree) -> Shared:
    if isinstance(shared, Shared):
        return shared
    if network.running_statistics:
        return Shared((), {"batch_stats": shared} if shared else {})
    return Shared(shared, {})


def of_the_model(network: Network, shared: PyTree) -> PyTree:
    """`shared` without the method's own part."""
    return packed(network, (), unpacked(network, shared).model)


def change(old: State, new: State) -> State:
    """Tasks' changes are averaged, and not their values, so that a constant keeps every bit."""
    return jax.tree.map(lambda a, b: jnp.where(a == b, 0, b - jnp.float32(a)), old, new)


def changed(state: State, mean_change: State) -> State:
    def add(old: jax.Array, change: jax.Array) -> jax.Array:
        return jnp.where(change == 0, old, in_type_of(old, old + change))

    return jax.tree.map(add, state, mean_change)


def in_type_of(old: jax.Array, mean: jax.Array) -> jax.Array:
    """A count comes back from averaging as a float."""
    return (mean if jnp.issubdtype(old.dtype, jnp.inexact) else mean.round()).astype(old.dtype)
