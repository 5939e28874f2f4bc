"""The sine-wave regression tasks of Finn, Abbeel and Levine (2017)."""

import numpy as np

from distmeta.core.addresses import Addresses
from distmeta.core.checks import Seed, Shots, checked
from distmeta.core.episode import Episode
from distmeta.core.source import Source


@checked
def sinusoid(
    shots: Shots = 10, queries: Shots = 10, train_shots: Shots | None = None, seed: Seed = 0
) -> Source:
    """y = A sin(x - p), with A in [0.1, 5], p in [0, pi] and x in [-5, 5]."""

    def sample(addresses: Addresses) -> Episode:
        def uniform(name: str, count: int, low: float, high: float) -> np.ndarray:
            return low + (high - low) * addresses.uniform(name, count, 1).astype(np.float32)

        amplitude, phase = uniform("amplitude", 1, 0.1, 5), uniform("phase", 1, 0, np.pi)
        points = train_shots if train_shots and addresses.training else shots
        support, query = uniform("support", points, -5, 5), uniform("query", queries, -5, 5)
        return Episode(
            support, amplitude * np.sin(support - phase), query, amplitude * np.sin(query - phase)
        )

    settings = {"shots": shots, "queries": queries, "train_shots": train_shots}
    return Source(name="sinusoid", sample=sample, thread_safe=True, seed=seed, settings=settings)
