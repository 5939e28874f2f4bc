"""Tasks per second of each learner on the shapes of workload C, through `distmeta train`.

Usage: .venv/bin/python -m tools.benchmark.learners [LEARNER ...]
"""

import dataclasses
import statistics
import sys

from tools.benchmark import ours
from tools.benchmark.workloads import WORKLOADS

LEARNERS = (
    "maml fomaml anil meta_sgd maml_plus_plus reptile imaml protonet r2d2 proto_maml finetune"
)

if __name__ == "__main__":
    rates: dict[str, list[float]] = {
        name: [] for name in ["maml", *(sys.argv[1:] or LEARNERS.split())]
    }
    for _ in range(3):  # In turns, as a machine's speed drifts.
        for name, found in rates.items():
            workload = dataclasses.replace(WORKLOADS["C"], learner=name)
            found.append(ours.tasks_per_second(workload, steps=24))
    for name, found in rates.items():
        rate = statistics.median(found)
        print(f"| `{name}` | {rate:.1f} | {rate / statistics.median(rates['maml']):.2f}x |")
