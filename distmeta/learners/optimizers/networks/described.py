"""An optimizer network as plain values, so that a saved one can be rebuilt without a config."""

import dataclasses
from typing import Any

from distmeta.learners.optimizers.networks.celo import Celo2
from distmeta.learners.optimizers.networks.groups import Group, Groups
from distmeta.learners.optimizers.networks.network import Fixed
from distmeta.learners.optimizers.networks.per_parameter import PerParameterMLP, SmallFC
from distmeta.learners.optimizers.networks.recurrent import LSTM, RNNprop
from distmeta.learners.optimizers.networks.swarm import Swarm

_KINDS = {
    k.__name__: k
    for k in (Celo2, Fixed, Group, Groups, LSTM, PerParameterMLP, RNNprop, SmallFC, Swarm)
}


def described(value: Any) -> Any:
    """A user's own class is only named, with its module."""
    if isinstance(value, list | tuple | range):
        return list(map(described, value))
    if not dataclasses.is_dataclass(value):
        return value
    kind = type(value)
    if not (kind.__name__ in _KINDS and kind.__module__.startswith("distmeta.")):
        return {"kind": f"{kind.__module__}.{kind.__name__}"}
    return {"kind": kind.__name__} | {name: described(x) for name, x in vars(value).items()}


def rebuilt(value: Any) -> Any:
    """Raises `KeyError` with the name of a user's own class."""
    if isinstance(value, list):
        return tuple(map(rebuilt, value))
    if not isinstance(value, dict):
        return value
    return _KINDS[value["kind"]](**{k: rebuilt(x) for k, x in value.items() if k != "kind"})
