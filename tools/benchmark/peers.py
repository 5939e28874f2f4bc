"""Checks and times one peer."""

from tools.benchmark import peer
from tools.benchmark.workloads import Weights, Workload, initial_weights, random_batch

JAX = "textbook JAX"
PEERS = ("higher", "TorchOpt", "torch.func", "torch.compile", "torch.compile(vmap)", JAX)

# Rounding can flip a ReLU or a max-pool, which moves a float32 gradient by far more than an ulp.
TOLERANCE = 1e-2


def layouts(name: str, workload: Workload) -> tuple[bool, ...]:
    """The values of `channels_last` to try. A peer is credited with the better one."""
    return (False, True) if workload.pool and name != JAX else (False,)


def measure(
    name: str, workload: Workload, channels_last: bool, expected: Weights, seconds: float
) -> tuple[float, float]:
    """A peer's relative distance from the expected meta-gradient, then its tasks per second."""
    contender = _build(name, workload, channels_last)
    found = contender.gradient(contender.load(random_batch(workload, seed=0)))
    squared = sum(((found[key] - array) ** 2).sum() for key, array in expected.items())
    error = float(squared / sum((array**2).sum() for array in expected.values())) ** 0.5
    if not error < TOLERANCE:
        raise RuntimeError(f"{name} and distmeta differ by {error:.2g} of the meta-gradient.")
    return error, peer.tasks_per_second(contender, workload, seconds)


def _build(name: str, workload: Workload, channels_last: bool) -> peer.Peer:
    weights = initial_weights(workload)
    if name == JAX:
        from tools.benchmark import jax_peer

        return jax_peer.build(workload, weights)
    from tools.benchmark import torch_peers

    return torch_peers.build(name, workload, weights, channels_last=channels_last)
