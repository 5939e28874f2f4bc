"""Runs `distmeta train` on this machine, as one process or as several hosts on loopback."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from distmeta.cli.startup import count
from distmeta.core.cores import usable_cores

TRAIN = (sys.executable, "-m", "distmeta", "train")
_GRACE_SECONDS = 10  # Once one host has ended, for the others to end by themselves.


def host_commands(arguments: Sequence[str], hosts: int) -> list[list[str]]:
    """One command for each host. They share out the cores, unless `arguments` says otherwise."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    devices = max(1, usable_cores() // hosts)
    common = [
        f"--cpu-devices={devices}",
        f"--coordinator={coordinator}",
        f"--num-processes={hosts}",
    ]
    return [[*TRAIN, *common, f"--process-id={i}", *arguments] for i in range(hosts)]


def supervise(commands: Sequence[Sequence[str]]) -> int:
    """Runs the hosts, passing signals on, and returns their exit status with none left behind."""
    processes: list[subprocess.Popen] = []

    def ask_to_stop(*_: object) -> None:
        for process in processes:
            process.terminate()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, ask_to_stop)
    try:
        processes.extend(map(subprocess.Popen, commands))
        while all(process.poll() is None for process in processes):
            time.sleep(0.1)
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    statuses = {process.wait() for process in processes}
    return statuses.pop() if statuses in ({0}, {2}, {42}) else 1


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--hosts", type=count, default=1)
    options, arguments = parser.parse_known_args()
    # The first word that is not the value of an option is the recipe.
    words = [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if not word.startswith("-")
        and (not before.startswith("-") or before == "--dry-run" or "=" in before)
    ]
    recipes = [] if words else ["sinusoid_maml"]
    # Of two --workdir options the later one counts, so the user's wins.
    arguments = [f"--workdir=runs/{Path([*words, *recipes][0]).stem}", *recipes, *arguments]
    if options.hosts == 1:
        os.execv(sys.executable, [*TRAIN, *arguments])
    sys.exit(supervise(host_commands(arguments, options.hosts)))


if __name__ == "__main__":
    main()
