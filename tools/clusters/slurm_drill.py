"""Puts launch/slurm.sh through a real, private SLURM, with two ranks that find each other by it.

Usage, as root on Debian: .venv/bin/python -m tools.clusters.slurm_drill
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tools.clusters import isolation
from tools.clusters.private_slurm import private_slurm
from tools.fault_drill import outcome

_SCRIPT = Path(__file__).parents[2] / "launch/slurm.sh"
_SHAPE = "--nodes=1", "--ntasks-per-node=2", "--gres=gpu:2", "--cpus-per-task=1"
# Only a signal saves this run, and it is slow until the file `hurry` is there.
_RECIPE = """
import pace
include "sinusoid_maml.gin"
STEPS = 6000
LOG_EVERY = 50
EVAL_EVERY = None
CHECKPOINT_EVERY = None
Experiment.actions = [@Action()]
Action.function = @dawdle
Action.every = 10
"""
_PACE = """
import os, time, gin

@gin.configurable
def dawdle(step, meta):
    time.sleep(0 if os.path.exists("hurry") else 0.5)
"""


def slurm(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True).strip()


class Job:
    def __init__(self, name: str, *options: str, limit: float = 100, devices: int = 1):
        self.workdir, self._log = Path(name).absolute(), Path(f"{name}.log")
        job = [f"--chip-hours={limit}", "drill.gin", f"--workdir={self.workdir}"]
        job += [f"--cpu-devices={devices}"] * bool(devices)
        self._log.write_text("")
        self.id = slurm("sbatch", "--parsable", f"-o{self._log}", *_SHAPE, *options, _SCRIPT, *job)

    @property
    def log(self) -> str:
        return self._log.read_text()

    def __getitem__(self, field: str) -> str:
        return re.search(rf"\b{field}=(\S+)", slurm("scontrol", "show", "job", self.id))[1]

    def wait(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 400
        while not condition():
            assert time.monotonic() < deadline, self.log
            time.sleep(0.5)

    def trains(self, attempt: int) -> None:
        """Waits until that attempt has logged a step."""
        self.wait(lambda: "/6000" in "".join(self.log.split("meta-parameters")[attempt:]))

    def ends(self) -> tuple[str, str]:
        self.wait(lambda: self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"))
        return self["JobState"], self["ExitCode"].partition(":")[0]

    def finishes(self) -> None:
        Path("hurry").touch()
        assert self.ends() == ("COMPLETED", "0"), self.log
        assert outcome(self.workdir) == outcome(Path("unbroken"))
        Path("hurry").unlink()

    def steps(self, words: str) -> list[int]:
        return sorted({int(step) for step in re.findall(rf"{words} step (\d+)", self.log)})


def preempt() -> None:
    slurm("sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true")


def requeued() -> None:
    """by its time limit, a preemption with no grace time, and an administrator"""
    job = Job("requeued", "--time=6")
    job.trains(1)
    job.wait(lambda: job["Restarts"] == "1")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.trains(2)
    preempt()
    job.trains(3)
    slurm("scontrol", "requeue", job.id)
    job.trains(4)
    job.finishes()
    assert job["Restarts"] == "3"
    assert len(saved := job.steps("saved at")) == 3, job.log
    assert job.steps("Resuming from") == saved


def preempted_with_grace() -> None:
    """it saves at the first signal, and runs again"""
    job = Job("graceful", "--partition=graceful")
    job.trains(1)
    preempt()
    job.trains(2)
    job.finishes()
    assert job.steps("Resuming from") == job.steps("saved at") != [], job.log


def cancelled() -> None:
    """it saves and stays cancelled, and a new job resumes"""
    job = Job("cancelled")
    job.trains(1)
    slurm("scancel", job.id)
    assert (job.ends()[0], job["Restarts"]) == ("CANCELLED", "0")
    saved, again = job.steps("saved at"), Job("cancelled")
    again.finishes()
    assert again.steps("Resuming from") == saved != []


def limited() -> None:
    """the chip-hours become its time limit, and it is not requeued"""
    job = Job("limited", "--signal=TERM@500", limit=0.34)
    assert (job.ends(), job["TimeLimit"], job["Restarts"]) == (("FAILED", "1"), "00:10:00", "0")
    assert job.steps("saved at")
    assert "The limit of 0.34 chip-hours is reached" in job.log


def without_cuda() -> None:
    """it does not train on the CPU"""
    job = Job("no-cuda", "--export=ALL,JAX_PLATFORMS=", devices=0)
    assert (job.ends(), "This job holds GPUs" in job.log) == (("FAILED", "2"), True), job.log


if __name__ == "__main__":
    programs = {"ip": "iproute2", "munged": "munge", "sbatch": "slurm-client"}
    isolation.install(programs | {"slurmctld": "slurmctld", "slurmd": "slurmd"})
    isolation.keep_to_loopback()
    os.environ |= {"JAX_PLATFORMS": "cpu", "DISTMETA_VENV": sys.prefix}
    with tempfile.TemporaryDirectory() as scratch, private_slurm(Path(scratch)):
        os.chdir(scratch)
        for name, text in {"drill.gin": _RECIPE, "pace.py": _PACE, "hurry": ""}.items():
            Path(name).write_text(text)
        assert Job("unbroken").ends() == ("COMPLETED", "0")
        Path("hurry").unlink()
        print(slurm("sbatch", "--version"))
        for scenario in (without_cuda, cancelled, requeued, preempted_with_grace, limited):
            scenario()
            print(f"{scenario.__name__}: {scenario.__doc__}.", flush=True)
