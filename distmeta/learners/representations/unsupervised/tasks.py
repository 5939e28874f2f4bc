"""The distributions that the rule learns from, drawn on the device."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.checks import Count, Rate, check_fields
from distmeta.core.episode import scaled
from distmeta.core.errors import InputError
from distmeta.data.problem_data import Labelled
from distmeta.gradients.solvers.ridge import unbatched


class Task(NamedTuple):
    unlabelled: Callable[[jax.Array, int], jax.Array]  # `(key, count) -> [count, inputs]`
    # `(key, shots) -> [2, classes, shots, inputs]`: one batch to fit a probe, and one to score it.
    labelled: Callable[[jax.Array, int], jax.Array]


@dataclasses.dataclass(frozen=True)
class GaussianMixture:
    """Classes in a few latent dimensions, at a random angle among many, under noise in all.

    Attributes:
      spread: The deviation within a class. That of the classes' centres is 1.
      noise: The deviation that is added to every input.
    """

    classes: Count = 5
    latent: Count = 4
    inputs: Count = 64
    spread: Rate = 0.25
    noise: Rate = 0.35

    def __post_init__(self) -> None:
        check_fields(self)

    def __call__(self, key: jax.Array) -> Task:
        normal = jax.random.normal(key, (self.classes + max(self.inputs, self.latent), self.latent))
        axes = unbatched(lambda x: jnp.linalg.qr(x)[0])(normal[self.classes :])[: self.inputs]

        def examples(key: jax.Array, labels: jax.Array) -> jax.Array:
            noise = jax.random.normal(key, (*labels.shape, self.latent + self.inputs))
            latent = normal[labels] + self.spread * noise[..., : self.latent]
            return latent @ axes.T + self.noise * noise[..., self.latent :]

        def unlabelled(key: jax.Array, count: int) -> jax.Array:
            key, other = jax.random.split(key)
            return examples(key, jax.random.randint(other, (count,), 0, self.classes))

        return Task(unlabelled, lambda key, n: examples(key, jnp.indices((2, self.classes, n))[1]))


def images(key: jax.Array, data: Labelled, classes: int) -> Task:
    """A task of pixel-permuted images: half for the rule, and a quarter for each labelled batch."""
    x, half = jnp.asarray(data.x).reshape(len(data.x), -1), len(data.y) // 2
    order = jax.random.permutation(key, x.shape[1])

    def pixels(rows: jax.Array) -> jax.Array:
        return scaled(x[rows][..., order])

    def labelled(key: jax.Array, shots: int) -> jax.Array:
        labels = _quarters(data.y)
        own = labels == jnp.arange(classes)[:, None]
        draws = jnp.where(own, jax.random.uniform(key, labels.shape), -1)
        starts = half + half // 2 * jnp.arange(2)[:, None, None]
        return pixels(starts + jax.lax.top_k(draws, shots)[1])

    return Task(lambda key, count: pixels(jax.random.randint(key, (count,), 0, half)), labelled)


def check_images(labels: np.ndarray, classes: int, shots: int) -> None:
    if (fewest := (_quarters(labels) == np.arange(classes)[:, None]).sum(-1).min()) < shots:
        raise InputError(
            f"Each of the last two quarters of a split needs {shots} images of each of {classes} "
            f"classes, but one has {fewest}. Shuffle the data, or lower SHOTS or image_classes."
        )


def _quarters(labels: Any) -> Any:
    """The last two, as `[2, 1, examples]`."""
    half = len(labels) // 2
    return labels[half : half + half // 2 * 2].reshape(2, 1, -1)
