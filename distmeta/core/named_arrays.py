"""A pytree as arrays by name, which is how checkpoints and exports hold it."""

import hashlib
import json
from typing import Any

import jax
import numpy as np

from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree


def named_arrays(tree: PyTree, prefix: str = "") -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {prefix + jax.tree_util.keystr(p, simple=True, separator="."): x for p, x in leaves}
    if len(named) < len(leaves):
        raise InputError("Two arrays of the state have the same dotted path. Rename one.")
    return named


def sha256(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def unflatten(arrays: dict[str, np.ndarray], like: PyTree, prefix: str = "") -> PyTree:
    """The arrays whose names start with `prefix`, in the structure of `like`."""
    targets = named_arrays(like, prefix)
    found = {name: x for name, x in arrays.items() if name.startswith(prefix)}
    found |= {name: np.zeros(x.shape, x.dtype) for name, x in targets.items() if not x.size}

    def describe(x: Any) -> str:
        return "nothing" if x is None else f"{x.dtype.name}{list(x.shape)}"

    pairs = {n: (describe(found.get(n)), describe(targets.get(n))) for n in {**found, **targets}}
    if wrong := [f"\n  {n}: saved {a}, now {b}" for n, (a, b) in sorted(pairs.items()) if a != b]:
        raise InputError(
            "The checkpoint does not fit this model or optimizer. Settings that shape the weights, "
            f"such as WAYS and FILTERS, must be as in training. "
            f"Arrays that differ ({len(wrong)}):{''.join(wrong[:5])}"
        )
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in targets])
