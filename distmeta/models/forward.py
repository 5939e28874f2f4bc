"""Runs any flax module on one task's examples, deciding which of them batch norm may see."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.errors import InputError
from distmeta.learner import PyTree
from distmeta.models.conv4 import ConvBlock


def initial_params(model: nn.Module, key: jax.Array, x: jax.Array) -> PyTree:
    """Random weights for inputs like `x`."""
    with nn.intercept_methods(_interceptor(len(x), len(x), training=False)):
        variables = model.init(key, _scaled(x), **_mode(model, training=False))
    if others := variables.keys() - {"params", "batch_stats"}:
        raise InputError(
            f"{type(model).__name__} keeps variables in {sorted(others)}. Only parameters and "
            "flax's batch norm are supported."
        )
    return variables["params"]


def forward(
    model: nn.Module,
    params: PyTree,
    x: jax.Array,
    dropout_key: jax.Array | None = None,
    support_x: jax.Array | None = None,
) -> jax.Array:
    """The model's outputs for `x`, with dropout on only if there is a key for it.

    Batch norm takes its statistics from `support_x`, run through the same weights, so that no row
    of `x` affects another. Without `support_x` it takes them from `x`.
    """
    training = dropout_key is not None
    normalises = False

    def run(inputs: jax.Array, reference: int) -> jax.Array:
        def found() -> None:
            nonlocal normalises
            normalises = True

        with nn.intercept_methods(_interceptor(len(inputs), reference, training, found)):
            return model.apply(
                {"params": params},
                inputs,
                rngs={"dropout": dropout_key} if dropout_key is not None else {},
                mutable="batch_stats",  # Running averages are never read, and are dropped here.
                **_mode(model, training),
            )[0]

    x = _scaled(x)
    outputs = run(x, len(x))
    if not isinstance(outputs, jax.Array):
        raise InputError(
            f"The model must return one array, but returns a {type(outputs).__name__}."
        )
    if support_x is None or not normalises:
        return outputs
    # The first pass only showed that the model has batch norm. The compiler drops it.
    return run(jnp.concatenate([_scaled(support_x), x]), len(support_x))[len(support_x) :]


def _scaled(x: jax.Array) -> jax.Array:
    """Images travel to the device as bytes."""
    return jnp.asarray(x) / 255 if x.dtype == jnp.uint8 else jnp.asarray(x)


def _mode(model: nn.Module, training: bool) -> dict[str, Any]:
    accepted = inspect.signature(model.__call__).parameters
    flags = {"train": training, "training": training, "deterministic": not training}
    return {name: value for name, value in flags.items() if name in accepted}


def _interceptor(
    examples: int, reference: int, training: bool, found: Callable[[], None] = lambda: None
) -> nn.module.Interceptor:
    def intercept(call: Callable, args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        layer = context.module if context.method_name == "__call__" else None
        if isinstance(layer, nn.Dropout) and not training:
            return args[0]
        if not isinstance(layer, ConvBlock | nn.BatchNorm):
            return call(*args, **kwargs)
        found()
        x = args[0]
        # A model may have merged other axes, such as time, into the leading one.
        rows, remainder = divmod(len(x) * reference, examples)
        if remainder:
            raise InputError(f"The input of {layer.name} must have the examples on its first axis.")
        if isinstance(layer, ConvBlock):
            return call(x, rows)
        mask = jnp.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)) < rows
        if kwargs.get("mask") is not None:
            mask &= kwargs["mask"]
        # Flax refuses a mode that is given both to the constructor and to the call.
        object.__setattr__(layer, "use_running_average", None)
        return call(x, use_running_average=False, mask=mask)

    return intercept
