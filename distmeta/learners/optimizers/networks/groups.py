"""Gives each group of parameters an optimizer of its own."""

import collections
import dataclasses
from collections.abc import Sequence

import jax

from distmeta.core.checks import check_fields
from distmeta.core.errors import InputError, some
from distmeta.core.trees import PyTree, by_path, matches, only_marked, picked
from distmeta.learners.optimizers.networks.network import OptimizerNetwork, Seen


@dataclasses.dataclass(frozen=True)
class Group:
    """The parameters that match any of the patterns, such as "conv_*/kernel", or "*" for all."""

    name: str
    patterns: Sequence[str]
    network: OptimizerNetwork

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class Groups(OptimizerNetwork):
    """A parameter belongs to the first group that it matches, and must match one."""

    groups: Sequence[Group]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, count in collections.Counter(group.name for group in self.groups).items():
            if count > 1:
                raise InputError(f"{count} groups are named {name!r}. Give each its own name.")

    def init(self, key: jax.Array) -> PyTree:
        keys = jax.random.split(key, len(self.groups))
        return {group.name: group.network.init(keys[i]) for i, group in enumerate(self.groups)}

    def start(self, params: PyTree) -> PyTree:
        return {
            group.name: group.network.start(only_marked(own, params))
            for group, own in self._members(params)
        }

    def update(self, weights: PyTree, state: PyTree, seen: Seen) -> tuple[PyTree, PyTree]:
        updates, state = jax.tree.map(lambda _: None, seen.gradient), dict(state)
        for group, own in self._members(seen.gradient):
            params = None if seen.params is None else only_marked(own, seen.params)
            part = seen._replace(gradient=only_marked(own, seen.gradient), params=params)
            new, state[group.name] = group.network.update(
                weights[group.name], state[group.name], part
            )
            updates = jax.tree.map(lambda mine, a, b: a if mine else b, own, new, updates)
        return updates, state

    def check(self, params: PyTree) -> None:
        for group in self.groups:
            picked(f"The group {group.name!r}", group.patterns, by_path(params))
        used = [group for group, _ in self._members(params)]
        for group in self.groups:
            if group not in used:
                raise InputError(
                    f"The group {group.name!r} gets no parameter, as earlier groups take them all."
                )

    def penalty(
        self, weights: PyTree, params: PyTree, losses: jax.Array, key: jax.Array
    ) -> jax.Array | float:
        return sum(
            group.network.penalty(weights[group.name], only_marked(own, params), losses, key)
            for group, own in self._members(params)
        )

    def _members(self, params: PyTree) -> list[tuple[Group, PyTree]]:
        """Each group that has parameters, with a tree of booleans that marks them."""
        owners = {
            path: next((g for g in self.groups if any(matches(p, path) for p in g.patterns)), None)
            for path in by_path(params)
        }
        if uncovered := ["/".join(path) for path, owner in owners.items() if owner is None]:
            raise InputError(
                f"No group covers {some(uncovered, 8)}. Add patterns for them, or a last group "
                'with the pattern "*". Fixed("sgd", 0) would keep them still.'
            )
        structure = jax.tree.structure(params)
        return [
            (group, jax.tree.unflatten(structure, [owner is group for owner in owners.values()]))
            for group in self.groups
            if group in owners.values()
        ]
