"""An episode's structure, shapes and types: checked before training, and saved with a run."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from distmeta.core.episode import (
    UNPADDED,
    Episode,
    Examples,
    Sequences,
    is_mask,
    queries_of,
    support_of,
)
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree, described_shapes


def check_episode(task: Episode) -> None:
    check_examples_match("support", support_of(task))
    check_examples_match("query", queries_of(task))


def check_examples_match(name: str, examples: Examples) -> None:
    """Refuses inputs, targets and masks that do not belong to the same examples."""
    x, y, mask = examples
    rows = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(examples)}
    if len(rows) != 1 or () in rows:
        masks = f", with the mask {described_shapes(mask)}" * is_mask(mask)
        raise InputError(
            f"Give one target for each example of the {name} set. The inputs are "
            f"{described_shapes(x)} and the targets {described_shapes(y)}{masks}."
        )
    if is_mask(mask) and not (
        getattr(mask, "dtype", None) == np.bool_
        and all(leaf.shape[: mask.ndim] == mask.shape for leaf in jax.tree.leaves(y))
    ):
        raise InputError(
            f"{name}_mask must be one array of booleans with the first axes of the targets, "
            f"{described_shapes(y)}, but is {described_shapes(mask)}."
        )


def episode_record(task: Episode) -> dict[str, Any]:
    """The episode's shapes as plain values for JSON. It holds none of the examples."""
    parts = {name: _written(x) for name, x in task._asdict().items() if jax.tree.leaves(x)}
    if task.support_mask is None:  # Unlike `UNPADDED`, it lets negative labels mark padding.
        parts["support_mask"] = None
    return {"episode": parts, "class_count": int(task.class_count or 0)}


def blank_episode(record: Mapping[str, Any]) -> Episode:
    """One like those of training, for which a learner makes meta-parameters of the same shapes."""
    parts = {"support_mask": UNPADDED, "query_mask": UNPADDED}
    parts |= {name: _blank(written) for name, written in record["episode"].items()}
    return Episode(**parts)._replace(class_count=np.int32(record["class_count"]))


def _written(tree: PyTree) -> Any:
    """An array is `[dtype, shape]`, and any other node names its kind and holds its parts."""
    if tree is None or hasattr(tree, "shape"):
        return None if tree is None else [tree.dtype.name, tree.shape]
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    parts = [[getattr(key, "key", str(key).strip(".")), _written(x)] for (key,), x in children]
    return {"kind": "dict" if isinstance(tree, Mapping) else type(tree).__name__, "parts": parts}


def _blank(written: Any) -> PyTree:
    if not isinstance(written, dict):
        return written and np.zeros(written[1], written[0])
    parts = {name: _blank(part) for name, part in written["parts"]}
    if (kind := written["kind"]) in ("dict", "list", "tuple"):
        return {"dict": parts, "list": list(parts.values()), "tuple": tuple(parts.values())}[kind]
    # The user's class cannot be imported by its name, but one with the same fields will do.
    named: Any = Sequences if kind == "Sequences" else collections.namedtuple(kind, parts)
    return named(**parts)
