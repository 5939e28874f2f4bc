"""The problems that every contender solves, in NumPy."""

import dataclasses
import itertools

import numpy as np

OUTER_RATE = 1e-3

Weights = dict[str, np.ndarray]
Batch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A learner with Adam outside. Conv4 uses transductive batch norm."""

    shape: tuple[int, ...]
    shots: int
    queries: int
    inner_steps: int
    inner_rate: float
    tasks: int
    pool: str | None = None  # None selects the MLP on sinusoids.
    filters: int = 0
    ways: int = 5
    learner: str = "maml"


WORKLOADS = {
    "A": Workload((1,), 10, 10, inner_steps=1, inner_rate=0.01, tasks=25),
    "B": Workload((28, 28, 1), 1, 1, 1, inner_rate=0.4, tasks=32, pool="stride", filters=64),
    "C": Workload((28, 28, 1), 1, 5, 5, inner_rate=0.01, tasks=8, pool="max", filters=64),
    "D": Workload((84, 84, 3), 1, 15, 5, inner_rate=0.01, tasks=4, pool="max", filters=32),
    "E": Workload(
        (28, 28, 1), 1, 5, 0, 0, tasks=2, pool="max", filters=64, ways=60, learner="protonet"
    ),
}


def initial_weights(workload: Workload) -> Weights:
    """Random weights named `layer/array`, with kernels in flax's layout."""
    rng = np.random.default_rng(0)
    weights = {}

    def kernel(*shape: int) -> np.ndarray:
        return rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))

    if workload.pool is None:
        features, outputs = 40, 1
        for i, (fan_in, fan_out) in enumerate(itertools.pairwise((1, 40, 40))):
            weights[f"dense_{i}/kernel"] = kernel(fan_in, fan_out)
            weights[f"dense_{i}/bias"] = 0.1 * rng.normal(size=fan_out)
    else:
        side, _, channels = workload.shape
        filters, outputs = workload.filters, workload.ways
        features = filters * (side // 16) ** 2 if workload.pool == "max" else filters
        for i in range(4):
            weights[f"block_{i}/kernel"] = kernel(3, 3, filters if i else channels, filters)
            weights[f"block_{i}/scale"] = 1 + 0.1 * rng.normal(size=filters)
            weights[f"block_{i}/bias"] = 0.1 * rng.normal(size=filters)
    if workload.learner != "protonet":
        weights["head/kernel"] = 0.1 * kernel(features, outputs)
        weights["head/bias"] = np.zeros(outputs)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def random_batch(workload: Workload, seed: int) -> Batch:
    """Support inputs and targets, then query inputs and targets, each `[tasks, examples, ...]`."""
    rng = np.random.default_rng(seed)
    tasks = workload.tasks
    amplitude = rng.uniform(0.1, 5, (tasks, 1, 1))
    phase = rng.uniform(0, np.pi, (tasks, 1, 1))

    def examples(count: int) -> tuple[np.ndarray, np.ndarray]:
        if workload.pool is None:
            x = rng.uniform(-5, 5, (tasks, count, 1))
            return x.astype(np.float32), (amplitude * np.sin(x - phase)).astype(np.float32)
        x = rng.random((tasks, workload.ways * count, *workload.shape), np.float32)
        return x, np.tile(np.arange(workload.ways).repeat(count), (tasks, 1))

    return *examples(workload.shots), *examples(workload.queries)
