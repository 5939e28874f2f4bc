"""How a batch of tasks is dealt out to devices and chunks."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distmeta.data.addresses import grid
from distmeta.data.source import Source
from distmeta.learner import PyTree
from distmeta.runtime.mesh import TASKS


@dataclasses.dataclass(frozen=True)
class Slots:
    """Each row of the mesh works through `chunks` chunks of `width` slots, a task in each.

    Slots beyond the last task repeat it, and are masked out.
    """

    mesh: Mesh
    tasks: int
    chunks: int
    width: int

    @classmethod
    def fit(cls, mesh: Mesh, tasks: int, max_width: int) -> "Slots":
        per_row = -(-tasks // mesh.shape[TASKS])
        chunks = -(-per_row // max_width)
        return cls(mesh, tasks, chunks, width=-(-per_row // chunks))

    @property
    def total(self) -> int:
        return self.mesh.shape[TASKS] * self.chunks * self.width

    def indices(self) -> np.ndarray:
        """The global task index in each slot."""
        return np.minimum(np.arange(self.total), self.tasks - 1)

    def local_indices(self) -> np.ndarray:
        """The same, for the slots on this host's devices."""
        here = [
            any(d.process_index == jax.process_index() for d in row) for row in self.mesh.devices
        ]
        return self.indices().reshape(len(here), -1)[here].ravel()

    def draw(
        self,
        source: Source,
        seed: int,
        split: str,
        steps: np.ndarray,
        *,
        training: bool,
        first: int = 0,
    ) -> PyTree:
        """Global arrays `[steps, slots, ...]` of tasks `first` onward. Hosts build their own."""
        indices = first + self.local_indices()
        sharding = NamedSharding(self.mesh, PartitionSpec(None, TASKS))

        def place(x: np.ndarray) -> jax.Array:
            local = x.reshape(len(steps), len(indices), *x.shape[1:])
            shape = (len(steps), self.total, *x.shape[1:])
            return jax.make_array_from_process_local_data(sharding, local, shape)

        return jax.tree.map(place, source.sample(grid(seed, split, steps, indices, training)))

    def __str__(self) -> str:
        rows, per_task = self.mesh.devices.shape
        workers = f"{rows} devices" if per_task == 1 else f"{rows} groups of {per_task} devices"
        padding = f", {self.total - self.tasks} of them padding" if self.total > self.tasks else ""
        return (
            f"{self.tasks} tasks as {workers} x {self.chunks} chunks x {self.width} slots{padding}"
        )
