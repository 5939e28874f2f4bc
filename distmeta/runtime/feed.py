"""How tasks get from a source into a compiled program."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distmeta.core.addresses import Addresses, first_step
from distmeta.core.indexed import Indexed
from distmeta.core.source import Source
from distmeta.core.trees import PyTree
from distmeta.runtime import pipeline
from distmeta.runtime.mesh import TASKS, to_devices
from distmeta.runtime.slots import Slots


class Resident(NamedTuple):
    """What stays on every device."""

    shared: PyTree  # As `Source.resident` gives it.
    examples: PyTree  # None, unless only their row numbers are sent.


@dataclasses.dataclass(frozen=True)
class Feed:
    """Hosts `draw` what is sent, `[steps, slots, ...]`, and a device will `build` tasks of it."""

    data: Source
    mesh: Mesh
    keeps_examples: bool
    threads: int
    # Each objective draws ahead in a thread of its own, and so does validation.
    _turn: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def draw(self, addresses: Addresses) -> PyTree:
        if not isinstance(sample := self.data.sample, Indexed):
            with contextlib.nullcontext() if self.data.thread_safe else self._turn:
                return sample(addresses)
        picks = sample.draw(addresses)
        return picks if self.keeps_examples else sample.take(picks)

    def repeated(self, addresses: Addresses, times: int) -> PyTree:
        return jax.tree.map(lambda x: np.concatenate([x] * times), self.draw(addresses))

    def build(self, sent: PyTree, resident: Resident) -> PyTree:
        """Builds `[tasks, ...]` from what was sent, within a compiled program."""
        if not isinstance(sample := self.data.sample, Indexed):
            return sent
        with jax.named_scope("build_episodes"):
            return sample.build(
                sample.take(sent, resident.examples) if self.keeps_examples else sent
            )

    def batches(
        self, slots: Slots, numbers: range, addresses: Callable[[int], Addresses]
    ) -> grain.DatasetIterator:
        threads = self.threads if self.data.thread_safe else 1
        return pipeline.batches(numbers, addresses, self.draw, slots.place, threads)

    def abstract(self, slots: Slots, split: str, training: bool, steps: int = 1) -> PyTree:
        """The shapes and shardings of what is sent."""
        sharding = NamedSharding(self.mesh, PartitionSpec(None, TASKS))
        one = self.draw(first_step(self.data.seed, split, np.arange(1), training))
        return jax.tree.map(lambda x: _like(x, (steps, slots.total, *x.shape[1:]), sharding), one)

    def resident(self, split: str) -> Resident:
        return Resident(self._shared(split), self._examples)

    def abstract_resident(self, split: str) -> Resident:
        return self._replicated(Resident(self.data.resident(split), self._kept))

    @property
    def _kept(self) -> PyTree:
        sample = self.data.sample
        return sample.flat if self.keeps_examples and isinstance(sample, Indexed) else None

    @functools.cached_property
    def _examples(self) -> PyTree:
        return self._sent_to_all(self._kept)

    @functools.cached_property
    def _shared(self) -> Callable[[str], PyTree]:
        return functools.cache(lambda split: self._sent_to_all(self.data.resident(split)))

    def _sent_to_all(self, arrays: PyTree) -> PyTree:
        return to_devices(arrays, self._replicated(arrays))

    def _replicated(self, arrays: PyTree) -> PyTree:
        sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(lambda x: _like(x, x.shape, sharding), arrays)


def _like(x: np.ndarray, shape: tuple[int, ...], sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=sharding)
