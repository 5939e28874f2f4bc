"""The accelerators that a job can be planned for, and stand-ins for them that only compile."""

import contextlib
import os
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from distmeta.core.errors import InputError


class _Gpu(NamedTuple):
    generation: int
    cores: int
    lanes: int  # Of a core.
    gigahertz: float
    memory_bytes: int
    bytes_per_second: int
    cache_bytes: int
    core_bytes: int  # Of shared memory.


class _Tpu(NamedTuple):
    memory_bytes: int  # Of a device.
    numbered: int  # How much each device adds to the number in the type's name.
    axes: int  # Of the network, where a device is a chip. Otherwise 0.


_GPUS = {
    "a100": _Gpu(8, 108, 64, 1.41, 85_100_068_864, 2_039_040_000_000, 41_943_040, 167_936),
    "h100": _Gpu(9, 132, 128, 1.98, 84_929_347_584, 3_352_320_000_000, 52_428_800, 233_472),
    "b200": _Gpu(10, 148, 128, 1.965, 191_502_876_672, 7_672_320_000_000, 132_644_864, 233_472),
}
_TPUS = {
    "v2": _Tpu(8 << 30, 1, 0),
    "v3": _Tpu(16 << 30, 1, 0),
    "v4": _Tpu(32 << 30, 2, 3),
    "v5e": _Tpu(16 << 30, 1, 2),
    "v5p": _Tpu(95 << 30, 2, 3),
    "v6e": _Tpu(32 << 30, 1, 2),
}
_GPUS_A_HOST = 8
_GPU_SHARE = 0.75  # Of its memory, what JAX reserves by default.


class Chips(NamedTuple):
    kind: str
    devices: int

    @classmethod
    def named(cls, name: str, count: int | None) -> "Chips":
        """`name` is a GPU, or a TPU type such as "v5e-64", which says how many there are."""
        kind, _, number = name.lower().replace("v5litepod", "v5e").partition("-")
        if kind in _GPUS and not number:
            return cls(kind, count or 1)
        if kind not in _TPUS or not re.fullmatch(r"[1-9]\d{0,3}", number):
            raise InputError(
                f"There is no target {name!r}. Use {', '.join(_GPUS)}, or a TPU type such as "
                f"v5e-64, of the generations {', '.join(_TPUS)}."
            )
        in_a_slice = -(-int(number) // _TPUS[kind].numbered)
        if count and count != in_a_slice:
            raise InputError(f"{name} has {in_a_slice} devices, but --devices is {count}.")
        return cls(kind, in_a_slice)

    @property
    def platform(self) -> str:
        return "gpu" if self.kind in _GPUS else "tpu"

    @property
    def memory_bytes(self) -> int:
        return (_GPUS[self.kind] if self.kind in _GPUS else _TPUS[self.kind]).memory_bytes

    @property
    def usable_bytes(self) -> int:
        share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", _GPU_SHARE))
        return int(self.memory_bytes * (share if self.platform == "gpu" else 1))

    def stand_ins(self) -> list[jax.Device] | None:
        """Devices of the real compiler, if JAX's CUDA plug-in or libtpu is installed."""
        with contextlib.suppress(RuntimeError):
            return (_gpus if self.platform == "gpu" else _tpus)(self.kind, self.devices)
        return None


def _gpus(kind: str, count: int) -> list[jax.Device]:
    layout = f"1x{-(-count // _GPUS_A_HOST)}x{min(count, _GPUS_A_HOST)}"
    options = {"target_config": _description(_GPUS[kind]), "topology": layout}
    return topologies.get_topology_desc(kind, "cuda", **options).devices[:count]


def _tpus(kind: str, count: int) -> list[jax.Device] | None:
    """A slice whose sides are powers of two, as nearly equal as they can be."""
    axes, doublings = _TPUS[kind].axes, count.bit_length() - 1
    if not axes or count < 4 or count != 2**doublings:
        return None
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # This is no TPU machine.
    sides = sorted(2 ** len(range(axis, doublings, axes)) for axis in range(axes))
    layout = "x".join(map(str, sorted(sides, key=lambda side: side == 1)))  # As in 2x2x1.
    return topologies.get_topology_desc(f"{kind}:{layout}", "tpu").devices


def _description(gpu: _Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    return f"""
        platform_name: "CUDA"
        runtime_version {{ major: 12 minor: 9 }}
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {gpu.generation} }}
          core_count: {gpu.cores}
          fpus_per_core: {gpu.lanes}
          clock_rate_ghz: {gpu.gigahertz}
          device_memory_size: {gpu.memory_bytes}
          memory_bandwidth: {gpu.bytes_per_second}
          l2_cache_size: {gpu.cache_bytes}
          shared_memory_per_core: {gpu.core_bytes}
          shared_memory_per_block_optin: {gpu.core_bytes - 1024}
          shared_memory_per_block: {48 * 1024}
          registers_per_core_limit: {2**16}
          registers_per_block_limit: {2**16}
          threads_per_core_limit: 2048
          threads_per_block_limit: 1024
          threads_per_warp: 32
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: {2**16 - 1}
          block_dim_limit_z: {2**16 - 1}
        }}"""
