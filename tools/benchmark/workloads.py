"""The problems that every contender solves, in NumPy."""

import dataclasses
import itertools

import numpy as np

OUTER_RATE = 1e-3

Weights = dict[str, np.ndarray]
Batch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A learner with Adam outside."""

    shape: tuple[int, ...]
    shots: int
    queries: int
    inner_steps: int
    inner_rate: float
    tasks: int
    pool: str | None = None  # None selects the MLP on sinusoids.
    filters: int = 40  # Or the width of the MLP.
    ways: int = 5
    learner: str = "maml"
    model: str = "conv4"  # Or "resnet12", or "stock" for a Conv4 of flax's own layers.
    transductive: bool = True


WORKLOADS = {
    "A": Workload((1,), 10, 10, inner_steps=1, inner_rate=0.01, tasks=25),
    "B": Workload((28, 28, 1), 1, 1, 1, inner_rate=0.4, tasks=32, pool="stride", filters=64),
    "C": Workload((28, 28, 1), 1, 5, 5, inner_rate=0.01, tasks=8, pool="max", filters=64),
    "D": Workload((84, 84, 3), 1, 15, 5, inner_rate=0.01, tasks=4, pool="max", filters=32),
    "E": Workload(
        (28, 28, 1), 1, 5, 0, 0, tasks=2, pool="max", filters=64, ways=60, learner="protonet"
    ),
}


_SMALL = Workload((28, 28, 1), 1, 5, 2, inner_rate=0.01, tasks=4, pool="max", filters=64)
_COLOUR = dataclasses.replace(_SMALL, shape=(32, 32, 3), filters=32)
# Shapes to check that the gain is general.
OTHERS = {
    "20-way": dataclasses.replace(_SMALL, ways=20, queries=1, pool="stride"),
    "5-shot": dataclasses.replace(_SMALL, shots=5),
    "colour": _COLOUR,
    "odd": dataclasses.replace(_COLOUR, shape=(45, 45, 3)),
    "48-filters": dataclasses.replace(_COLOUR, shape=(64, 64, 3), filters=48),
    "ResNet-12": dataclasses.replace(_COLOUR, model="resnet12", inner_steps=1, tasks=2),
    "inductive": dataclasses.replace(_SMALL, transductive=False),
    "stock": dataclasses.replace(_COLOUR, model="stock"),
    "strided": dataclasses.replace(_COLOUR, pool="stride", filters=96, shots=6),
    "sine-40": Workload((1,), 40, 40, inner_steps=5, inner_rate=0.002, tasks=16),
    "10-way": Workload((48, 48, 3), 2, 3, 1, 0.01, tasks=4, pool="stride", filters=48, ways=10),
    "prototypes": Workload((42, 42, 3), 3, 4, 0, 0, 4, "stride", 80, ways=15, learner="protonet"),
}
# Shapes that no choice was tuned on. Replace any that comes to be.
UNSEEN = {
    "wide-sine": Workload((1,), 24, 60, inner_steps=3, inner_rate=0.002, tasks=12, filters=96),
    "thin-ResNet": Workload((40, 40, 3), 2, 3, 1, 0.01, 2, "max", filters=16, model="resnet12"),
    "96-filters": Workload((20, 20, 1), 1, 2, 2, 0.01, tasks=6, pool="max", filters=96, ways=8),
}
RESNET_WIDTHS = (1, 2.5, 5, 10)


def initial_weights(workload: Workload) -> Weights:
    """Random weights named `layer/array`, with kernels in flax's layout."""
    rng = np.random.default_rng(0)
    weights = {}

    def kernel(*shape: int) -> np.ndarray:
        return rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))

    if workload.pool is None:
        features, outputs = workload.filters, 1
        for i, (fan_in, fan_out) in enumerate(itertools.pairwise((1, features, features))):
            weights[f"dense_{i}/kernel"] = kernel(fan_in, fan_out)
            weights[f"dense_{i}/bias"] = 0.1 * rng.normal(size=fan_out)
    else:
        side, _, channels = workload.shape
        filters, outputs = workload.filters, workload.ways
        if workload.model == "resnet12":
            layers, widths = {}, [channels, *(round(filters * x) for x in RESNET_WIDTHS)]
            for i, (before, features) in enumerate(itertools.pairwise(widths)):
                layers[f"block_{i}/shortcut"] = 1, 1, before, features
                for j in range(3):
                    layers[f"block_{i}/conv_{j}"] = 3, 3, features if j else before, features
        else:
            layers = {f"block_{i}": (3, 3, filters if i else channels, filters) for i in range(4)}
            features = filters * (side // 16) ** 2 if workload.pool == "max" else filters
        for name, shape in layers.items():
            weights[f"{name}/kernel"] = kernel(*shape)
            weights[f"{name}/scale"] = 1 + 0.1 * rng.normal(size=shape[-1])
            weights[f"{name}/bias"] = 0.1 * rng.normal(size=shape[-1])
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
