"""Times distmeta and its peers on each workload, and prints a table of tasks per second."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tools.benchmark import ours, peers
from tools.benchmark.workloads import WORKLOADS, Workload, initial_weights, random_batch


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function in a new process, so that no two libraries share threads or a GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_ours(workload: Workload, steps_per_line: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return ours.tasks_per_second(workload, steps_per_line, Path(folder))


def run_workload(label: str, names: list[str], seconds: float) -> dict[str, float]:
    workload = WORKLOADS[label]
    expected = alone(ours.gradient, workload, initial_weights(workload), random_batch(workload, 0))
    rates = {}
    for name in names:
        # Vectorised convolutions take many minutes to compile, and lose to a loop on big tasks.
        if name == "torch.compile(vmap)" and workload.inner_steps > 1:
            continue
        for channels_last in peers.layouts(name, workload):
            error, rate = alone(peers.measure, name, workload, channels_last, expected, seconds)
            note = ", channels last" if channels_last else ""
            print(f"{label} {name}{note}: {rate:,.2f}/s, off by {error:.0e}", file=sys.stderr)
            rates[name] = max(rate, rates.get(name, 0))
    # A first run of a few steps shows how many steps fill the time.
    rough = time_ours(workload, steps_per_line=1 if workload.pool else 100)
    rates["distmeta"] = time_ours(workload, max(1, round(rough * seconds / 4 / workload.tasks)))
    print(f"{label} distmeta: {rates['distmeta']:,.2f}/s", file=sys.stderr)
    return rates


def table(rates: dict[str, dict[str, float]], names: list[str]) -> str:
    def figure(rate: float | None) -> str:
        return "-" if rate is None else f"{float(f'{rate:.3g}'):,g}"

    rows = [["Tasks per second", *rates], ["---"] + ["---:"] * len(rates)]
    rows += [
        [name, *(figure(r.get(name)) for r in rates.values())] for name in [*names, "distmeta"]
    ]
    gains = [r["distmeta"] / max(r[name] for name in names if name in r) for r in rates.values()]
    rows.append(["distmeta / fastest peer", *(f"{gain:.2f}x" for gain in gains)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark.sh", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=peers.PEERS, default=list(peers.PEERS))
    parser.add_argument("--seconds", type=float, default=6, help="how long to time each one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DISTMETA_CACHE"] = cache
        rates = {w: run_workload(w, options.peers, options.seconds) for w in options.workloads}
    print(table(rates, options.peers))


if __name__ == "__main__":
    main()
