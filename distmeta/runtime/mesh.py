"""The device mesh, and moving arrays between it and the hosts."""

import contextlib
import itertools
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distmeta.core.cores import usable_cores
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree

TASKS = "tasks"  # Devices along this axis work on different tasks,
WITHIN = "within"  # and along this one they share a task.


def use_cpu_devices(limit: int | None = None, exactly: int | None = None) -> None:
    """Makes each core a device, up to `limit`, unless the count is set already.

    That is faster than one device with many threads, and is the code path that a pod runs.
    """
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if chosen or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    cores = usable_cores()
    with contextlib.suppress(RuntimeError):  # JAX has started, and the count is fixed.
        jax.config.update("jax_num_cpu_devices", exactly or min(cores, limit or cores))


def make_mesh(devices: Sequence[jax.Device], devices_per_task: int) -> Mesh:
    """Within each slice, the devices of a row are neighbours on the chips' own network."""

    def slice_of(device: jax.Device) -> int:
        # On a CPU or GPU, JAX calls each host a slice, and a task may well span several.
        return getattr(device, "slice_index", 0) if device.platform == "tpu" else 0

    def rows(devices: list[jax.Device]) -> np.ndarray:
        if len(devices) % devices_per_task:
            raise InputError(
                f"DEVICES_PER_TASK is {devices_per_task}, which does not divide the {len(devices)} "
                "devices of a slice. Change it, or --cpu-devices on a CPU."
            )
        shape = len(devices) // devices_per_task, devices_per_task
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)

    devices = sorted(devices, key=lambda d: (slice_of(d), d.process_index, d.id))
    slices = [rows(list(some)) for _, some in itertools.groupby(devices, slice_of)]
    return Mesh(np.concatenate(slices), (TASKS, WITHIN))


def weight_sharding(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """Splits the longest axis that the devices of a task divide evenly, if there is one."""
    ways = mesh.shape[WITHIN]
    even = [axis for axis, size in enumerate(shape) if ways > 1 and size % ways == 0]
    longest = max(even, key=shape.__getitem__, default=None)
    spec = [] if longest is None else [*[None] * longest, WITHIN]
    return NamedSharding(mesh, PartitionSpec(*spec))


def to_host(tree: PyTree) -> PyTree:
    """A whole NumPy copy on every host. All hosts must call this together."""

    def fetch(x: jax.Array) -> np.ndarray:
        local = x.is_fully_addressable or x.is_fully_replicated
        return np.array(x if local else multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(fetch, tree)


def to_devices(tree: PyTree, like: PyTree) -> PyTree:
    """Places arrays that every host holds whole, with the dtypes and shardings of `like`."""

    def place(x: np.ndarray, target: jax.ShapeDtypeStruct) -> jax.Array:
        whole = np.array(x, target.dtype)
        return jax.make_array_from_callback(target.shape, target.sharding, whole.__getitem__)

    return jax.tree.map(place, tree, like)
