"""Lays an experiment out on the devices. This works from shapes and compiles nothing."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distmeta.data.addresses import first_step
from distmeta.data.source import WithResident, joined
from distmeta.errors import InputError
from distmeta.experiment import Experiment
from distmeta.learner import Meta, PyTree
from distmeta.names import marked
from distmeta.runtime.mesh import (
    TASKS,
    make_mesh,
    to_devices,
    to_host,
    use_cpu_devices,
    weight_sharding,
)
from distmeta.runtime.slots import Slots
from distmeta.runtime.state import State, addressed_key

# The values in a chunk's weights, inputs and carries: a CPU core's cache, or an accelerator's fill.
_CHUNK_VALUES = {"cpu": 2**16}
_ACCELERATOR_CHUNK_VALUES = 2**25
# Inputs are sent to a device for many steps at a time, about this many bytes.
_BLOCK_BYTES = 2**21
_MAX_BLOCK_STEPS = 500


class Block(NamedTuple):
    """The input of some outer steps."""

    tasks: dict[str, PyTree]  # By objective: `[steps, slots, ...]`.
    resident: PyTree


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Experiment
    mesh: Mesh
    examples: dict[str, PyTree]  # One task of each objective, in NumPy.
    slots: dict[str, Slots]
    block_steps: int
    trained: dict[str, PyTree]  # By objective, a tree of booleans like the meta-parameters.
    _resident: dict[str, PyTree] = dataclasses.field(default_factory=dict)

    @property
    def seed(self) -> np.uint32:
        """An argument of compiled functions, so that runs with other seeds share their code."""
        return np.uint32(self.experiment.seed)

    def block(self, number: int) -> Block:
        """Each objective's tasks for the `number`th run of `block_steps` steps."""
        return self._draw(number * self.block_steps + np.arange(self.block_steps))

    def resident(self, split: str) -> PyTree:
        """The arrays that the split's tasks share, on every device."""
        if split not in self._resident:
            arrays = self.experiment.data.resident(split)
            self._resident[split] = to_devices(arrays, self._replicated(arrays))
        return self._resident[split]

    def abstract_block(self, steps: int) -> Block:
        sharding = NamedSharding(self.mesh, PartitionSpec(None, TASKS))

        def abstract(slots: Slots, x: np.ndarray) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct((steps, slots.total, *x.shape), dtype, sharding=sharding)

        tasks = {
            name: jax.tree.map(functools.partial(abstract, slots), self.examples[name])
            for name, slots in self.slots.items()
        }
        return Block(tasks, self._replicated(self.experiment.data.resident("train")))

    @functools.cached_property
    def abstract_state(self) -> State:
        """The shape, dtype and sharding of every array of the state."""
        state = jax.eval_shape(self._initial_state, self.seed, self.abstract_block(1))
        by_task = NamedSharding(self.mesh, PartitionSpec(TASKS))
        shardings = jax.tree.map(lambda x: weight_sharding(self.mesh, x.shape), state)
        shardings = shardings._replace(carries=jax.tree.map(lambda _: by_task, state.carries))
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            state,
            shardings,
        )

    @property
    def shardings(self) -> State:
        return jax.tree.map(lambda x: x.sharding, self.abstract_state)

    def initial_meta(self) -> Meta:
        initialise = functools.partial(_initial_meta, self.experiment, self.examples)
        return jax.jit(initialise, out_shardings=self.shardings.meta)(self.seed)

    def initial_state(self, meta: Meta | None = None) -> State:
        initialise = jax.jit(self._initial_state, out_shardings=self.shardings)
        return initialise(self.seed, self._draw(np.zeros(1, int)), meta)

    def portable(self, state: State) -> State:
        """A NumPy copy of the state without padding, the same on any topology."""
        return self._unpadded(to_host(state))

    def abstract_portable(self) -> State:
        return jax.eval_shape(self._unpadded, self.abstract_state)

    def placed(self, state: State) -> State:
        """The inverse of `portable`."""
        padded = self._map_carries(lambda slots, x: x[slots.indices()], state)
        return to_devices(padded, self.abstract_state)

    def __str__(self) -> str:
        sizes = np.array([x.size for x in jax.tree.leaves(self.abstract_state.meta.params)])
        still = ~np.any([jax.tree.leaves(marks) for marks in self.trained.values()], axis=0)
        frozen = f" ({sizes[still].sum():,} frozen)" if still.any() else ""
        devices = (
            f"{jax.process_count()} x {jax.local_device_count()} {jax.devices()[0].device_kind}"
        )
        batches = "".join(f"\n{name}: {slots}" for name, slots in self.slots.items())
        return f"{sizes.sum():,} meta-parameters{frozen} on hosts x devices = {devices}{batches}"

    def _unpadded(self, state: State) -> State:
        return self._map_carries(lambda slots, x: x[: slots.tasks], state)

    def _map_carries(self, function: Callable[[Slots, PyTree], PyTree], state: State) -> State:
        carries = {
            name: jax.tree.map(functools.partial(function, slots), state.carries[name])
            for name, slots in self.slots.items()
        }
        return state._replace(carries=carries)

    def _replicated(self, arrays: PyTree) -> PyTree:
        sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, jnp.result_type(x), sharding=sharding), arrays
        )

    def _draw(self, steps: np.ndarray) -> Block:
        data, seed = self.experiment.data, self.experiment.seed
        tasks = {
            name: slots.draw(data, seed, name, steps, training=True)
            for name, slots in self.slots.items()
        }
        return Block(tasks, self.resident("train"))

    def _initial_state(self, seed: jax.Array, block: Block, meta: Meta | None = None) -> State:
        learner = self.experiment.learner
        meta = meta or _initial_meta(self.experiment, self.examples, seed)
        optimizers, carries = {}, {}
        for name, objective in learner.objectives.items():
            optimizer = self.experiment.per_objective("optimizer")[name]
            optimizers[name] = optimizer.init(marked(self.trained[name], meta.params))
            key = functools.partial(addressed_key, seed, f"{name} carry")
            keys = jax.vmap(key)(self.slots[name].indices())
            tasks = joined(jax.tree.map(lambda x: x[0], block.tasks[name]), block.resident)
            axes = None, 0 if block.resident is None else WithResident(0, None), 0
            carries[name] = jax.vmap(objective.init_carry, axes)(meta, tasks, keys)
        zero = jnp.zeros((), jnp.int32)
        return State(zero, meta, optimizers, carries, skipped=zero, skipped_in_a_row=zero)


def make_plan(experiment: Experiment, devices: Sequence[jax.Device] | None = None) -> Plan:
    tasks = experiment.per_objective("tasks")
    use_cpu_devices(limit=max(tasks.values()) * experiment.devices_per_task)
    mesh = make_mesh(devices or jax.devices(), experiment.devices_per_task)
    examples = {
        name: one_task(experiment, name, training=True) for name in experiment.learner.objectives
    }
    resident = experiment.data.resident
    first = joined(next(iter(examples.values())), resident("train"))
    experiment.learner.check(first)
    # Held-out tasks are all alike, unless each split has arrays of its own.
    for split in ("val", "test") if isinstance(first, WithResident) else ("val",):
        experiment.learner.check(joined(one_task(experiment, split), resident(split)))
    meta = jax.eval_shape(functools.partial(_initial_meta, experiment, examples), np.uint32(0))
    budget = _CHUNK_VALUES.get(jax.default_backend(), _ACCELERATOR_CHUNK_VALUES)
    slots, step_bytes = {}, 1
    for name, example in examples.items():
        objective = experiment.learner.objectives[name]
        key = jax.eval_shape(jax.random.key, 0)
        carry = jax.eval_shape(objective.init_carry, meta, joined(example, resident("train")), key)
        weights = () if objective.sparse else meta.params
        values = sum(x.size for x in jax.tree.leaves((weights, example, carry)))
        width = experiment.chunk or max(1, budget // values)
        slots[name] = Slots.fit(mesh, tasks[name], width)
        per_device = slots[name].chunks * slots[name].width
        step_bytes += per_device * sum(x.nbytes for x in jax.tree.leaves(example))
    block_steps = min(max(1, _BLOCK_BYTES // step_bytes), _MAX_BLOCK_STEPS)
    frozen = experiment.learner.frozen(meta.params, first)
    trained = {
        name: jax.tree.map(lambda a, b: a and not b, objective.trains(meta.params), frozen)
        for name, objective in experiment.learner.objectives.items()
    }
    if not any(jax.tree.leaves(trained)):
        raise InputError("Every meta-parameter is frozen, so there is nothing to train.")
    return Plan(experiment, mesh, examples, slots, block_steps, trained)


def one_task(experiment: Experiment, split: str, training: bool = False) -> PyTree:
    """The first task of a split, in NumPy."""
    first = first_step(experiment.data.seed, split, np.arange(1), training)
    return jax.tree.map(lambda x: x[0], experiment.data.sample(first))


def _initial_meta(experiment: Experiment, examples: dict[str, PyTree], seed: jax.Array) -> Meta:
    task = joined(next(iter(examples.values())), experiment.data.resident("train"))
    return experiment.learner.init(addressed_key(seed, "init"), task)
