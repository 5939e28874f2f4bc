"""Every form of a workload's step, and its peers, all compiled first and then timed in turn."""

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tools.benchmark import ours, peer, peers
from tools.benchmark.workloads import WORKLOADS, Weights, initial_weights, random_batch

_SECONDS = 0.5
_COMPILERS = 3  # Threads.


class Contender(NamedTuple):
    gradient: Weights
    steps_per_second: Callable[[], float]


_prepared: dict[str, Contender] = {}


def prepare(label: str, library: str, target: str | None, last_start: float) -> dict[str, Weights]:
    """Compiles a library's contenders in this process, and gives their meta-gradients.

    No form is begun after the time `last_start`, so that a slow compiler leaves some figures.
    """
    is_ours = library == "distmeta"
    _prepared.update(_ours(label, target, last_start) if is_ours else _peers(label, library))
    return {name: each.gradient for name, each in _prepared.items()}


def steps_per_second() -> dict[str, float]:
    return {name: each.steps_per_second() for name, each in _prepared.items()}


def cosine(a: Weights, b: Weights) -> float:
    x, y = (np.concatenate([w[name].ravel() for name in a], dtype=float) for w in (a, b))
    return float(x @ y / np.linalg.norm(x) / np.linalg.norm(y))


def _peers(label: str, library: str) -> dict[str, Contender]:
    if library == "PyTorch":
        name = "torch.func" if WORKLOADS[label].learner == "maml" else library
        return {library: _peer(label, name)}
    import jax

    def at(precision: str) -> Contender:
        within = jax.default_matmul_precision(precision)
        gradient, timer = within(_peer)(label, peers.JAX)
        return Contender(gradient, within(timer))

    return {library: at("highest"), f"{library}, TF32": at("high")}


def _peer(label: str, name: str) -> Contender:
    built = peers.build(peers.Variant(name, WORKLOADS[label], channels_last=False))
    batch = random_batch(WORKLOADS[label], seed=0)
    gradient = built.checked(built.load(batch))
    built.step(built.load(batch))
    return Contender(gradient, functools.partial(peer.steps_per_second, built, [batch], _SECONDS))


def _ours(label: str, target: str | None, last_start: float) -> dict[str, Contender]:
    import jax

    from distmeta.core.target import Forms
    from distmeta.runtime import fitting, tuning
    from distmeta.runtime.plan import Plan, make_plan

    workload = WORKLOADS[label]

    def planned(dtype: str = "float32", **changes: object) -> Plan:
        experiment = ours.on_fixed_batch(workload, random_batch(workload, seed=0), dtype)
        experiment = dataclasses.replace(experiment, target=target, **changes)
        return make_plan(experiment, jax.devices()[:1])

    def contender(plan: Plan) -> Contender | None:
        if time.monotonic() > last_start:
            return None
        step = fitting.compiled(plan)
        gradient = ours.meta_gradient(step, initial_weights(workload))
        return Contender(gradient, lambda: 1 / tuning.seconds_a_step(step))

    plans = {"distmeta": (usual := planned())}
    for forms in (*tuning.CHANGES, Forms(repeatable=True)):
        name = ", ".join(f"{key}={value}" for key, value in forms.made().items())
        plans[f"distmeta, {name}"] = usual.changed(forms)
    plans["distmeta, TF32"] = planned(matmul_precision="high")
    plans["distmeta, bfloat16"] = planned("bfloat16")
    with ThreadPoolExecutor(_COMPILERS) as threads:
        made = zip(plans, threads.map(contender, plans.values()), strict=True)
        return {name: each for name, each in made if each}
