"""Temporary memory of the compiled step for one task of workload C, by inner steps.

Usage: .venv/bin/python -m tools.benchmark.memory
"""

import dataclasses

from distmeta.runtime.plan import make_plan
from distmeta.runtime.step import lower_steps
from tools.benchmark import ours
from tools.benchmark.workloads import WORKLOADS, random_batch

COLUMNS = {
    "`maml`": ("maml", {}),
    "`store_every=1`": ("maml", {"store_every": 1}),
    'and `mode="reverse"`': ("maml", {"store_every": 1, "mode": "reverse"}),
    "`imaml`": ("imaml", {}),
}


def temporary_bytes(learner: str, inner_steps: int, **options: object) -> int:
    workload = dataclasses.replace(
        WORKLOADS["C"], learner=learner, inner_steps=inner_steps, tasks=1
    )
    plan = make_plan(ours.on_fixed_batch(workload, random_batch(workload, seed=0), **options))
    return lower_steps(plan).compile().memory_analysis().temp_size_in_bytes


if __name__ == "__main__":
    print("| Inner steps |", " | ".join(COLUMNS), "|")
    for steps in (5, 100, 1000):
        sizes = (temporary_bytes(name, steps, **options) for name, options in COLUMNS.values())
        print(f"| {steps:,} |", " | ".join(f"{size / 1e6:,.0f} MB" for size in sizes), "|")
