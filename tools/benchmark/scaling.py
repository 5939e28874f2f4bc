"""Throughput of workload C on one and on two hosts, each a process held to one core (Linux).

Usage: .venv/bin/python -m tools.benchmark.scaling
"""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from launch.local import host_commands
from tools.benchmark import ours
from tools.benchmark.workloads import WORKLOADS


def tasks_per_second(hosts: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ours.train_arguments(WORKLOADS["C"], 5 * hosts, Path(folder))
        commands = host_commands([*arguments, "--cpu-devices=1"], hosts)
        processes = [
            subprocess.Popen(["taskset", "-c", str(core), *command], stdout=subprocess.DEVNULL)
            for core, command in zip(sorted(os.sched_getaffinity(0)), commands, strict=False)
        ]
        if any([process.wait() for process in processes]):  # noqa: C419 (wait for all)
            raise RuntimeError("A host failed.")
        return ours.logged_rate(Path(folder))


if __name__ == "__main__":
    rounds = [(tasks_per_second(1), tasks_per_second(2)) for _ in range(3)]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    print(f"Tasks per second: {one:.1f} on one host, {two:.1f} on two ({two / one:.2f}x)")
