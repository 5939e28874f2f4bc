"""Lays an experiment out on the devices. This works from shapes and compiles nothing."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distmeta.core.addresses import Addresses, first_step, grid
from distmeta.core.cores import usable_cores
from distmeta.core.episode import Episode
from distmeta.core.episode_shapes import check_episode
from distmeta.core.errors import InputError
from distmeta.core.experiment import Experiment
from distmeta.core.indexed import Indexed
from distmeta.core.meta import Meta
from distmeta.core.source import WithResident, with_resident
from distmeta.core.target import Forms, Target, using, usual
from distmeta.core.trees import PyTree, by_path, check_real, only_marked
from distmeta.runtime import hosts, memory
from distmeta.runtime.feed import Feed, Resident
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

# The most values in a chunk's weights, inputs and carries. A CPU's is to stay in a core's cache.
# An accelerator's is only a start, which compiled memory and then timing may narrow.
_CPU_CHUNK_VALUES, _CHUNK_VALUES = 2**16, 2**28
# Inputs are sent to a device for many steps at a time, about this many bytes.
_BLOCK_BYTES = 2**24
_MAX_BLOCK_STEPS = 500
_MAX_THREADS = 8
_DATA_SHARE = 1 / 4  # Of a device's memory, the most that a data set may take.


class Block(NamedTuple):
    """The input of some outer steps."""

    tasks: dict[str, PyTree]  # By objective, as `Feed` sends them.
    resident: Resident


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Experiment
    target: Target
    feed: Feed
    usable_bytes: int  # Of one device's memory.
    examples: dict[str, PyTree]  # One task of each objective, in NumPy.
    task_values: dict[str, int]  # By objective, the values in a task's weights, inputs and carry.
    slots: dict[str, Slots]
    trained: dict[str, PyTree]  # By objective, a tree of booleans like the meta-parameters.

    @property
    def mesh(self) -> Mesh:
        return self.feed.mesh

    @property
    def device(self) -> jax.Device:
        return self.mesh.devices.flat[0]

    @property
    def seed(self) -> np.uint32:
        """An argument of compiled functions, so that runs with other seeds share their code."""
        return np.uint32(self.experiment.seed)

    @property
    def width(self) -> int:
        """The number of tasks in the widest chunk."""
        return max(slots.width for slots in self.slots.values())

    @property
    def topology(self) -> dict[str, Any]:
        """All that changes a run's speed and its rounding, as the run directory records it."""
        return {
            "hosts": jax.process_count(),
            "device": self.device.device_kind,
            "mesh": dict(self.mesh.shape),
            "target": self.target.platform,
            "chunk": {name: slots.width for name, slots in self.slots.items()},
            "forms": self.target.forms.made(),
        }

    @property
    def choices(self) -> str:
        forms = self.target.forms.made().items()
        return ", ".join(f"{name}={x!r}" for name, x in (*forms, ("chunk", self.width)))

    @property
    def layout(self) -> str:
        lines = [f"{name}: {slots}" for name, slots in self.slots.items()]
        if self.target != usual("cpu"):
            lines.append(f"forms for a {self.target.platform.upper()}: {self.choices}")
        return "\n".join(lines)

    @property
    def compiler_options(self) -> dict[str, Any]:
        applies = self.target.forms.repeatable and self.device.platform == "gpu"
        return {"xla_gpu_deterministic_ops": True} if applies else {}

    def changed(self, forms: Forms | None = None, width: int | None = None) -> "Plan":
        """This plan with other forms, or chunks no wider, unless the experiment pins them."""
        experiment = self.experiment
        forms = self.target.forms | (forms or Forms()) | experiment.forms
        feed, slots = self.feed, self.slots
        if forms.data_on_device != feed.keeps_examples:
            feed = dataclasses.replace(feed, keeps_examples=bool(forms.data_on_device))
        if width is not None:
            slots = _slots(experiment, self.mesh, self.target, self.task_values, width)
        target = self.target._replace(forms=forms)
        return dataclasses.replace(self, target=target, feed=feed, slots=slots)

    def as_recorded(self, topology: Mapping[str, Any] | None) -> "Plan | None":
        """This plan with the choices of an earlier `topology`, if that was on the same devices."""
        same = "hosts", "device", "mesh", "target"
        if not topology or any(topology.get(name) != self.topology[name] for name in same):
            return None
        forms = Forms(**topology["forms"])
        if not self.feed.keeps_examples:  # These may be other data, and more of them.
            forms |= Forms(data_on_device=False)
        return self.changed(forms, max(topology["chunk"].values()))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with using(self.target), jax.default_matmul_precision(self.experiment.matmul_precision):
            yield

    @functools.cached_property
    def block_steps(self) -> int:
        sent = jax.tree.leaves(self.abstract_block(1).tasks)
        step_bytes = sum(x.size * x.dtype.itemsize for x in sent) // self.mesh.shape[TASKS]
        return min(max(1, _BLOCK_BYTES // (1 + step_bytes)), _MAX_BLOCK_STEPS)

    def blocks(self, first: int) -> Generator[Block, None, None]:
        """The run's blocks from number `first` on, drawn ahead of their use. Close it when done."""
        numbers = range(first, self.experiment.steps // self.block_steps + 1)
        with contextlib.ExitStack() as stack:
            streams = {}
            for name, slots in self.slots.items():
                addresses = functools.partial(self._addresses, name, self.block_steps)
                streams[name] = self.feed.batches(slots, numbers, addresses)
                stack.callback(streams[name].close)
            for _ in numbers:
                tasks = {name: next(stream) for name, stream in streams.items()}
                yield Block(tasks, self.feed.resident("train"))

    def block(self, number: int, steps: int | None = None) -> Block:
        steps = steps or self.block_steps
        return self._block(lambda name: self.feed.draw(self._addresses(name, steps, number)))

    def one_step(self, seed: int, repeats: int = 1) -> Block:
        """The tasks of step 0 under that seed, as the input of so many steps."""

        def drawn(name: str) -> PyTree:
            addresses = first_step(seed, name, self.slots[name].local_indices(), training=True)
            return self.feed.repeated(addresses, repeats)

        return self._block(drawn)

    def _block(self, drawn: Callable[[str], PyTree]) -> Block:
        tasks = {name: slots.place(drawn(name)) for name, slots in self.slots.items()}
        return Block(tasks, self.feed.resident("train"))

    def abstract_block(self, steps: int) -> Block:
        tasks = {
            name: self.feed.abstract(slots, name, training=True, steps=steps)
            for name, slots in self.slots.items()
        }
        return Block(tasks, self.feed.abstract_resident("train"))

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

    def initial_state(self, meta: Meta | None = None, seed: int | None = None) -> State:
        seed = self.experiment.seed if seed is None else seed
        return self._initialise(np.uint32(seed), self.one_step(seed), meta)

    @functools.cached_property
    def _initialise(self) -> Callable[..., State]:
        return jax.jit(self._initial_state, out_shardings=self.shardings)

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
        count = jax.process_count()
        devices = f"{count} x {self.mesh.size // count} {self.device.device_kind}"
        where = f"on hosts x devices = {devices}"
        return f"{sizes.sum():,} meta-parameters{frozen} {where}\n{self.layout}"

    def _unpadded(self, state: State) -> State:
        return self._map_carries(lambda slots, x: x[: slots.tasks], state)

    def _map_carries(self, function: Callable[[Slots, PyTree], PyTree], state: State) -> State:
        carries = {
            name: jax.tree.map(functools.partial(function, slots), state.carries[name])
            for name, slots in self.slots.items()
        }
        return state._replace(carries=carries)

    def _addresses(self, objective: str, steps: int, block: int) -> Addresses:
        at, indices = block * steps + np.arange(steps), self.slots[objective].local_indices()
        return grid(self.experiment.seed, objective, at, indices, training=True)

    def _initial_state(self, seed: jax.Array, block: Block, meta: Meta | None = None) -> State:
        learner = self.experiment.learner
        meta = meta or _initial_meta(self.experiment, self.examples, seed)
        optimizers, carries = {}, {}
        for name, objective in learner.objectives.items():
            optimizer = self.experiment.per_objective("optimizer")[name]
            optimizers[name] = optimizer.init(only_marked(self.trained[name], meta.params))
            key = functools.partial(addressed_key, seed, f"{name} carry")
            keys = jax.vmap(key)(self.slots[name].indices())
            sent, shared = jax.tree.map(lambda x: x[0], block.tasks[name]), block.resident.shared
            tasks = with_resident(self.feed.build(sent, block.resident), shared)
            axes = None, 0 if shared is None else WithResident(0, None), 0
            carries[name] = jax.vmap(objective.init_carry, axes)(meta, tasks, keys)
        zero = jnp.zeros((), jnp.int32)
        return State(zero, meta, optimizers, carries, skipped=zero, skipped_in_a_row=zero)


def make_plan(
    experiment: Experiment,
    devices: Sequence[jax.Device] | None = None,
    usable_bytes: int | None = None,
) -> Plan:
    """Plans for the devices at hand, or for others with so much memory each.

    All hosts must call this together. Its one collective comes before anything that can fail.
    """
    tasks = experiment.per_objective("tasks")
    use_cpu_devices(limit=max(tasks.values()) * experiment.devices_per_task)
    usable_bytes = usable_bytes or min(hosts.exchange(memory.usable_bytes()))
    mesh = make_mesh(devices or jax.devices(), experiment.devices_per_task)
    examples = {
        name: one_task(experiment, name, training=True) for name in experiment.learner.objectives
    }
    resident = experiment.data.resident
    first = with_resident(next(iter(examples.values())), resident("train"))
    experiment.learner.check(first)
    # Held-out tasks are all alike, unless each split has arrays of its own.
    for split in ("val", "test") if isinstance(first, WithResident) else ("val",):
        experiment.learner.check(with_resident(one_task(experiment, split), resident(split)))
    meta = jax.eval_shape(functools.partial(_initial_meta, experiment, examples), np.uint32(0))
    check_real("The meta-parameters", meta.params)
    values = {}
    for name, example in examples.items():
        objective = experiment.learner.objectives[name]
        key = jax.eval_shape(jax.random.key, 0)
        carry = jax.eval_shape(
            objective.init_carry, meta, with_resident(example, resident("train")), key
        )
        weights = () if objective.sparse else meta.params
        values[name] = sum(x.size for x in jax.tree.leaves((weights, example, carry)))
    frozen = experiment.learner.frozen(meta.params, first)
    trained = {
        name: jax.tree.map(lambda a, b: a and not b, objective.trains(meta.params), frozen)
        for name, objective in experiment.learner.objectives.items()
    }
    if not any(jax.tree.leaves(trained)):
        raise InputError("Every meta-parameter is frozen, so there is nothing to train.")

    target = _target(experiment, mesh, usable_bytes)
    threads = 1 if target.platform == "cpu" else min(usable_cores(), _MAX_THREADS)
    feed = Feed(experiment.data, mesh, bool(target.forms.data_on_device), threads)
    slots = _slots(experiment, mesh, target, values)
    return Plan(experiment, target, feed, usable_bytes, examples, values, slots, trained)


def chunk_width(target: Target, task_values: int) -> int:
    """The most tasks that a device should start by working on at once."""
    return max(1, (_CPU_CHUNK_VALUES if target.platform == "cpu" else _CHUNK_VALUES) // task_values)


def one_task(experiment: Experiment, split: str, training: bool = False) -> PyTree:
    """The first task of a split, in NumPy."""
    first = first_step(experiment.data.seed, split, np.arange(1), training)
    batch = experiment.data.sample(first)
    for path, x in by_path(batch).items():
        if np.shape(x)[:1] != (1,):
            raise InputError(
                f"A source must return arrays with a row for each task, but for one task "
                f"{'/'.join(path)} has shape {list(np.shape(x))}. If tasks differ in size, pad "
                "them to one size, stack them, and give `support_mask` and `query_mask`."
            )
    task = jax.tree.map(lambda x: x[0], batch)
    if isinstance(task, Episode):
        check_episode(task)
    return task


def _target(experiment: Experiment, mesh: Mesh, usable_bytes: int) -> Target:
    platform, forms = usual(experiment.target or mesh.devices.flat[0].platform)
    # Each device of a CPU would hold one more copy of what the host has already.
    if platform != "cpu" and isinstance(sample := experiment.data.sample, Indexed):
        size = sum(x.nbytes for x in jax.tree.leaves(sample.examples))
        forms |= Forms(data_on_device=size <= _DATA_SHARE * usable_bytes)
    return Target(platform, forms | experiment.forms)


def _slots(
    experiment: Experiment, mesh: Mesh, target: Target, values: dict[str, int], most: int = 2**31
) -> dict[str, Slots]:
    tasks = experiment.per_objective("tasks")
    return {
        name: Slots.fit(
            mesh, tasks[name], experiment.chunk or min(most, chunk_width(target, count))
        )
        for name, count in values.items()
    }


def _initial_meta(experiment: Experiment, examples: dict[str, PyTree], seed: jax.Array) -> Meta:
    task = with_resident(next(iter(examples.values())), experiment.data.resident("train"))
    return experiment.learner.init(addressed_key(seed, "init"), task)
