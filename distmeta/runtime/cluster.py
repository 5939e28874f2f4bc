"""Joins this process to its cluster, if it has one. Must run before JAX touches a device."""

import glob
import importlib.util
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from distmeta.core.errors import InputError
from distmeta.runtime import hosts
from distmeta.runtime.jax_internals import listen_only_on
from distmeta.runtime.mesh import use_cpu_devices

# A host that has been silent for this long counts as dead, and the others exit.
_HEARTBEAT_SECONDS = 30


class Address(NamedTuple):
    coordinator: str
    processes: int
    process_id: int


def detect(environment: Mapping[str, str]) -> str | None:
    """JAX's name for the kind of cluster that this process is in, from local evidence only."""
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return "slurm"
    if environment.get("JAX_PLATFORMS") == "cpu":
        return None
    if "TPU_WORKER_HOSTNAMES" in environment:
        pod = "," in environment["TPU_WORKER_HOSTNAMES"] or "MEGASCALE_NUM_SLICES" in environment
        return "gketpu" if pod else None
    has_chips = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
    return "gcetpu" if has_chips and importlib.util.find_spec("libtpu") else None


def stay_alone() -> None:
    """A TPU's chips would wait for those of the whole slice, so one worker takes its CPU."""
    if not jax.config.values["jax_platforms"] and detect(os.environ) in ("gketpu", "gcetpu"):
        jax.config.update("jax_platforms", "cpu")


def join(address: Address | None) -> None:
    _connect(address)
    is_asked_for = jax.config.values["jax_platforms"] == "cpu"
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0" and not is_asked_for:
        with hosts.together():
            if jax.default_backend() == "cpu":
                raise InputError(
                    "This job holds GPUs, but JAX finds none, and would train on the CPU. Run "
                    "`tools/setup.sh cuda`, or set JAX_PLATFORMS=cpu if you mean that."
                )


def _connect(address: Address | None) -> None:
    options: dict[str, Any]
    if address:
        options = {
            "coordinator_address": address.coordinator,
            "num_processes": address.processes,
            "process_id": address.process_id,
            "cluster_detection_method": "deactivate",
        }
        host = address.coordinator.rpartition(":")[0].strip("[]")
        if host in ("localhost", "::1") or host.startswith("127."):
            options["coordinator_bind_address"] = address.coordinator
            listen_only_on(host)
    elif kind := detect(os.environ):
        options = {"cluster_detection_method": kind}
    else:
        return
    # That service would take over SIGTERM, and cannot stop a loop that takes many steps at once.
    jax.config.update("jax_enable_preemption_service", False)
    use_cpu_devices()
    jax.distributed.initialize(
        **options,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    hosts.exchange(None)  # Connect now, before uneven work such as preparing data.
