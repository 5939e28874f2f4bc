"""Training a small network on labelled images."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from distmeta.core.checks import Count, Positive
from distmeta.core.episode import scaled
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree
from distmeta.data.problem_data import Labelled
from distmeta.kernels.convolution import centred, convolve
from distmeta.kernels.pooling import max_pool
from distmeta.learners.optimizers.problems.problem import Family, Problem


@dataclasses.dataclass(frozen=True)
class Classifier(Family):
    """The cross-entropy of an MLP or a convnet on a new minibatch.

    Its layers are `conv_i` (a convolution, batch norm and 2x2 pooling) for each of `filters`,
    `dense_i` for each of `hidden`, and `head`.

    Attributes:
      deviation: Of the normal distribution that the parameters start from.
    """

    hidden: Sequence[Count] = (20,)
    filters: Sequence[Count] = ()
    kernel: Literal[1, 3, 5, 7] = 5
    activation: Literal["sigmoid", "relu", "tanh", "elu", "gelu"] = "sigmoid"
    batch: Count = 128
    deviation: Positive = 0.01
    classes: Count = 10

    def __call__(self, key: jax.Array, data: PyTree) -> Problem:
        check_labelled("Classifier", data, self.classes)
        shapes, activation = self._shapes(data.x.shape[1:]), getattr(jax.nn, self.activation)

        def init(key: jax.Array) -> PyTree:
            return optax.tree.scale(self.deviation, optax.tree.random_like(key, shapes))

        def loss(params: PyTree, key: jax.Array) -> jax.Array:
            rows = jax.random.randint(key, (self.batch,), 0, len(data.y))
            x = scaled(jnp.asarray(data.x)[rows])
            for i in range(len(self.filters)):
                layer = params[f"conv_{i}"]
                x = jax.nn.standardize(
                    convolve(x, layer["kernel"], centred(self.kernel)), (0, 1, 2)
                )
                x = max_pool(activation(x * (1 + layer["gain"]) + layer["bias"]))
            x = x.reshape(self.batch, -1)
            for i in range(len(self.hidden)):
                x = activation(x @ params[f"dense_{i}"]["kernel"] + params[f"dense_{i}"]["bias"])
            logits = x @ params["head"]["kernel"] + params["head"]["bias"]
            labels = jax.nn.one_hot(jnp.asarray(data.y)[rows], self.classes)
            return optax.softmax_cross_entropy(logits, labels).mean()

        return Problem(init, loss)

    def variants(self) -> Mapping[str, Family]:
        hidden, filters = (tuple(2 * n for n in sizes) for sizes in (self.hidden, self.filters))
        other: Literal["relu", "sigmoid"] = "sigmoid" if self.activation == "relu" else "relu"
        changed = {
            "wider": dataclasses.replace(self, hidden=hidden, filters=filters),
            "deeper": dataclasses.replace(self, hidden=(*self.hidden, *self.hidden[-1:])),
            other: dataclasses.replace(self, activation=other),
        }
        if not (self.hidden or self.filters):  # A linear model has none of these.
            return {}
        return {name: each for name, each in changed.items() if self.hidden or name != "deeper"}

    def _shapes(self, image: tuple[int, ...]) -> PyTree:
        def layer(*kernel: int, vectors: Sequence[str] = ("bias",)) -> PyTree:
            sizes = {"kernel": kernel} | dict.fromkeys(vectors, kernel[-1:])
            return {name: jnp.zeros(size) for name, size in sizes.items()}

        layers, pooled = {}, 2 ** len(self.filters)
        if self.filters:
            if len(image) != 3 or min(image[:2]) < pooled:
                raise InputError(
                    f"{len(self.filters)} convolutions need [height, width, channels] images of "
                    f"{pooled} pixels a side or more, but these are {list(image)}."
                )
            for i, sizes in enumerate(itertools.pairwise([image[2], *self.filters])):
                layers[f"conv_{i}"] = layer(*[self.kernel] * 2, *sizes, vectors=("gain", "bias"))
            image = image[0] // pooled, image[1] // pooled, self.filters[-1]
        widths = [math.prod(image), *self.hidden]
        layers |= {f"dense_{i}": layer(*pair) for i, pair in enumerate(itertools.pairwise(widths))}
        return layers | {"head": layer(widths[-1], self.classes)}


def check_labelled(family: str, data: PyTree, classes: int) -> None:
    if not isinstance(data, Labelled):
        raise InputError(f"{family} needs labelled images. Add data/mnist.gin or data/glyphs.gin.")
    labels = np.zeros(1) if isinstance(data.y, jax.core.Tracer) else np.asarray(data.y)
    if not 0 <= labels.min() <= labels.max() < classes:
        raise InputError(
            f"{family}.classes is {classes}, but the data has labels from {labels.min()} to "
            f"{labels.max()}."
        )
