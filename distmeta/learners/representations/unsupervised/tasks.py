"""The distributions that the rule learns from, drawn on the device."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.checks import Count, Rate, check_fields
from distmeta.core.episode import scaled
from distmeta.core.errors import InputError
from distmeta.data.problem_data import Labelled
from distmeta.data.synthetic.glyphs import inked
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

        return _of_classes(examples, self.classes)


@dataclasses.dataclass(frozen=True)
class Alphabets:
    """New characters for each task, in a hand of its own, and with their pixels permuted.

    A character is a line through five points. An example moves each, and is turned and shifted.

    Attributes:
      shake: The most that a task's points can deviate, as a share of the image's side.
      noise: And the most that can be added to its pixels.
    """

    classes: Count = 10
    image_size: Count = 10
    shake: Rate = 0.1
    noise: Rate = 0.1

    def __post_init__(self) -> None:
        check_fields(self)

    def __call__(self, key: jax.Array) -> Task:
        keys = jax.random.split(key, 3)
        x, y = jax.random.uniform(keys[0], (2, self.classes, 5), float, -0.35, 0.35)
        shake, noise, width = jax.random.uniform(keys[1], (3,), float, 0.5, 1)
        order = jax.random.permutation(keys[2], self.image_size**2)

        def examples(key: jax.Array, labels: jax.Array) -> jax.Array:
            key, other = jax.random.split(key)
            moves = self.shake * shake * jax.random.normal(key, (2, *labels.shape, 7))
            moves = moves[0] + 1j * moves[1]
            points = ((x + 1j * y)[labels] + moves[..., 2:]) * jnp.exp(2 * moves[..., :1])
            images = inked(points + moves[..., 1:2] / 2, self.image_size, 0.1 * width)
            pixels = jax.lax.collapse(images, -2)[..., order]
            return pixels + self.noise * noise * jax.random.normal(other, pixels.shape)

        return _of_classes(examples, self.classes)


@dataclasses.dataclass(frozen=True)
class Trainee:
    """A network with these hidden layers, which the rule trains on such tasks."""

    tasks: Callable[[jax.Array], Task]
    widths: Sequence[Count]

    def __post_init__(self) -> None:
        check_fields(self)


def _of_classes(examples: Callable[[jax.Array, jax.Array], jax.Array], classes: int) -> Task:
    def unlabelled(key: jax.Array, count: int) -> jax.Array:
        key, other = jax.random.split(key)
        return examples(key, jax.random.randint(other, (count,), 0, classes))

    return Task(unlabelled, lambda key, shots: examples(key, jnp.indices((2, classes, shots))[1]))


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
