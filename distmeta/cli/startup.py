"""The options and the start-up that every command which computes has in common."""

import argparse
import logging
import os
import re

from distmeta.core.errors import InputError


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, but is {text!r}")
    return int(text)


def add_recipes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipes",
        nargs="+",
        metavar="RECIPE",
        help="a shipped name or a .gin file; later ones override earlier ones",
    )


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="PATH", help="read the data here, or on gs://")
    parser.add_argument(
        "-p",
        "--gin_param",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a gin binding, such as WAYS=20; may be repeated",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    devices = parser.add_argument_group("devices", "TPU pods and SLURM jobs are detected.")
    devices.add_argument(
        "--cpu-devices", type=count, metavar="N", help="run on N CPU devices a host"
    )
    devices.add_argument("--coordinator", metavar="HOST:PORT", help="the address of host 0")
    devices.add_argument("--num-processes", type=count, metavar="N")
    devices.add_argument("--process-id", type=int, metavar="I")


def start_alone() -> None:
    """Starts a command that runs on this host only, even if that is one of a pod."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    start(parser.parse_args([]), join_cluster=False)


def start(options: argparse.Namespace, *, join_cluster: bool = True) -> None:
    """Sets up devices, the cluster, the compilation cache and logging."""
    flags = (options.coordinator, options.num_processes, options.process_id)
    if any(flag is not None for flag in flags):
        if None in flags:
            raise InputError("--coordinator, --num-processes and --process-id go together.")
        if not re.fullmatch(r".+:\d{1,5}", options.coordinator):
            raise InputError(f"--coordinator must be HOST:PORT, but is {options.coordinator!r}.")
        if options.process_id not in range(options.num_processes):
            raise InputError(f"--process-id must be from 0 to {options.num_processes - 1}.")
    if options.cpu_devices:
        os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("EPATH_USE_TF", "0")
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")  # NVLink's switches add in an order that varies.

    import jax

    from distmeta.runtime import cluster, hosts
    from distmeta.storage import compiled

    if options.cpu_devices:
        jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    if join_cluster:
        cluster.join(cluster.Address(*flags) if options.coordinator else None)
    else:
        cluster.stay_alone()
    compiled.keep_in_cache()

    log = logging.getLogger("distmeta")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO if hosts.is_leader() else logging.ERROR)
