"""What a table's user could do without meta-learning, scored on the same episodes."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from distmeta.core.addresses import Addresses, first_step
from distmeta.core.episode import Episode
from distmeta.core.scoring import Baselines, Scores
from distmeta.data.episodes.rows import grouped

_PENALTIES = 10.0 ** np.arange(-4, 4.1, 0.5)  # Beside the mean squared error.
_TUNING_EPISODES = 500
_POOLED_VALUES = 10**7  # The pooled model sees a random sample of the rows, of about this size.
_RANDOM_FEATURES = 256
_OFFSET_SHARES = 0, 0.25, 0.5, 0.75, 0.9, 1

Predict = Callable[[np.ndarray], np.ndarray]


def table_baselines(
    x: np.ndarray,
    y: np.ndarray,
    classes: int,
    task_of: np.ndarray,
    is_training: np.ndarray,
    sample: Callable[[Addresses], Episode],
    seed: int,
) -> Baselines:
    """Scores episodes by `support_mean`, `ridge` and `pooled`, each tuned on validation tasks.

    For classes they regress on one-hot targets, and pick the largest output. For values, `pooled`
    may add a share of the support set's mean error, as the learner does.
    """

    def vectors(y: np.ndarray) -> np.ndarray:
        return np.eye(classes)[y] if classes else y[..., None].astype(float)

    def errors(outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        return outputs.argmax(-1) != y if classes else np.square(outputs[..., 0] - y)

    def per_task(tasks: Episode) -> Callable[[float], np.ndarray]:
        fit = ridge_path(tasks.support_x, vectors(tasks.support_y))
        return lambda penalty: fit(penalty)(tasks.query_x)

    def pooled_models(expand: Predict, rows: np.ndarray) -> Iterator[Predict]:
        """Ridge models of the expanded rows, and of how they differ within each task."""
        features, targets = expand(x[rows]), vectors(y[rows])
        yield from map(ridge_path(features, targets), _PENALTIES)
        if not classes:
            within = (_centred(each, task_of[rows]) for each in (features, targets))
            yield from map(ridge_path(*within), _PENALTIES)

    def with_offset(model: Predict, tasks: Episode) -> Callable[[float], np.ndarray]:
        offset = (vectors(tasks.support_y) - model(tasks.support_x)).mean(1, keepdims=True)
        outputs = model(tasks.query_x)
        return lambda share: outputs + share * offset

    def expanded(expand: Predict, tasks: Episode) -> Episode:
        return tasks._replace(support_x=expand(tasks.support_x), query_x=expand(tasks.query_x))

    @functools.cache
    def tuned() -> tuple[float, Callable[[Episode], np.ndarray]]:
        tasks = sample(first_step(seed, "val", np.arange(_TUNING_EPISODES)))
        outputs = per_task(tasks)
        penalty = min(_PENALTIES, key=lambda p: errors(outputs(p), tasks.query_y).mean())
        rng = np.random.default_rng(seed)
        count = _POOLED_VALUES // (x.shape[1] + _RANDOM_FEATURES)
        rows = rng.permutation(np.flatnonzero(is_training))[:count]
        candidates = []
        for expand in (np.asarray, _with_random_features(rng, x.shape[1])):
            held_out = expanded(expand, tasks)
            for model in pooled_models(expand, rows):
                outputs = with_offset(model, held_out)
                for share in (0,) if classes else _OFFSET_SHARES:
                    error = errors(outputs(share), tasks.query_y).mean()
                    candidates.append((error, model, expand, share))
        _, model, expand, share = min(candidates, key=lambda candidate: candidate[0])
        return penalty, lambda tasks: with_offset(model, expanded(expand, tasks))(share)

    def score(addresses: Addresses) -> dict[str, Scores]:
        tasks, (penalty, pooled) = sample(addresses), tuned()
        outputs = {
            "support_mean": vectors(tasks.support_y).mean(1, keepdims=True),
            "ridge": per_task(tasks)(penalty),
            "pooled": pooled(tasks),
        }
        means = {name: errors(guess, tasks.query_y).mean(1) for name, guess in outputs.items()}
        if classes:
            return {name: {"accuracy": 1 - error} for name, error in means.items()}
        factor = np.square(tasks.units[:, 1], dtype=float)
        return {name: {"mse": error * factor} for name, error in means.items()}

    return lambda meta, scorer: scorer.on_host(score)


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


def _centred(values: np.ndarray, task_of: np.ndarray) -> np.ndarray:
    """Each task's rows are moved to the mean of all."""
    order, starts, counts = grouped(group_of := np.unique(task_of, return_inverse=True)[1])
    means = np.add.reduceat(values[order], starts, dtype=float) / counts[:, None]
    return values - means[group_of] + values.mean(0)


def _with_random_features(rng: np.random.Generator, width: int) -> Predict:
    weights = rng.normal(size=(width, _RANDOM_FEATURES)) / np.sqrt(width)
    biases = rng.normal(size=_RANDOM_FEATURES)
    return lambda x: np.concatenate([x, np.maximum(x @ weights + biases, 0)], axis=-1)
