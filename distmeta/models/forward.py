"""Runs any flax module, deciding from outside what its batch norm sees and where it stops."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.errors import InputError
from distmeta.kernels import stock_layers
from distmeta.learner import PyTree
from distmeta.models.conv_block import ConvBlock, Statistics
from distmeta.names import Path


@dataclasses.dataclass
class Pass:
    """What one run of a module gave, and what it met on the way."""

    outputs: Any = None
    variables: PyTree = None  # Those that it made or updated.
    norms: list[Path] = dataclasses.field(default_factory=list)
    layers: list[Path] = dataclasses.field(default_factory=list)
    head: nn.Module | None = None  # The layer that was left out.
    head_input: Any = None


def forward(
    module: nn.Module,
    variables: PyTree | None,
    x: jax.Array,
    key: jax.Array | None,
    statistics: Statistics,
    without: Path | None = None,
) -> Pass:
    """Runs the module on a batch.

    Args:
      variables: Its collections, or None to make them from `key`.
      key: For dropout, which is on only if there is one.
      without: The path of a last layer to leave out, so that the outputs are its inputs.
    """
    training = variables is not None and key is not None
    accepted = inspect.signature(module.__call__).parameters
    flags = dict.fromkeys(("train", "training", "is_training"), training)
    flags["deterministic"] = not training
    mode: dict[str, Any] = {name: value for name, value in flags.items() if name in accepted}
    found = Pass()

    def intercept(call: Callable, args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        found.layers.append(layer.path)
        if layer.path == without:
            found.head, found.head_input = layer.unbind()[0], args[0]
            return args[0]
        stock_layers.speed_up(layer)
        if isinstance(layer, nn.Dropout | nn.MultiHeadDotProductAttention):
            return _with_dropout(layer, call, args, kwargs, training)
        if isinstance(layer, ConvBlock | nn.BatchNorm):
            found.norms.append(layer.path)
            return _normalise(layer, call, args[0], kwargs.get("mask"), statistics, len(x))
        return call(*args, **kwargs)

    with nn.intercept_methods(intercept), stock_layers.fast_pooling():
        if variables is None:
            assert key is not None
            found.outputs, found.variables = module.init_with_output(key, x, **mode)
        else:
            rngs = {} if key is None else {"dropout": key}
            found.outputs, found.variables = module.apply(
                variables, x, rngs=rngs, mutable="batch_stats", **mode
            )
    _check(module, found)
    return found


def _with_dropout(
    layer: nn.Module, call: Callable, args: tuple, kwargs: dict[str, Any], training: bool
) -> jax.Array:
    """It is off outside training, and on in training unless the model says otherwise."""
    is_plain = isinstance(layer, nn.Dropout)
    if not training:
        if is_plain:
            return args[0]
        object.__setattr__(layer, "dropout_rate", 0.0)
    elif layer.deterministic is None and not (is_plain and len(args) > 1):
        kwargs = {"deterministic": False} | kwargs
    return call(*args, **kwargs)


def _normalise(
    layer: nn.Module,
    call: Callable,
    x: jax.Array,
    mask: jax.Array | None,
    statistics: Statistics,
    examples: int,
) -> jax.Array:
    # A model may have merged other axes, such as time, into the leading one.
    rows, remainder = divmod(len(x) * (statistics.rows or examples), examples)
    if remainder:
        raise InputError(f"The input of {layer.name} must have the examples on its first axis.")
    if isinstance(layer, ConvBlock):
        return call(x, statistics._replace(rows=rows))
    if rows < len(x):
        first = jnp.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)) < rows
        mask = first if mask is None else first & mask
    # Flax refuses a mode that is given both to the constructor and to the call.
    object.__setattr__(layer, "use_running_average", None)
    return call(x, use_running_average=statistics.running == "read", mask=mask)


def _check(module: nn.Module, found: Pass) -> None:
    name = type(module).__name__
    if others := found.variables.keys() - {"params", "batch_stats"}:
        raise InputError(
            f"{name} keeps variables in {sorted(others)}. Only parameters and flax's batch norm "
            "are supported."
        )
    if not isinstance(found.outputs, jax.Array):
        raise InputError(
            f"{name} must return one array, but returns a {type(found.outputs).__name__}."
        )
    if found.head is not None and found.outputs is not found.head_input:
        raise InputError(
            f"{name} computes more after its head. Return the head's output as it is, and move "
            "what follows, such as a softmax, into the head or the loss."
        )
