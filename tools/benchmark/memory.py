"""Temporary memory of the compiled step for one task of workload C, in both gradient modes.

Usage: .venv/bin/python -m tools.benchmark.memory
"""

import dataclasses

from distmeta.runtime.plan import make_plan
from distmeta.runtime.step import lower_steps
from tools.benchmark import ours
from tools.benchmark.workloads import WORKLOADS, random_batch

if __name__ == "__main__":
    for steps in (5, 100):
        workload = dataclasses.replace(WORKLOADS["C"], inner_steps=steps, tasks=1)
        for mode in ("mixed", "reverse"):
            plan = make_plan(ours.on_fixed_batch(workload, random_batch(workload, seed=0), mode))
            size = lower_steps(plan).compile().memory_analysis().temp_size_in_bytes
            print(f"{steps} inner steps, {mode}: {size / 1e6:,.0f} MB")
