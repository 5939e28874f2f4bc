"""Ten made-up characters in unsteady handwriting: a stand-in for MNIST that needs no download."""

from typing import Any

import numpy as np

from distmeta.core.addresses import first_step
from distmeta.core.checks import Count, Seed, checked
from distmeta.core.source import Source
from distmeta.data.problem_data import Labelled, problem_data

_CLASSES, _STROKES = 10, 4


@checked
def glyphs(image_size: Count = 8, examples: Count = 5000, seed: Seed = 0) -> Source:
    """A character is a line through five points, each of which moves from example to example.

    Args:
      examples: In each split.
    """

    def uniform(split: str, count: int, name: str, *shape: int) -> np.ndarray:
        return first_step(seed, split, np.arange(count)).uniform(name, *shape) - 0.5

    characters = 0.7 * uniform("characters", _CLASSES, "points", _STROKES + 1, 2)
    labels = np.arange(examples) % _CLASSES

    def drawn(split: str) -> Labelled:
        points = characters[labels] + 0.25 * uniform(split, examples, "shake", _STROKES + 1, 2)
        points += 0.2 * uniform(split, examples, "shift", 1, 2)
        images = np.round(255 * inked(points @ [1, 1j], image_size))[..., None]
        return Labelled(images.astype(np.uint8), labels.astype(np.uint8))

    return problem_data(drawn("train"), drawn("val"), drawn("test"), name="glyphs", seed=seed)


def inked(points: Any, size: int, width: Any = 0.08) -> Any:
    """Lines through `[..., points]`, complex numbers around 0, as `[..., size, size]`."""
    xp, axis = points.__array_namespace__(), (np.arange(size) + 0.5) / size - 0.5
    pixels, distance = axis + 1j * axis[:, None], np.inf
    for i in range(points.shape[-1] - 1):
        start, end = points[..., i, None, None], points[..., i + 1, None, None]
        along = ((pixels - start) / (end - start)).real.clip(0, 1)
        distance = xp.minimum(distance, abs(pixels - start - along * (end - start)))
    return xp.exp(-((distance / width) ** 2))
