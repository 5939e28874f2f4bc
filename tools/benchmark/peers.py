"""Checks and times one peer."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from tools.benchmark import peer
from tools.benchmark.workloads import Weights, Workload, initial_weights, random_batch

JAX = "textbook JAX"
PEERS = ("PyTorch", "higher", "TorchOpt", "torch.func", "torch.compile", "torch.compile(vmap)", JAX)

# Rounding can flip a ReLU or a max-pool, which moves a float32 gradient by far more than an ulp.
TOLERANCE = 1e-2


class Variant(NamedTuple):
    name: str
    workload: Workload
    channels_last: bool

    def __str__(self) -> str:
        return self.name + ", channels last" * self.channels_last


def variants(names: list[str], workload: Workload, platform: str) -> Iterator[Variant]:
    """Each peer that applies, in each memory layout. A peer is credited with its better one."""
    applies = {"PyTorch", "torch.compile", JAX}
    if workload.learner == "maml":
        applies = set(PEERS) - {"PyTorch"}
    if workload.inner_steps > 1:
        # Vectorised convolutions take many minutes to compile, and lose to a loop on big tasks.
        applies -= {"torch.compile(vmap)"}
    one_layout = {JAX}
    if platform != "cpu":
        # On CUDA, PyTorch's backward pass refuses channels-last under vmap.
        one_layout |= {"torch.func", "torch.compile(vmap)"}
    for name in filter(applies.__contains__, names):
        yield Variant(name, workload, channels_last=False)
        if workload.pool and name not in one_layout:
            yield Variant(name, workload, channels_last=True)


def check(variant: Variant, expected: Weights) -> float:
    """The peer's relative distance from the expected meta-gradient. Call it before any timing."""
    contender = _build(variant)
    found = contender.gradient(contender.load(random_batch(variant.workload, seed=0)))
    squared = sum(((found[key] - array) ** 2).sum() for key, array in expected.items())
    error = float(squared / sum((array**2).sum() for array in expected.values())) ** 0.5
    if not error < TOLERANCE:
        raise RuntimeError(f"{variant} and distmeta differ by {error:.2g} of the meta-gradient.")
    return error


def tasks_per_second(variant: Variant, seconds: float) -> float:
    return peer.tasks_per_second(_build(variant), variant.workload, seconds)


@functools.cache
def _build(variant: Variant) -> peer.Peer:
    name, workload, channels_last = variant
    weights = initial_weights(workload)
    if name == JAX:
        from tools.benchmark import jax_peer

        return jax_peer.build(workload, weights)
    from tools.benchmark import torch_peers

    return torch_peers.build(name, workload, weights, channels_last=channels_last)
