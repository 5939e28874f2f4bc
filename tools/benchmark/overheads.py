"""What a run pays beside its steps: starting, input, saving, restoring and evaluating.

Usage: .venv/bin/python -m tools.benchmark.overheads [PATH OF OMNIGLOT]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from etils import epath

from distmeta.config import recipes
from distmeta.config.load import load
from distmeta.core.addresses import grid
from distmeta.core.named_arrays import named_arrays
from distmeta.runtime.plan import make_plan
from distmeta.storage.checkpoint_format import Saved
from distmeta.storage.checkpoints import Checkpoints

COMMAND = [sys.executable, "-m", "distmeta"]


def row(title: str, figure: str) -> None:
    print(f"| {title} | {figure} |", flush=True)


def seconds(function, rounds: int = 3) -> float:
    """The median, after one call to warm the caches."""

    def once() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return statistics.median([once() for _ in range(1 + rounds)][1:])


def run(*arguments: object) -> None:
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, capture_output=True)


def until_first_step(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [*COMMAND, "train", *arguments, "-pLOG_EVERY=1", "--workdir", folder]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith("step 1/"))
            process.kill()


def saving_and_restoring(experiment, folder: Path) -> tuple[float, float, float]:
    """Seconds to the end of the background write, seconds to restore, and megabytes."""
    plan, steps = make_plan(experiment), iter(range(99))
    state, checkpoints = plan.initial_state(), Checkpoints(epath.Path(folder), keep=1)
    (folder / "checkpoints").mkdir(parents=True)

    def save() -> None:
        checkpoints.save(next(steps), Saved(named_arrays(plan.portable(state)), 0.0))
        checkpoints.wait()

    size = sum(x.nbytes for x in named_arrays(state).values())
    return seconds(save), seconds(checkpoints.latest), size / 1e6


def main(data: str | None, home: Path) -> None:
    for argument in ("--help", "recipes"):
        row(f"`distmeta {argument}`", f"{seconds(lambda x=argument: run(x)):.2f} s")
    omniglot = ["omniglot_maml", *["--data", data] * bool(data)]
    for arguments in (["sinusoid_maml"], omniglot):
        first = seconds(lambda x=arguments: until_first_step(x))
        row(f"To the first step of `{arguments[0]}`, with a warm cache", f"{first:.1f} s")

    run("train", *omniglot, "-pSTEPS=500", "--workdir", home / "run")
    lines = map(json.loads, (home / "run/metrics.jsonl").read_text().splitlines())
    last = [line for line in lines if line["split"] == "train"][-1]
    row("Its wait for input", f"{last['input_wait']:.2%}")
    row("`eval`, 1,000 episodes", f"{seconds(lambda: run('eval', home / 'run'), 1):.1f} s")

    experiment, _ = load([recipes.find("omniglot_maml")], [], data)
    tasks = grid(0, "train", np.arange(32), np.arange(8), training=True)
    rate = len(tasks) / seconds(lambda: experiment.data.sample(tasks), 21)
    row("Its tasks that one core draws in a second", f"{rate:,.0f}")
    save, restore, size = saving_and_restoring(experiment, home / "small")
    share = save * last["tasks_per_second"] / (experiment.checkpoint_every * experiment.tasks)
    row(f"Saving its {size:.1f} MB, and restoring them", f"{save:.2f} s, {restore:.2f} s")
    row("Saving, as a share of training", f"{share:.2%}")

    files = [recipes.find(name) for name in ("omniglot_maml", "models/resnet12.gin")]
    save, restore, size = saving_and_restoring(load(files, [], data)[0], home / "large")
    row(f"Saving ResNet-12's {size:.0f} MB, and restoring them", f"{save:.2f} s, {restore:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(next(iter(sys.argv[1:]), None), Path(scratch))
