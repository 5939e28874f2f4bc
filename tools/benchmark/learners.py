"""Tasks per second of each learner on the shapes of workload C, through `distmeta train`.

Usage: .venv/bin/python -m tools.benchmark.learners [LEARNER ...]
"""

import dataclasses
import sys

from tools.benchmark import ours
from tools.benchmark.workloads import WORKLOADS

LEARNERS = (
    "maml fomaml anil meta_sgd maml_plus_plus reptile imaml protonet r2d2 proto_maml finetune"
)

if __name__ == "__main__":
    rates = {}
    for name in dict.fromkeys(["maml", *(sys.argv[1:] or LEARNERS.split())]):
        workload = dataclasses.replace(WORKLOADS["C"], learner=name)
        rates[name] = rate = ours.tasks_per_second(workload, steps=16)
        print(f"| `{name}` | {rate:.1f} | {rate / rates['maml']:.2f}x |", flush=True)
