"""Curves from Gaussian processes, in episodes of varying size (Nguyen and Grover 2022)."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from scipy.special import ndtri

from distmeta.core.addresses import Addresses
from distmeta.core.checks import Range, Seed, checked
from distmeta.core.episode import Episode, Examples
from distmeta.core.scoring import Scores
from distmeta.core.source import Source

_NOISE = 0.02
_FEWEST = 3  # Points in the support, and among the queries.


class _Curves(NamedTuple):
    x: np.ndarray  # [tasks, points]
    y: np.ndarray
    factor: np.ndarray  # [tasks, points, points]: the Cholesky factor of y's covariance.
    noise: np.ndarray  # The standard normal numbers that `factor` turned into y.
    shots: np.ndarray  # [tasks, 1]: the first so many points are the support,
    queries: np.ndarray  # and the next so many are the queries.


@checked
def gaussian_process(
    kernel: Literal["rbf", "matern", "periodic"] = "rbf",
    points: Annotated[int, Range(2 * _FEWEST, 1000)] = 49,
    seed: Seed = 0,
) -> Source:
    """Each task has its own length scale, in [0.1, 0.6], and amplitude, in [0.1, 1].

    Its baseline `exact_gp` knows both, so no learner can beat it on average.

    Args:
      points: The most in an episode, with x in [-2, 2]. The support's size is drawn first, and
        then that of the queries from what is left.
    """
    width = points - _FEWEST

    def curves(at: Addresses) -> _Curves:
        x = (4 * at.uniform("x", points) - 2).astype(np.float32)
        gaps = abs(x[:, :, None] - x[:, None]).astype(float)
        length, amplitude = 0.1 + 0.5 * at.uniform("l", 1, 1), 0.1 + 0.9 * at.uniform("s", 1, 1)
        if kernel == "rbf":
            likeness = np.exp(-((gaps / length) ** 2) / 2)
        elif kernel == "matern":
            r = 5**0.5 * gaps / length
            likeness = (1 + r + r**2 / 3) * np.exp(-r)
        else:
            period = 0.1 + 0.4 * at.uniform("period", 1, 1)
            likeness = np.exp(-2 * (np.sin(np.pi * gaps / period) / length) ** 2)
        factor = np.linalg.cholesky(amplitude**2 * likeness + _NOISE**2 * np.eye(points))
        noise = ndtri(at.uniform("y", points).clip(2.0**-54))
        shots = _FEWEST + ((width - _FEWEST + 1) * at.uniform("shots", 1)).astype(int)
        queries = _FEWEST + ((width - shots + 1) * at.uniform("queries", 1)).astype(int)
        return _Curves(x, (factor @ noise[..., None])[..., 0], factor, noise, shots, queries)

    def sample(at: Addresses) -> Episode:
        x, y, _, _, shots, queries = curves(at)

        def part(first: np.ndarray, size: np.ndarray) -> Examples:
            rows, real = np.minimum(first + np.arange(width), points - 1), np.arange(width) < size
            inputs, targets = ((real * np.take_along_axis(a, rows, 1)).astype("f") for a in (x, y))
            return Examples(inputs[..., None], targets[..., None], real)

        support, query = part(0 * shots, shots), part(shots, queries)
        return Episode(
            support.x, support.y, query.x, query.y, support_mask=support.mask, query_mask=query.mask
        )

    def exact(at: Addresses) -> dict[str, Scores]:
        """The support fixes the first columns' noise. The other columns give the variance left."""
        _, y, factor, noise, shots, queries = curves(at)
        is_support = np.arange(points) < shots
        is_query = ~is_support & (np.arange(points) < shots + queries)
        mean = (factor * (noise * is_support)[:, None]).sum(2)
        variance = np.where(is_query, (factor**2 * ~is_support[:, None]).sum(2), 1)
        density = -(np.log(2 * np.pi * variance) + (y - mean) ** 2 / variance) / 2
        return {"exact_gp": {"log_likelihood": density.mean(1, where=is_query)}}

    return Source(
        name="gaussian_process",
        sample=sample,
        thread_safe=True,
        seed=seed,
        settings={"kernel": kernel, "points": points},
        baselines=lambda meta, scorer: scorer.on_host(exact),
    )
