"""Turns a model's outputs into the columns of its answers."""

import jax
import numpy as np
import polars as pl
from scipy.special import expit

from distmeta.core.errors import InputError
from distmeta.core.targets import kind_of, named_leaves
from distmeta.core.trees import PyTree, described_shapes


def class_columns(outputs: PyTree, classes: np.ndarray) -> pl.DataFrame:
    """One of the named classes for each example, and its probability."""
    matrices = [x for x in jax.tree.leaves(outputs) if x[0].size == 1 or x.ndim == 2]
    if len(matrices) != 1:
        raise InputError(
            f"Cannot tell the logits among the model's outputs, {described_shapes(outputs)}. Read "
            "them with learner.adapt and learner.predict."
        )
    logits = matrices[0].reshape(len(matrices[0]), -1)
    if logits.shape[1] == 1:
        if len(classes) != 2:
            raise InputError(f"A model with one logit tells two classes apart, not {len(classes)}.")
        logits = np.pad(logits, ((0, 0), (1, 0)))
    labels, probabilities = _likeliest(logits[:, : len(classes)])  # A head may have some to spare.
    return pl.DataFrame({"label": pl.Series(classes)[labels], "probability": probabilities})


def target_columns(outputs: PyTree, y: PyTree = None, own_loss: bool = False) -> pl.DataFrame:
    """Answers like the targets `y`: a column for each value, or two for each token or label."""
    arrays, targets = {}, named_leaves(y)
    for name, x in named_leaves(outputs).items():
        kind = kind_of(x, targets.get(name))
        if kind == "classes":
            arrays[f"{name}label"], arrays[f"{name}probability"] = _likeliest(x)
        elif kind == "binary" and not own_loss:
            arrays[f"{name}label"] = (x > 0).astype(int)
            arrays[f"{name}yes_probability"] = expit(x.astype(float))
        else:
            arrays[f"{name}prediction"] = x.astype(float)
    return pl.DataFrame([column for name, x in arrays.items() for column in _spread(name, x)])


def _likeliest(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logits = logits.astype(float)
    return logits.argmax(-1), 1 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1)


def _spread(name: str, x: np.ndarray) -> list[pl.Series]:
    columns = x.reshape(len(x), -1).T
    return [pl.Series(name + f"_{i}" * (len(columns) > 1), each) for i, each in enumerate(columns)]
