"""What a table's user could do without meta-learning, scored on the same episodes."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from distmeta.data.addresses import Addresses, first_step
from distmeta.data.source import Episode

_PENALTIES = 10.0 ** np.arange(-4, 4.1, 0.5)  # Beside the mean squared error.
_TUNING_EPISODES = 500
_POOLED_VALUES = 10**7  # The pooled model sees a random sample of the rows, of about this size.
_RANDOM_FEATURES = 256

Predict = Callable[[np.ndarray], np.ndarray]


def table_baselines(
    x: np.ndarray,
    y: np.ndarray,
    classes: int,
    rows: Mapping[str, np.ndarray],
    sample: Callable[[Addresses], Episode],
    seed: int,
) -> Callable[[Episode], dict[str, dict[str, np.ndarray]]]:
    """Scores episodes by `support_mean`, `ridge` and `pooled`, each tuned on validation tasks.

    For classes they regress on one-hot targets, and pick the largest output.
    """

    def vectors(y: np.ndarray) -> np.ndarray:
        return np.eye(classes)[y] if classes else y[..., None].astype(float)

    def errors(outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        return outputs.argmax(-1) != y if classes else np.square(outputs[..., 0] - y)

    def per_task(tasks: Episode) -> Callable[[float], np.ndarray]:
        fit = ridge_path(tasks.support_x, vectors(tasks.support_y))
        return lambda penalty: fit(penalty)(tasks.query_x)

    @functools.cache
    def tuned() -> tuple[float, Predict]:
        tasks = sample(first_step(seed, "val", np.arange(_TUNING_EPISODES)))
        outputs = per_task(tasks)
        penalty = min(_PENALTIES, key=lambda p: errors(outputs(p), tasks.query_y).mean())
        rng = np.random.default_rng(seed)
        count = _POOLED_VALUES // (x.shape[1] + _RANDOM_FEATURES)
        train, val = (rng.permutation(rows[part])[:count] for part in ("train", "val"))
        candidates = []
        for expand in (np.asarray, _with_random_features(rng, x.shape[1])):
            fit, held_out = ridge_path(expand(x[train]), vectors(y[train])), expand(x[val])
            for model in map(fit, _PENALTIES):
                candidates.append((errors(model(held_out), y[val]).mean(), model, expand))
        _, model, expand = min(candidates, key=lambda candidate: candidate[0])
        return penalty, lambda x: model(expand(x))

    def score(tasks: Episode) -> dict[str, dict[str, np.ndarray]]:
        penalty, pooled = tuned()
        outputs = {
            "support_mean": vectors(tasks.support_y).mean(1, keepdims=True),
            "ridge": per_task(tasks)(penalty),
            "pooled": pooled(tasks.query_x),
        }
        means = {name: errors(guess, tasks.query_y).mean(1) for name, guess in outputs.items()}
        if classes:
            return {name: {"accuracy": 1 - error} for name, error in means.items()}
        factor = np.square(tasks.units[:, 1], dtype=float)
        return {name: {"mse": error * factor} for name, error in means.items()}

    return score


def ridge_path(x: np.ndarray, y: np.ndarray) -> Callable[[float], Predict]:
    """Ridge regression of `[..., n, k]` on `[..., n, d]` with a free intercept, by penalty."""
    x_mean, y_mean = x.mean(-2, float, keepdims=True), y.mean(-2, keepdims=True)
    x, y, (count, width) = x - x_mean, y - y_mean, x.shape[-2:]
    dual = count < width  # Decompose the smaller of the two equivalent systems.
    spectrum, basis = np.linalg.eigh(x @ x.mT if dual else x.mT @ x)
    rotated = basis.mT @ (y if dual else x.mT @ y)

    def fit(penalty: float) -> Predict:
        solved = basis @ (rotated / (spectrum[..., None] + count * penalty))
        weights = x.mT @ solved if dual else solved
        return lambda queries: queries @ weights + (y_mean - x_mean @ weights)

    return fit


def _with_random_features(rng: np.random.Generator, width: int) -> Predict:
    weights = rng.normal(size=(width, _RANDOM_FEATURES)) / np.sqrt(width)
    biases = rng.normal(size=_RANDOM_FEATURES)
    return lambda x: np.concatenate([x, np.maximum(x @ weights + biases, 0)], axis=-1)
