"""Picks the adapter that turns a user's model into a `Model`."""

import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flax import linen as nn

from distmeta.core.errors import InputError
from distmeta.models.functions import Functions
from distmeta.models.linen import Linen
from distmeta.models.model import Model

if TYPE_CHECKING:
    from flax import nnx

    Module = nn.Module | nnx.Module | tuple[Callable, ...]
else:
    Module = Any  # NNX is slow to import, and `as_model` has a better message than a type check.


def as_model(module: Any) -> Model:
    if "flax.nnx" in sys.modules:  # Otherwise the module cannot be one of NNX.
        from flax import nnx

        from distmeta.models.nnx import NNX, unbridged

        if isinstance(module, nnx.bridge.ToLinen):
            return unbridged(module)
        if isinstance(module, nnx.Module):
            return NNX(lambda key: module)
    if isinstance(module, nn.Module):
        return Linen(module)
    if isinstance(module, tuple | list) and len(module) in (2, 3) and all(map(callable, module)):
        return Functions(*module)
    hint = (
        " Call it, by adding ()." if inspect.isclass(module) or inspect.isfunction(module) else ""
    )
    raise InputError(
        "A model must be a linen module, an NNX module or a pair of functions (init, apply), but "
        f"is {module!r:.200}.{hint}"
    )
