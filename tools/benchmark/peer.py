"""What a peer must offer, and how it is timed."""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tools.benchmark.workloads import Batch, Weights

# Rounding can flip a ReLU or a max-pool, which moves a float32 gradient by far more than an ulp.
TOLERANCE = 1e-2


class Peer(NamedTuple):
    load: Callable[[Batch], Any]  # Moves a batch into the peer's own arrays.
    checked: Callable[[Any], Weights]  # Of a loaded batch, or another result to check it by.
    step: Callable[[Any], None]  # One outer step.
    wait: Callable[[], object]  # Returns when all dispatched steps are done.


def check_close(name: object, found: Weights, expected: Weights) -> None:
    """A peer's result must be near distmeta's, in norm."""
    squared = sum(((found[key] - array) ** 2).sum() for key, array in expected.items())
    error = float(squared / sum((array**2).sum() for array in expected.values())) ** 0.5
    if not error < TOLERANCE:
        raise RuntimeError(f"{name} and distmeta differ by {error:.2g}.")
    print(f"{name} is off by {error:.0e}.", file=sys.stderr)


def steps_per_second(peer: Peer, unloaded: list[Batch], seconds: float) -> float:
    """Times outer steps on batches that are already loaded, so a peer pays for no input."""
    batches = itertools.cycle([peer.load(batch) for batch in unloaded])
    peer.step(next(batches))
    peer.wait()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        # Wait ever more rarely, so that tiny steps keep the benefit of asynchronous dispatch.
        for _ in range(1 + steps // 4):
            peer.step(next(batches))
            steps += 1
        peer.wait()
    return steps / (time.perf_counter() - start)
