"""Small classifiers of many kinds, so that an optimizer cannot learn any one by heart."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from distmeta.core.checks import Count
from distmeta.core.episode import scaled
from distmeta.core.trees import PyTree
from distmeta.learners.optimizers.networks.network import new_layer
from distmeta.learners.optimizers.problems.classifier import check_labelled
from distmeta.learners.optimizers.problems.problem import Family, Problem


@dataclasses.dataclass(frozen=True)
class MLPs(Family):
    """The cross-entropy of an MLP on a new minibatch.

    Each problem has one hidden layer or two, ReLU or tanh, images that are centred or not, and a
    minibatch of between a quarter of `batch` and all of it.
    """

    width: Count = 32
    batch: Count = 64
    classes: Count = 10

    def __call__(self, key: jax.Array, data: PyTree) -> Problem:
        check_labelled("MLPs", data, self.classes)
        key, other = jax.random.split(key)
        is_deep, is_relu, is_centred = jax.random.bernoulli(key, shape=(3,))
        used = jnp.arange(self.batch) < self.batch / 4 ** jax.random.uniform(other)
        images = jnp.asarray(data.x).reshape(len(data.y), -1)
        centre = is_centred * scaled(images[:256]).mean(0)
        sizes = {"dense_0": (len(centre), self.width), "dense_1": (self.width, self.width)}
        sizes["head"] = self.width, self.classes

        def init(key: jax.Array) -> PyTree:
            keys = jax.random.split(key, len(sizes))
            return {name: new_layer(keys[i], *sizes[name]) for i, name in enumerate(sizes)}

        def hidden(layer: PyTree, x: jax.Array) -> jax.Array:
            x = x @ layer["kernel"] + layer["bias"]
            return jnp.where(is_relu, jax.nn.relu(x), jnp.tanh(x))

        def loss(params: PyTree, key: jax.Array) -> jax.Array:
            rows = jax.random.randint(key, (self.batch,), 0, len(data.y))
            x = hidden(params["dense_0"], scaled(images[rows]) - centre)
            x = jnp.where(is_deep, hidden(params["dense_1"], x), x)
            logits = x @ params["head"]["kernel"] + params["head"]["bias"]
            labels = jax.nn.one_hot(jnp.asarray(data.y)[rows], self.classes)
            return optax.softmax_cross_entropy(logits, labels).mean(where=used)

        return Problem(init, loss)

    def variants(self) -> Mapping[str, Family]:
        return {"wider": dataclasses.replace(self, width=2 * self.width)}
