"""Runs a plain `(init, apply)` pair as a `Model`. That also serves Haiku and Equinox."""

import dataclasses
import inspect
from collections.abc import Callable

from distmeta.core.episode import Sequences
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree, by_path
from distmeta.models.model import Conditions, Pass, State, arguments


@dataclasses.dataclass(frozen=True)
class Functions:
    """A model as functions, whose weights may be any pytree.

    Attributes:
      make: `(key, x) -> params`, or `(key) -> params`.
      apply: `(params, x) -> outputs`. An argument named `key` or `rng` gets a random key, wherever
        it stands. If one is named `state`, both functions also return the state, as a second value.
      features: Like `apply`, but it stops before the head.
    """

    make: Callable
    apply: Callable
    features: Callable | None = None

    def init(self, x: PyTree, conditions: Conditions) -> Pass:
        # Some layers, such as Haiku's batch norm, make their state only in training.
        _, named = arguments(self.make, _values(x), conditions._replace(training=True))
        wanted = inspect.signature(self.make).parameters
        if isinstance(x, Sequences) and "mask" in wanted:
            named["mask"] = x.mask
        needed = [name for name, each in wanted.items() if each.default is each.empty]
        inputs = [_values(x)] if len(set(needed) - set(named)) > 1 else []
        made = self.make(conditions.key, *inputs, **named)
        params, state = (made[0], {"state": made[1]}) if _has_state(self.apply) else (made, {})
        return dataclasses.replace(
            self.run(params, state, x, conditions), params=params, state=state
        )

    def run(self, params: PyTree, state: State, x: PyTree, conditions: Conditions) -> Pass:
        paths = list(by_path(params))
        # Functions do not tell which layer runs when, so the head stands last and no more is known.
        layers = dict.fromkeys(path[:n] for path in paths for n in range(len(path) + 1))
        head = conditions.head
        found = Pass(
            layers=sorted(layers, key=lambda x: head is not None and x[: len(head)] == head)
        )
        found.outputs, found.state = _call(self.apply, params, state, x, conditions)
        if head is not None and self.features:
            found.features = _call(self.features, params, state, x, conditions)[0]
        return found


def _values(x: PyTree) -> PyTree:
    return x.values if isinstance(x, Sequences) else x


def _has_state(function: Callable) -> bool:
    return "state" in inspect.signature(function).parameters


def _call(
    function: Callable, params: PyTree, state: State, x: PyTree, conditions: Conditions
) -> tuple[PyTree, State]:
    x, named = arguments(function, x, conditions)
    named |= {"key": conditions.key, "rng": conditions.key, "state": state.get("state", {})}
    rest, args, kwargs = [params, x], [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in named and rest and parameter.kind is not parameter.KEYWORD_ONLY:
            args.append(named[name])
        elif name in named:
            kwargs[name] = named[name]
        elif parameter.kind is parameter.VAR_POSITIONAL:
            args, rest = args + rest, []
        elif rest:
            args.append(rest.pop(0))
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            raise InputError(
                f"The model's function has an argument {name!r}, which distmeta cannot fill. After "
                f"the weights and the inputs it may take {', '.join(sorted({*named, 'train'}))}."
            )
    result = function(*args, **kwargs)
    return (result[0], {"state": result[1]}) if _has_state(function) else (result, state)
