"""Tests and times distmeta on a GPU, and stops in time with whatever it has by then.

Usage: python -m tools.gpu [--data OMNIGLOT]

It installs nothing. The tests need pytest and hypothesis, and PyTorch is timed if it is there.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing.pool
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tools.benchmark import forms, peers
from tools.benchmark.workloads import WORKLOADS

_TESTS = (
    "tests/kernels/test_forms.py",
    "tests/runtime/test_feed.py",
    "tests/runtime/test_tuning.py",
)
_TRAINING_SHARE = 0.3  # Of the time, kept for the last part.
_TIMING_SECONDS = 15  # For one workload.


def main(options: argparse.Namespace) -> bool:
    end = time.monotonic() + 60 * options.minutes
    timing_end = end - _TRAINING_SHARE * 60 * options.minutes
    # Many processes share the device.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_PLATFORMS"] = "cpu" if options.rehearse else "cuda,cpu"
    os.environ["DISTMETA_TEST_PLATFORM"] = os.environ["JAX_PLATFORMS"]
    target = "gpu" if options.rehearse else None
    libraries = ["distmeta", peers.JAX] + ["PyTorch"] * bool(importlib.util.find_spec("torch"))
    jobs = [(label, library) for label in options.workloads for library in libraries]

    with contextlib.ExitStack() as stack:
        tests = [stack.enter_context(_started("pytest", "-q", name)) for name in _TESTS]
        spawn = multiprocessing.get_context("spawn")
        workers = {job: stack.enter_context(spawn.Pool(1)) for job in jobs}
        compiling_end = timing_end - _TIMING_SECONDS * len(options.workloads)
        last_start = compiling_end - (compiling_end - time.monotonic()) / 3
        pending = {
            job: worker.apply_async(forms.prepare, (*job, target, last_start))
            for job, worker in workers.items()
        }
        gradients = {job: _result(job, result, compiling_end) for job, result in pending.items()}
        passed = [_finished(process, compiling_end) for process in tests]
        for job in [job for job in jobs if not gradients[job]]:
            workers.pop(job).terminate()  # Nothing else may run while one is timed.
        rates = {
            job: _result(job, worker.apply_async(forms.steps_per_second), timing_end)
            for job, worker in workers.items()
        }
    _print_tables(options.workloads, rates, gradients)

    with tempfile.TemporaryDirectory() as folder:
        arguments = ["omniglot_maml", "--workdir", folder, "-p", f"STEPS={options.steps}"]
        arguments += ["-p", f"Experiment.target={target!r}"]
        arguments += ["--data", options.data] if options.data else []
        with _started("distmeta", "train", *arguments) as training:
            passed.append(_finished(training, end))
    return all(passed) and all(rates.get(job) for job in jobs)


def _print_tables(labels: list[str], rates: dict, gradients: dict) -> None:
    speeds, cosines = defaultdict(dict), defaultdict(dict)
    exact = {job[0]: each["distmeta"] for job, each in gradients.items() if "distmeta" in each}
    for job, each in rates.items():
        for name, rate in each.items():
            speeds[name][job[0]] = f"{float(f'{rate * WORKLOADS[job[0]].tasks:.3g}'):,.8g}"
            if job[0] in exact:
                cosines[name][job[0]] = f"{forms.cosine(exact[job[0]], gradients[job][name]):.6f}"
    for title, table in (("Tasks per second", speeds), ("Cosine of the meta-gradient", cosines)):
        rows = [[title, *labels], ["---"] + ["---:"] * len(labels)]
        rows += [[name, *(row.get(label, "-") for label in labels)] for name, row in table.items()]
        print("", *(f"| {' | '.join(row)} |" for row in rows), "", sep="\n", flush=True)


@contextlib.contextmanager
def _started(module: str, *arguments: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as process:
        try:
            yield process
        finally:
            process.kill()


def _finished(process: subprocess.Popen, end: float) -> bool:
    try:
        return process.wait(max(0, end - time.monotonic())) == 0
    except subprocess.TimeoutExpired:
        process.kill()
        print(f"Out of time: {process.args}", flush=True)
        return False


def _result(job: tuple, result: multiprocessing.pool.AsyncResult, end: float) -> dict:
    try:
        return result.get(max(0, end - time.monotonic()))
    except Exception as error:  # One contender's failure must not cost the others' figures.
        print(f"No figures for {job[1]} on {job[0]}: {error!r}", flush=True)
        return {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.gpu", description=__doc__)
    parser.add_argument("--data", type=os.path.abspath, help="Omniglot, or it is downloaded")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2000, help="of omniglot_maml")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--rehearse", action="store_true", help="take a GPU's path on the CPU")
    sys.exit(0 if main(parser.parse_args()) else 1)
