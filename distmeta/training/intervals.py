"""95% intervals of a mean score, for new tasks or classes and not just for new episodes."""

import functools
from collections.abc import Callable

import numpy as np

Point = dict[str, float]  # A `mean`, and the half-width `ci95`.
Interval = Callable[[np.ndarray], Point]  # From a score for each episode.

_RESAMPLES = 2000
_MAX_GROWTH = np.log(4)  # With two or three tasks, the logarithm's interval would be vast.
_FEW = 100  # Beyond so many, Student's quantile needs no help.


def over_episodes(scores: np.ndarray) -> Point:
    with np.errstate(invalid="ignore", over="ignore"):
        spread = scores.std(ddof=1) / np.sqrt(len(scores)) if len(scores) > 1 else np.nan
        return {"mean": float(scores.mean()), "ci95": float(1.96 * spread)}


def can_leave_one_out(drawn: np.ndarray) -> bool:
    """False if every episode draws on some one task or class, whose effect then cannot be seen."""
    return bool(np.bincount(_pairs(drawn)[1]).max() < len(drawn))


def over_held_out(drawn: np.ndarray) -> Interval:
    """A jackknife that leaves out one held-out task or class at a time, with all its episodes.

    Args:
      drawn: `[episodes, k]`, the numbers of those that each episode draws on.
    """
    from scipy.special import stdtrit  # Slow to import.

    if not can_leave_one_out(drawn):
        return lambda scores: over_episodes(scores) | {"ci95": np.nan}
    episodes, owners = _pairs(drawn)
    total, sizes = len(drawn), np.bincount(owners)
    count = len(sizes)
    # An episode of k classes is left out k times, so its own noise would count about k times.
    repeats = (count - 1) / count * np.sum(sizes / (total - sizes))

    @np.errstate(invalid="ignore", over="ignore", divide="ignore")
    def interval(scores: np.ndarray) -> Point:
        mean, noise = scores.mean(), scores.var(ddof=1) / total
        shifts = np.bincount(owners, scores[episodes] - mean) / (total - sizes)
        effects = (count - 1) * (shifts - shifts.mean())
        variance = effects.var(ddof=1) / count - (repeats - 1) * noise
        error, student = np.sqrt(np.maximum(variance, noise)), stdtrit(count - 1, 0.975)
        width = error * np.fmax(student, _resampled_quantile(effects))
        if scores.min() >= 0 and mean > 0:
            # A few tasks tend to miss the worst. Its logarithm's interval reaches further up.
            width = max(width, mean * np.expm1(min(student * error / mean, _MAX_GROWTH)))
        return {"mean": float(mean), "ci95": float(width)}

    return interval


def _pairs(drawn: np.ndarray) -> np.ndarray:
    """Each (episode, what it draws on) once, with the second renumbered from 0."""
    owners = np.unique(drawn, return_inverse=True)[1].reshape(len(drawn), -1)
    return np.unique([np.indices(owners.shape)[0].ravel(), owners.ravel()], axis=1)


def _resampled_quantile(effects: np.ndarray) -> float:
    """The bootstrap's quantile of |t|. Student's covers far less than 95% of skewed errors."""
    if (count := len(effects)) > _FEW:
        return 0.0
    shares = _shares(count)
    means = shares @ effects
    errors = np.sqrt(np.maximum(shares @ effects**2 - means**2, 0) / (count - 1))
    quantile = np.quantile(abs(means) / errors, 0.95, method="higher")
    # Resamples of equal scores have no spread. No interval need be wider than all that was seen.
    return np.fmin(quantile, np.ptp(effects) / np.sqrt(effects.var(ddof=1) / count))


@functools.cache
def _shares(count: int) -> np.ndarray:
    return np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES) / count
