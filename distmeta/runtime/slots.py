"""How a batch of tasks is dealt out to devices and chunks."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distmeta.core.trees import PyTree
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
        """The global task index in each slot on this host's devices."""
        here = [
            any(d.process_index == jax.process_index() for d in row) for row in self.mesh.devices
        ]
        return self.indices().reshape(len(here), -1)[here].ravel()

    def place(self, arrays: PyTree) -> PyTree:
        """Global arrays `[steps, slots, ...]`, from this host's tasks of each step in turn."""
        local = len(self.local_indices())
        sharding = NamedSharding(self.mesh, PartitionSpec(None, TASKS))

        def place(x: np.ndarray) -> jax.Array:
            x = x.reshape(len(x) // local, local, *x.shape[1:])
            shape = (len(x), self.total, *x.shape[2:])
            return jax.make_array_from_process_local_data(sharding, x, shape)

        return jax.tree.map(place, arrays)

    def __str__(self) -> str:
        rows, per_task = self.mesh.devices.shape
        workers = f"{rows} devices" if per_task == 1 else f"{rows} groups of {per_task} devices"
        padding = f", {self.total - self.tasks} of them padding" if self.total > self.tasks else ""
        return (
            f"{self.tasks} tasks as {workers} x {self.chunks} chunks x {self.width} slots{padding}"
        )
