"""What targets are to a model's outputs: classes, yes-or-no labels or values."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from distmeta.core.trees import PyTree

Kind = Literal["classes", "binary", "values"]


def is_whole(y: PyTree) -> bool:
    """Whether it is one array of whole numbers."""
    return hasattr(y, "dtype") and bool(jnp.issubdtype(y.dtype, jnp.integer))


def has_ways(y: PyTree) -> bool:
    """Whether each example has one class, so that a head can be built for the episode's classes."""
    return is_whole(y) and y.ndim == 1


def kind_of(outputs: PyTree, y: PyTree) -> Kind | None:
    """What an array of targets is, by the shapes after the first axis. None if they do not fit."""
    if not (hasattr(outputs, "shape") and hasattr(y, "shape")) or not outputs.shape:
        return None
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in (outputs, y)):
        return None
    if math.prod(outputs.shape[1:]) == math.prod(y.shape[1:]):
        return "binary" if is_whole(y) else "values"
    are_logits = is_whole(y) and outputs.ndim == y.ndim + 1 and outputs.shape[1:-1] == y.shape[1:]
    return "classes" if are_logits else None


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves by the prefix of their metrics and columns, such as "depth_". An array has ""."""
    return {
        "".join(f"{jax.tree_util.keystr((key,), simple=True)}_" for key in path): x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def pairs(outputs: PyTree, y: PyTree) -> dict[str, tuple[Any, Any]]:
    """Each array of outputs with the targets of the same name, if all of both have a partner."""
    outputs, y = named_leaves(outputs), named_leaves(y)
    return {name: (outputs[name], y[name]) for name in y} if outputs.keys() == y.keys() else {}
