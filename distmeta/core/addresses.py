"""Counter-based randomness: a task's numbers depend on its address and on nothing else."""

import dataclasses
import zlib

import numpy as np


@dataclasses.dataclass(frozen=True)
class Addresses:
    """A batch of tasks, each named by (seed, split, outer step, global task index)."""

    seed: int
    split: str
    steps: np.ndarray  # [tasks]
    indices: np.ndarray  # [tasks]
    training: bool = False  # The tasks are to be trained on, and not just scored.

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, chosen: np.ndarray) -> "Addresses":
        return dataclasses.replace(self, steps=self.steps[chosen], indices=self.indices[chosen])

    def uniform(self, name: str, *shape: int) -> np.ndarray:
        """Numbers in [0, 1) of shape `[tasks, *shape]`. Each `name` gives independent ones."""
        state = np.zeros(1, np.uint64)
        for part in (self.seed, tag(self.split), tag(name), self.steps, self.indices):
            state = _split_mix(state, np.atleast_1d(part))
        bits = _split_mix(state[:, None], np.arange(np.prod(shape, dtype=int)))
        return (bits >> 11).view(np.int64).reshape(len(self), *shape) * 2.0**-53


def grid(
    seed: int, split: str, steps: np.ndarray, indices: np.ndarray, training: bool = False
) -> Addresses:
    """The addresses of the same task indices at several steps, step by step."""
    return Addresses(
        seed, split, steps.repeat(len(indices)), np.tile(indices, len(steps)), training
    )


def first_step(seed: int, split: str, indices: np.ndarray, training: bool = False) -> Addresses:
    """The tasks of step 0. A split's held-out episodes are these, numbered by their indices."""
    return grid(seed, split, np.zeros(1, int), indices, training)


def tag(name: str) -> int:
    """A number for a name, the same in every process."""
    return zlib.crc32(name.encode())


def distinct(uniform: np.ndarray, population: np.ndarray | int) -> np.ndarray:
    """Turns `[..., k]` uniform numbers into k distinct integers below `population`, in any order.

    Every ordered choice is equally likely, and the cost does not depend on `population`.
    """
    remaining = np.expand_dims(population, -1) - np.arange(uniform.shape[-1])
    # Pick i is a rank among what the earlier picks left; undo those removals, last first.
    picks = np.moveaxis(uniform * remaining, -1, 0).astype(np.int64, order="C")
    for i in reversed(range(len(picks) - 1)):
        picks[i + 1 :] += picks[i + 1 :] >= picks[i]
    return np.moveaxis(picks, 0, -1)


def _split_mix(state: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Output number `counter` of the SplitMix64 generator that starts at `state`."""
    z = state + (counter.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z ^= z >> shift
        z *= factor
    return z ^ (z >> 31)
