"""Hits a run of several real processes with random faults, and checks that nothing is lost.

Usage: .venv/bin/python -m tools.fault_drill [--faults 50] [--hosts 2] [--seed 0]
"""

import argparse
import collections
import contextlib
import json
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from launch.local import host_commands

# Each fault, and how often it is drawn. A freeze is rare as it takes half a minute to notice.
FAULTS = {
    "kill": 4,
    "kill in mid-save": 3,
    "kill while starting": 1,
    "terminate": 3,
    "interrupt": 1,
    "truncate": 2,
    "flip a bit": 2,
    "freeze": 0.6,
}
_SIGNALS = {"terminate": signal.SIGTERM, "interrupt": signal.SIGINT, "freeze": signal.SIGSTOP}
_SURVIVOR_SECONDS = 60


@contextlib.contextmanager
def running(commands: Sequence[Sequence[str]], log: Path) -> Iterator[list[subprocess.Popen]]:
    """Starts the hosts with no supervisor, so that they alone must notice a fault."""
    with log.open("ab") as output:
        hosts = [subprocess.Popen(command, stdout=output, stderr=output) for command in commands]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def wait_for(condition: Callable[[], object], hosts: Sequence[subprocess.Popen]) -> None:
    """Returns once the condition holds or a host has ended."""
    deadline = time.monotonic() + 300
    while not condition() and all(host.poll() is None for host in hosts):
        assert time.monotonic() < deadline, "The hosts make no progress."
        time.sleep(0.002)


def outcome(workdir: Path) -> tuple[str, list[tuple[int, str, float]]]:
    """The final weights' digest, and each logged step with its validation loss."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    log = [(x["step"], x["split"], x["loss"] * (x["split"] == "val")) for x in lines]
    return json.loads((workdir / "result.json").read_text())["params_sha256"], log


def drill(faults: Sequence[str], hosts: int, steps: int, seed: int, folder: Path) -> dict:
    """Returns, for each kind of fault, the seconds that the other hosts took to exit."""
    rng, log = random.Random(seed), folder / "log"
    cadences = {"STEPS": steps, "LOG_EVERY": 50, "CHECKPOINT_EVERY": 200, "EVAL_EVERY": 500}
    settings = [f"--gin_param={name}={value}" for name, value in cadences.items()]

    def start(workdir: Path) -> contextlib.AbstractContextManager[list[subprocess.Popen]]:
        arguments = ["sinusoid_maml", f"--workdir={workdir}", "--cpu-devices=1", *settings]
        return running(host_commands(arguments, hosts), log)

    def finish(workdir: Path) -> tuple:
        with start(workdir) as processes:
            assert [p.wait(1800) for p in processes] == [0] * hosts, log.read_text()[-3000:]
        return outcome(workdir)

    expected, waits, runs = finish(folder / "unbroken"), collections.defaultdict(list), 0
    for number, fault in enumerate(faults, 1):
        while (seconds := _strike(fault, start, folder / f"run-{runs}", log, rng)) is None:
            # The run ended before the fault landed. Go on with a new one.
            assert finish(folder / f"run-{runs}") == expected
            runs += 1
        waits[fault].append(seconds)
        print(f"{number}. {fault}: the others exited in {seconds:.1f} s", flush=True)
    assert finish(folder / f"run-{runs}") == expected, "The result differs from the unbroken run's."
    corruptions = len(waits.get("truncate", []) + waits.get("flip a bit", []))
    assert len(list(folder.glob("run-*/checkpoints/*.damaged-*"))) == corruptions
    return waits


def _strike(
    fault: str, start: Callable, workdir: Path, log: Path, rng: random.Random
) -> float | None:
    def saved() -> set[Path]:
        return {path for path in workdir.glob("checkpoints/*") if path.name.isdigit()}

    def lines(text: bytes) -> int:
        return log.read_bytes().count(text)

    launches, before = lines(b"meta-parameters on"), saved()
    with start(workdir) as hosts:
        wait_for(lambda: lines(b"meta-parameters on") > launches, hosts)
        if fault == "kill in mid-save":
            wait_for(lambda: any(workdir.glob("checkpoints/*checkpoint-tmp")), hosts)
        elif fault != "kill while starting":
            wait_for(lambda: saved() - before, hosts)
        time.sleep(rng.uniform(0, 0.03 if fault == "kill in mid-save" else 0.4))
        # Only the leader writes checkpoints, so only its death can tear one.
        victim = hosts[0] if fault == "kill in mid-save" else rng.choice(hosts)
        victim.send_signal(_SIGNALS.get(fault, signal.SIGKILL))
        struck = time.monotonic()
        statuses = [host.wait(_SURVIVOR_SECONDS) for host in hosts if host is not victim]
        seconds = time.monotonic() - struck
        if (workdir / "result.json").exists():
            return None
        if fault in ("terminate", "interrupt"):
            assert {*statuses, victim.wait(_SURVIVOR_SECONDS)} == {42}, log.read_text()[-3000:]
        assert all(statuses), "A host outlived another and reported success."

    if fault in ("truncate", "flip a bit"):
        latest = max(saved(), key=lambda path: int(path.name))
        file = max(latest.glob("state/**/d/*"), key=lambda path: path.stat().st_size)
        content = bytearray(file.read_bytes())
        at = rng.randrange(len(content) // 2)  # The end holds an index that is never read.
        content[at] ^= 1 << rng.randrange(8)
        file.write_bytes(content[:at] if fault == "truncate" else content)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faults = random.Random(options.seed).choices([*FAULTS], [*FAULTS.values()], k=options.faults)
    folder = Path(tempfile.mkdtemp(prefix="fault-drill-"))
    print(f"The runs and their log are in {folder}", flush=True)
    waits = drill(faults, options.hosts, options.steps, options.seed, folder)
    print("| Fault | Times | Slowest exit of the other hosts |\n| --- | ---: | ---: |")
    for fault in filter(waits.__contains__, FAULTS):
        print(f"| {fault} | {len(waits[fault])} | {max(waits[fault]):.1f} s |")
    print(f"After {len(faults)} faults, the weights and the log equal the unbroken run's.")


if __name__ == "__main__":
    main()
