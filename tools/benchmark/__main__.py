"""Times distmeta and its peers on each workload, and prints a table of tasks per second."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from tools.benchmark import ours, peers
from tools.benchmark.workloads import WORKLOADS, initial_weights, random_batch


def new_process() -> ProcessPoolExecutor:
    """Each contender gets a process of its own, so that no two share a thread pool."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_workload(label: str, names: list[str], seconds: float, rounds: int) -> dict[str, float]:
    workload = WORKLOADS[label]
    with new_process() as process:
        problem = workload, initial_weights(workload), random_batch(workload, seed=0)
        expected, step_seconds = process.submit(ours.first_step, *problem).result()
        platform = process.submit(ours.platform).result()

    rates: dict[str, float] = {}
    fastest, kept = None, new_process()
    for variant in peers.variants(names, workload, platform):
        process = new_process()
        error = process.submit(peers.check, variant, expected).result()
        rate = process.submit(peers.tasks_per_second, variant, seconds).result()
        print(f"{label} {variant}: {rate:,.2f}/s, off by {error:.0e}", file=sys.stderr)
        if rate > max(rates.values(), default=0):
            fastest, kept, process = variant, process, kept
        rates[variant.name] = max(rate, rates.get(variant.name, 0))
        process.shutdown()
    if fastest is None:
        sys.exit(f"None of these peers runs workload {label}.")

    # A machine's speed drifts, so the two figures that make the ratio are taken in turns.
    pairs = []
    with kept:
        for _ in range(rounds):
            theirs = kept.submit(peers.tasks_per_second, fastest, seconds).result()
            mine = ours.tasks_per_second(workload, steps=round(seconds / step_seconds))
            print(f"{label} {fastest}: {theirs:,.2f}/s, distmeta: {mine:,.2f}/s", file=sys.stderr)
            pairs.append((theirs, mine))
    rates[fastest.name], rates["distmeta"] = map(statistics.median, zip(*pairs, strict=True))
    return rates


def table(rates: dict[str, dict[str, float]], names: list[str]) -> str:
    def figure(rate: float | None) -> str:
        return "-" if rate is None else f"{float(f'{rate:.3g}'):,.8g}"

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
    parser.add_argument("--seconds", type=float, default=4, help="how long to time each one")
    parser.add_argument("--rounds", type=int, default=3, help="of distmeta and the fastest peer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        # The fastest peer stays on the GPU while distmeta runs.
        os.environ |= {"DISTMETA_CACHE": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        rates = {
            label: run_workload(label, options.peers, options.seconds, options.rounds)
            for label in options.workloads
        }
    print(table(rates, options.peers))


if __name__ == "__main__":
    main()
