"""What a peer must offer, and how it is timed."""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tools.benchmark.workloads import Batch, Weights, Workload, random_batch


class Peer(NamedTuple):
    load: Callable[[Batch], Any]  # Moves a batch into the peer's own arrays.
    gradient: Callable[[Any], Weights]  # The mean meta-gradient of a loaded batch.
    step: Callable[[Any], None]  # One outer step.
    wait: Callable[[], object]  # Returns when all dispatched steps are done.


def tasks_per_second(peer: Peer, workload: Workload, seconds: float) -> float:
    """Times outer steps on batches that are already loaded, so a peer pays for no input."""
    batches = itertools.cycle([peer.load(random_batch(workload, seed)) for seed in range(4)])
    peer.step(next(batches))
    peer.wait()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        # Wait ever more rarely, so that tiny steps keep the benefit of asynchronous dispatch.
        for _ in range(1 + steps // 4):
            peer.step(next(batches))
            steps += 1
        peer.wait()
    return steps * workload.tasks / (time.perf_counter() - start)
