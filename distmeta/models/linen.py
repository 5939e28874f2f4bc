"""Runs any linen module as a `Model`, deciding from outside what its dropout and batch norm do."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from distmeta.core.addresses import tag
from distmeta.core.episode import count
from distmeta.core.trees import Path, PyTree, by_path
from distmeta.kernels import stock_layers
from distmeta.models import flax_internals
from distmeta.models.architectures.conv_block import ConvBlock
from distmeta.models.flax_internals import MissingStream, with_fields
from distmeta.models.model import Conditions, Pass, State, arguments, check_no_lost_penalty

_FEATURES = "head_input"  # A collection, as only variables find their way out of `nn.remat`.
_FAST_FORMS = (
    (nn.Conv, "conv_general_dilated", stock_layers.convolve_like_lax),
    (nn.Dense, "dot_general", stock_layers.multiply_like_lax),
)
_REMEDY = 'Add a penalty with self.sow("losses", name, value).'


@dataclasses.dataclass(frozen=True)
class Linen:
    module: nn.Module

    def init(self, x: PyTree, conditions: Conditions) -> Pass:
        return self._pass(None, x, conditions, {"params": conditions.key})

    def run(self, params: PyTree, state: State, x: PyTree, conditions: Conditions) -> Pass:
        streams = {"dropout": conditions.key} if conditions.training else {}
        while True:
            try:
                return self._pass({**state, "params": params}, x, conditions, streams)
            except MissingStream as missing:
                (name,) = missing.args
                streams[name] = jax.random.fold_in(conditions.key, tag(name))

    def _pass(self, variables: PyTree, x: PyTree, conditions: Conditions, rngs: dict) -> Pass:
        watcher = _Watcher(conditions, count(x), variables, rngs)
        x, named = arguments(self.module.__call__, x, conditions)
        with nn.intercept_methods(watcher), flax_internals.pooling_by(stock_layers.pool_like_flax):
            if variables is None:
                outputs, made = self.module.init_with_output(rngs, x, mutable=True, **named)
            else:
                mutable = nn.DenyList("params")
                outputs, made = self.module.apply(variables, x, rngs=rngs, mutable=mutable, **named)
        state, found = dict(made), watcher.found
        found.outputs, found.params = outputs, state.pop("params", None if variables else {})
        found.penalties = jax.tree.leaves(state.pop("losses", ()))
        found.head = found.head if outputs is watcher.head_output else None
        if captured := state.pop(_FEATURES, None):
            for name in (*conditions.head, "x"):  # type: ignore[misc]
                captured = captured[name]
            (found.features,) = captured
        check_no_lost_penalty(state, _REMEDY)
        state.pop("intermediates", None)
        found.state = state
        return found


@dataclasses.dataclass
class _Watcher:
    """The interceptor of one pass."""

    conditions: Conditions
    examples: int
    variables: PyTree
    streams: dict[str, jax.Array]
    found: Pass = dataclasses.field(default_factory=Pass)
    open: list[Path] = dataclasses.field(default_factory=list)  # The layers that are being called.
    trace: Any = dataclasses.field(default_factory=flax_internals.current_trace)
    head_output: Any = None
    copy: nn.Module | None = None  # The layer that is standing in for the one that was called.

    def __call__(self, call: Callable, args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        layer = context.module
        if self.variables is not None:
            flax_internals.watch_streams(layer, self.streams, self.conditions.training)
        if context.method_name != "__call__" or layer is self.copy:
            return call(*args, **kwargs)
        # A subclass or a transform may call its own layer again, which is still one call.
        is_new = layer.path not in self.open
        self.found.layers += [layer.path] * is_new
        if is_head := is_new and layer.path == self.conditions.head:
            features = (*args, *kwargs.values())[0]
            if flax_internals.current_trace() == self.trace:
                self.found.features = features
            else:
                layer.sow(_FEATURES, "x", (features,), reduce_fn=lambda _, last: last)
        self.open.append(layer.path)
        outputs = self._called(layer, call, args, kwargs)
        self.open.pop()
        if is_head and len(args) + len(kwargs) == 1 and self._has_its_own_weights(layer):
            self.found.head, self.head_output = layer.unbind()[0], outputs
        return outputs

    def _called(self, layer: nn.Module, call: Callable, args: tuple, kwargs: dict) -> Any:
        fields: dict[str, Any] = {
            name: function
            for kind, name, function in _FAST_FORMS
            # A layer that has a function of the user's is left alone.
            if isinstance(layer, kind)
            and not (getattr(layer, name) or getattr(layer, f"{name}_cls"))
        }
        if isinstance(layer, nn.Dropout | nn.MultiHeadDotProductAttention):
            is_plain = isinstance(layer, nn.Dropout)
            if not self.conditions.training:
                if is_plain:
                    return args[0] if args else kwargs["inputs"]
                fields = {"dropout_rate": 0.0}
            elif layer.deterministic is None and not (is_plain and len(args) > 1):
                kwargs = {"deterministic": False} | kwargs
        if isinstance(layer, ConvBlock | nn.BatchNorm):
            self.found.norms.append(layer.path)
            x = args[0] if args else kwargs["x"]
            statistics = self.conditions.statistics.for_input(x, self.examples, layer.path)
            if isinstance(layer, ConvBlock):
                return call(x, statistics)
            # Flax refuses a mode that is given both to the constructor and to the call.
            fields = {"use_running_average": statistics.running == "read"}
            args, kwargs = (x,), {"mask": statistics.mask(x, kwargs.get("mask"))}
        if not fields:
            return call(*args, **kwargs)
        outer, self.copy = self.copy, with_fields(layer, **fields)
        try:
            return self.copy(*args, **kwargs)
        finally:
            self.copy = outer

    def _has_its_own_weights(self, layer: nn.Module) -> bool:
        """False where a wrapper, such as `nn.WeightNorm`, has changed them on their way."""
        if self.variables is None:
            return False
        given = by_path(self.variables["params"])
        seen = by_path(layer.variables.get("params", {})).items()
        return all(x is given.get((*layer.path, *path)) for path, x in seen)
