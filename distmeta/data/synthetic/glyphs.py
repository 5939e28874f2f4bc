"""Ten made-up characters in unsteady handwriting: a stand-in for MNIST that needs no download."""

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
        return Labelled(_inked(points @ [1, 1j], image_size), labels.astype(np.uint8))

    return problem_data(drawn("train"), drawn("val"), drawn("test"), name="glyphs", seed=seed)


def _inked(points: np.ndarray, size: int) -> np.ndarray:
    """`[lines, points]`, as complex numbers around 0, drawn as `[lines, size, size, 1]`."""
    axis = (np.arange(size) + 0.5) / size - 0.5
    pixels, distance = axis + 1j * axis[:, None], np.array(np.inf)
    for start, end in zip(points.T[:-1, :, None, None], points.T[1:, :, None, None], strict=True):
        along = ((pixels - start) / (end - start)).real.clip(0, 1)
        distance = np.minimum(distance, abs(pixels - start - along * (end - start)))
    return np.round(255 * np.exp(-((distance / 0.08) ** 2))).astype(np.uint8)[..., None]
