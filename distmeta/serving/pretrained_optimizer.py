"""Celo2 as an optax optimizer, with distmeta's weights, the authors' or your own."""

import dataclasses
import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jax
import numpy as np
import optax
from flax import serialization

from distmeta.core.checks import Rate, checked
from distmeta.core.errors import InputError
from distmeta.core.named_arrays import unflatten
from distmeta.core.trees import PyTree, by_path
from distmeta.learners.optimizers.networks.celo import Celo2
from distmeta.learners.optimizers.networks.described import rebuilt
from distmeta.optimizers.matrices import EMBEDDINGS
from distmeta.serving.optimizer import read_optimizer, transformation
from distmeta.storage.files import resolve

SHIPPED = resources.files(__package__) / "pretrained_optimizer.json"

_AS_PUBLISHED = Celo2(adam_factor=20.0, scale_free=False, mirrored=False)
_PUBLISHED_PARTS = 14  # Of the first layer's kernel, one for each kind of feature.


@checked
def pretrained_optimizer(
    learning_rate: Rate | jax.Array | optax.Schedule,
    weight_decay: Rate | jax.Array = 0.0,
    weights: str | os.PathLike | None = None,
    embeddings: Sequence[str] = EMBEDDINGS,
) -> optax.GradientTransformation:
    """A meta-trained optimizer for any pytree of floats. Its `update` needs the parameters.

    Args:
      learning_rate: The root mean square of a matrix's step.
      weight_decay: Each step shrinks every parameter by this times the rate, as in `optax.adamw`.
      weights: An export or run directory of `mnist_celo`, or the `theta.state` that Celo2's authors
        publish. By default, those that come with distmeta.
      embeddings: Patterns of the names of look-up tables. Like vectors, they take Adam's step.
    """
    network, arrays = _shipped() if weights is None else _read(weights)
    network = dataclasses.replace(network, rate=1.0, embeddings=tuple(embeddings))
    return optax.chain(
        transformation(network, arrays),
        optax.add_decayed_weights(-weight_decay),
        optax.scale_by_learning_rate(learning_rate, flip_sign=False),
    )


def _shipped() -> tuple[Celo2, PyTree]:
    found = json.loads(SHIPPED.read_bytes())
    network = rebuilt(found["network"])
    arrays = {name: np.array(x, np.float32) for name, x in found["weights"].items()}
    return network, unflatten(arrays, network.weight_shapes())


def _read(path: str | os.PathLike) -> tuple[Celo2, PyTree]:
    if not resolve(path).is_dir():
        return _AS_PUBLISHED, _published(Path(path).expanduser())
    network, weights = read_optimizer(path)
    if not isinstance(network, Celo2):
        raise InputError(f"{path} holds no Celo2. Open it with distmeta.load_optimizer.")
    return network, weights


def _published(path: Path) -> PyTree:
    """Of the file's three outputs, the rule uses only the first."""
    try:
        tree = serialization.msgpack_restore(path.read_bytes())
        found = {name[-1]: np.asarray(x, np.float32) for name, x in by_path(tree).items()}
        first = np.vstack([found[f"w0__{i}"] for i in range(_PUBLISHED_PARTS)])
        arrays = {"dense_0.kernel": first, "dense_0.bias": found["b0"]}
        arrays |= {"dense_1.kernel": found["w1"], "dense_1.bias": found["b1"]}
        arrays |= {"head.kernel": found["w2"][:, :1], "head.bias": found["b2"][:1]}
        weights = unflatten(arrays, _AS_PUBLISHED.weight_shapes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, InputError):
        weights = None
    if weights is None or not all(np.isfinite(x).all() for x in jax.tree.leaves(weights)):
        raise InputError(f"{path} is not a whole theta.state of Celo2, with layers 30-8-8-3.")
    return weights
