"""Times distmeta and its peers on each workload, and prints tables of their rates."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tools.benchmark import ours, peers
from tools.benchmark.optimizers import contenders, textbook
from tools.benchmark.workloads import OTHERS, UNSEEN, WORKLOADS, initial_weights, random_batch


def new_process() -> ProcessPoolExecutor:
    """Each contender gets a process of its own, so that no two share a thread pool."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def race(
    label: str,
    entrants: dict[str, tuple[str, Callable[[], float]]],
    our_rate: Callable[[float], float],
    rounds: int,
) -> dict[str, float]:
    """Each peer's rate and distmeta's. `entrants` holds a peer's name and timer for each form."""
    rates: dict[str, float] = {}
    fastest, kept = None, new_process()
    for form, (name, timer) in entrants.items():
        process = new_process()
        rate = process.submit(timer).result()
        print(f"{label} {form}: {rate:,.2f}/s", file=sys.stderr)
        if rate > max(rates.values(), default=0):
            fastest, kept, process = form, process, kept
        rates[name] = max(rate, rates.get(name, 0))
        process.shutdown()
    if fastest is None:
        sys.exit(f"None of these peers runs workload {label}.")

    # A machine's speed drifts, so the two figures that make the ratio are taken in turns.
    (name, timer), pairs = entrants[fastest], []
    with kept:
        for _ in range(rounds):
            mine = our_rate(theirs := kept.submit(timer).result())
            print(f"{label} {fastest}: {theirs:,.2f}/s, distmeta: {mine:,.2f}/s", file=sys.stderr)
            pairs.append((theirs, mine))
    rates[name], rates["distmeta"] = map(statistics.median, zip(*pairs, strict=True))
    return rates


def few_shot(label: str, options: argparse.Namespace) -> dict[str, float]:
    seconds = options.seconds
    workload = (WORKLOADS | OTHERS | UNSEEN)[label]
    with new_process() as process:
        problem = workload, initial_weights(workload), random_batch(workload, seed=0)
        expected, step_seconds = process.submit(ours.first_step, *problem).result()
        platform = process.submit(ours.platform).result()
    entrants = {
        str(variant): (variant.name, partial(peers.tasks_per_second, variant, expected, seconds))
        for variant in peers.variants(options.peers, workload, platform)
        if variant.channels_last
        or not (options.channels_last and workload.pool and "compile" in variant.name)
    }
    steps = round(seconds / step_seconds)
    return race(label, entrants, lambda _: ours.tasks_per_second(workload, steps), options.rounds)


def learned_optimizer(label: str, options: argparse.Namespace) -> dict[str, float]:
    seconds = options.seconds
    workload = textbook.WORKLOADS[label]
    with new_process() as process:
        weights, expected = process.submit(contenders.reference, workload).result()
    entrants = {
        name: (name, partial(contenders.peer_rate, name, workload, weights, expected, seconds))
        for name in options.peers
        if name in contenders.PEERS
    }
    return race(
        label,
        entrants,
        lambda rate: contenders.our_rate(workload, seconds, 2 * rate),
        options.rounds,
    )


def update_table() -> str:
    lines = ["| An update of a million parameters | ms |", "| --- | ---: |"]
    for name in ("Adam", "SmallFC", "PerParameterMLP", "LSTM", "RNNprop"):
        with new_process() as process:
            time = process.submit(contenders.update_milliseconds, name).result()
        lines.append(f"| {name} | {time:.3g} |")
    return "\n".join(lines)


def table(unit: str, rates: dict[str, dict[str, float]], names: list[str]) -> str:
    names = [name for name in names if any(name in each for each in rates.values())]

    def figure(rate: float | None) -> str:
        return "-" if rate is None else f"{float(f'{rate:.3g}'):,.8g}"

    rows = [[f"{unit} per second", *rates], ["---"] + ["---:"] * len(rates)]
    rows += [
        [name, *(figure(r.get(name)) for r in rates.values())] for name in [*names, "distmeta"]
    ]
    gains = [r["distmeta"] / max(r[name] for name in names if name in r) for r in rates.values()]
    rows.append(["distmeta / fastest peer", *(f"{gain:.2f}x" for gain in gains)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}x"])


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tools/benchmark.sh", description=__doc__)
    labels = [*WORKLOADS, *OTHERS, *UNSEEN, *textbook.WORKLOADS, "update"]
    parser.add_argument("--workloads", nargs="+", choices=labels, default=labels)
    parser.add_argument("--peers", nargs="+", choices=peers.PEERS, default=list(peers.PEERS))
    parser.add_argument("--channels-last", action="store_true", help="compile only that layout")
    parser.add_argument("--seconds", type=float, default=4, help="how long to time each one")
    parser.add_argument("--rounds", type=int, default=3, help="of distmeta and the fastest peer")
    return parser


def main() -> None:
    options = make_parser().parse_args()
    with tempfile.TemporaryDirectory() as cache:
        # The fastest peer stays on the GPU while distmeta runs.
        os.environ |= {"DISTMETA_CACHE": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        kinds = (
            ("Tasks", WORKLOADS, few_shot),
            ("Tasks", OTHERS, few_shot),
            ("Tasks", UNSEEN, few_shot),
            ("Inner steps", textbook.WORKLOADS, learned_optimizer),
        )
        for unit, known, run in kinds:
            if chosen := [label for label in options.workloads if label in known]:
                rates = {k: run(k, options) for k in chosen}
                print(table(unit, rates, options.peers), end="\n\n", flush=True)
        if "update" in options.workloads:
            print(update_table())


if __name__ == "__main__":
    main()
