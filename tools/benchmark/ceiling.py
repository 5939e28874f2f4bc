"""The bare matrix product's speed on all devices, and the tasks per second that it would allow.

Usage: .venv/bin/python -m tools.benchmark.ceiling
"""

import timeit

import jax
import jax.numpy as jnp

from distmeta.runtime.mesh import use_cpu_devices
from tools.benchmark.workloads import WORKLOADS, Workload, initial_weights

_PRODUCTS = 100


def flops_per_second() -> float:
    side = 400 if jax.default_backend() == "cpu" else 4096
    chain = jax.jit(lambda x: jax.lax.fori_loop(0, _PRODUCTS, lambda _, y: y @ x, x))
    matrices = [jnp.full((side, side), 1 / side, device=device) for device in jax.devices()]
    times = timeit.repeat(lambda: jax.block_until_ready(list(map(chain, matrices))), number=1)
    return len(matrices) * _PRODUCTS * 2 * side**3 / min(times)


def flops_per_task(workload: Workload) -> int:
    """Of the products alone, with direct convolutions and nothing computed twice."""
    kernels = [x for name, x in initial_weights(workload).items() if name.endswith("kernel")]
    ways, side, total = workload.ways if workload.pool else 1, workload.shape[0], 0
    for i, kernel in enumerate(kernels):
        side = -(-side // 2) if workload.pool == "stride" else side
        places = side**2 if kernel.ndim == 4 else 1
        side = side // 2 if workload.pool == "max" else side
        # A gradient takes three products, and its derivative six. The first layer takes fewer.
        once, twice = (3, 9) if i else (2, 4)
        support = twice * workload.inner_steps or once
        total += (
            2 * kernel.size * places * ways * (support * workload.shots + once * workload.queries)
        )
    return total


if __name__ == "__main__":
    use_cpu_devices()
    jax.config.update("jax_default_matmul_precision", "highest")
    peak = flops_per_second()
    print(f"The bare product: {peak / 1e9:.0f} GFLOP/s")
    for label, workload in WORKLOADS.items():
        flops = flops_per_task(workload)
        print(f"{label}: {flops / 1e9:.3g} GFLOP a task, so {peak / flops:,.4g} tasks/s")
