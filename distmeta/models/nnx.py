"""Runs any NNX module as a `Model`. Each pass works on a copy, so the original never changes."""

import contextvars
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import unflatten_dict

from distmeta.core.episode import count
from distmeta.core.trees import Path, PyTree
from distmeta.kernels import stock_layers
from distmeta.models import flax_internals
from distmeta.models.model import Conditions, Pass, State, arguments, check_no_lost_penalty

_FAST_FORMS = (
    (nnx.Conv, "conv_general_dilated", stock_layers.convolve_like_lax),
    (nnx.Linear, "dot_general", stock_layers.multiply_like_lax),
)
_KEPT = "params", "batch_stats", "state"
_watcher: contextvars.ContextVar[Callable] = contextvars.ContextVar("watcher")


class Penalty(nnx.Variable):
    """A term that an NNX module adds to the loss, by setting an attribute to one in its call."""


class _Features(nnx.Variable):
    """The head's input. Only variables find their way out of `nnx.remat`."""


@dataclasses.dataclass(frozen=True)
class NNX:
    make: Callable[[jax.Array], nnx.Module]  # From a key to a module with its first weights.

    def init(self, x: PyTree, conditions: Conditions) -> Pass:
        made = _collections(self.make(conditions.key))
        params, state = made.get("params", {}), {k: made[k] for k in _KEPT[1:] if k in made}
        return dataclasses.replace(
            self.run(params, state, x, conditions), params=params, state=state
        )

    def run(self, params: PyTree, state: State, x: PyTree, conditions: Conditions) -> Pass:
        module, found, examples = (
            self._copy({**state, "params": params}, conditions),
            Pass(),
            count(x),
        )

        def watch(layer: Any, call: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
            found.layers.append(path := layer.distmeta_path)
            if path == conditions.head:
                layer.distmeta_features = _Features((*args, *kwargs.values())[0])
            if isinstance(layer, nnx.Dropout) and not conditions.training:
                return args[0]
            if not isinstance(layer, nnx.BatchNorm):
                return call(*args, **kwargs)
            found.norms.append(path)
            statistics = conditions.statistics.for_input(args[0], examples, path)
            mask = statistics.mask(args[0], kwargs.get("mask"))
            return call(args[0], use_running_average=statistics.running == "read", mask=mask)

        x, named = arguments(module.__call__, x, conditions)
        if "rngs" in inspect.signature(module.__call__).parameters:
            named["rngs"] = nnx.Rngs(conditions.key)
        token = _watcher.set(watch)
        try:
            with flax_internals.pooling_by(stock_layers.pool_like_flax):
                found.outputs = module(x, **named)
        finally:
            _watcher.reset(token)
        made = _collections(module)
        found.penalties = jax.tree.leaves(made.pop("losses", ()))
        if captured := made.pop("features", None):
            found.features = _at(captured, (*(conditions.head or ()), "distmeta_features"))
        made.pop("params", None)
        check_no_lost_penalty(made, "Add a penalty with self.name = distmeta.Penalty(value).")
        found.state = {name: made[name] for name in _KEPT if name in made}
        return found

    @functools.cached_property
    def _template(self) -> tuple[Any, list]:
        """The module's graph, and the path, type and shape of each of its variables."""
        graph, state = nnx.split(nnx.eval_shape(lambda: nnx.clone(self.make(jax.random.key(0)))))
        return graph, list(nnx.to_flat_state(state))

    def _copy(self, variables: State, conditions: Conditions) -> Any:
        """A copy with these variables, fresh randomness, and layers that report their calls."""
        (graph, template), filled = self._template, []
        for number, (path, old) in enumerate(template):
            like = _value(old)
            if isinstance(old, nnx.RngKey):
                new = jax.random.split(jax.random.fold_in(conditions.key, number), like.shape)
            else:
                try:
                    new = _at(variables, (_collection(old), *map(str, path)))
                except KeyError:  # Such as a stream's count, or averages that nothing reads.
                    new = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
            filled.append((path, old.replace(new) if isinstance(old, nnx.Variable) else new))
        module = nnx.merge(graph, nnx.from_flat_state(filled), copy=True)
        module.train() if conditions.training else module.eval()
        layer: Any
        for path, layer in list(nnx.iter_modules(module)):
            if callable(layer):
                for kind, name, function in _FAST_FORMS:
                    if isinstance(layer, kind) and getattr(layer, name) is getattr(jax.lax, name):
                        setattr(layer, name, function)
                layer.distmeta_path = tuple(map(str, path))
                object.__setattr__(layer, "__class__", _watched(layer.__class__))
        return module


def unbridged(bridge: nnx.bridge.ToLinen) -> NNX:
    """The module inside, whose layers the bridge would hide."""

    def make(key: jax.Array) -> nnx.Module:
        rngs = {} if bridge.skip_rng else {"rngs": nnx.Rngs(key)}
        return bridge.nnx_class(*bridge.args, **bridge.kwargs, **rngs)

    return NNX(make)


@functools.cache
def _watched(kind: Any) -> type:
    """NNX has no interceptors, so a subclass stands in for one."""

    @functools.wraps(kind.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _watcher.get()(self, functools.partial(kind.__call__, self), args, kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


def _collections(module: nnx.Module) -> State:
    """The module's variables as nested dicts, as linen has them."""
    flat = nnx.to_flat_state(nnx.state(module))
    return unflatten_dict({(_collection(x), *map(str, path)): _value(x) for path, x in flat})


def _collection(variable: Any) -> str:
    if isinstance(variable, Penalty) or type(variable).__name__ == "losses":
        return "losses"
    names = {
        nnx.Param: "params",
        nnx.BatchStat: "batch_stats",
        nnx.RngState: "rngs",
        nnx.Intermediate: "intermediates",
        _Features: "features",
    }
    return next((name for kind, name in names.items() if isinstance(variable, kind)), "state")


def _value(variable: Any) -> PyTree:
    return variable.get_value() if isinstance(variable, nnx.Variable) else variable


def _at(tree: dict, path: Path) -> PyTree:
    return functools.reduce(operator.getitem, path, tree)
