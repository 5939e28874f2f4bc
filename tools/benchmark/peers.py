"""Checks and times one peer."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from tools.benchmark import peer
from tools.benchmark.workloads import Weights, Workload, initial_weights, random_batch

JAX = "textbook JAX"
PEERS = ("PyTorch", "higher", "TorchOpt", "torch.func", "torch.compile", "torch.compile(vmap)", JAX)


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
    if workload.model == "resnet12" or not workload.transductive:
        applies -= {JAX}  # It has only the transductive Conv4, on which it is far the slowest.
    if workload.inner_steps > 1 or workload.model == "resnet12":
        # Vectorised convolutions take many minutes to compile, and lose to a loop on big tasks.
        applies -= {"torch.compile(vmap)"}
    one_layout = {JAX}
    if platform != "cpu" or not workload.transductive:
        # On CUDA, or to join two batches, PyTorch refuses channels-last under vmap.
        one_layout |= {"torch.func", "torch.compile(vmap)"}
    for name in filter(applies.__contains__, names):
        yield Variant(name, workload, channels_last=False)
        if workload.pool and name not in one_layout:
            yield Variant(name, workload, channels_last=True)


def tasks_per_second(variant: Variant, expected: Weights, seconds: float) -> float:
    """The peer must first find the expected meta-gradient."""
    is_new, contender = not _kept.cache_info().currsize, _kept(variant)
    batches = [random_batch(variant.workload, seed) for seed in range(4)]
    if is_new:
        peer.check_close(variant, contender.checked(contender.load(batches[0])), expected)
    return variant.workload.tasks * peer.steps_per_second(contender, batches, seconds)


def build(variant: Variant) -> peer.Peer:
    name, workload, channels_last = variant
    weights = initial_weights(workload)
    if name == JAX:
        from tools.benchmark import jax_peer

        return jax_peer.build(workload, weights)
    from tools.benchmark import torch_peers

    return torch_peers.build(name, workload, weights, channels_last=channels_last)


_kept = functools.cache(build)
