"""The methods as tutorials write them: `jit(vmap)` over stock operations."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from tools.benchmark.peer import Peer
from tools.benchmark.workloads import OUTER_RATE, Weights, Workload

Params = dict[str, jax.Array]


def forward(pool: str | None, params: Params, x: jax.Array) -> jax.Array:
    if pool is None:
        for i in range(2):
            x = nn.relu(x @ params[f"dense_{i}/kernel"] + params[f"dense_{i}/bias"])
    else:
        for i in range(4):
            x = jax.lax.conv_general_dilated(
                x,
                params[f"block_{i}/kernel"],
                window_strides=(2, 2) if pool == "stride" else (1, 1),
                padding=((1, 1), (1, 1)),
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )
            x = jax.nn.standardize(x, axis=(0, 1, 2), epsilon=1e-5)
            x = x * params[f"block_{i}/scale"] + params[f"block_{i}/bias"]
            x = nn.relu(nn.max_pool(x, (2, 2), (2, 2)) if pool == "max" else x)
        x = x.reshape(len(x), -1) if pool == "max" else x.mean((1, 2))
    return x @ params["head/kernel"] + params["head/bias"] if "head/bias" in params else x


def protonet_loss(workload: Workload, params: Params, *task: jax.Array) -> jax.Array:
    support_x, _, query_x, query_y = task
    features = forward(workload.pool, params, jnp.concatenate([support_x, query_x]))
    support, queries = jnp.split(features, [len(support_x)])
    prototypes = support.reshape(workload.ways, workload.shots, -1).mean(1)
    logits = -jnp.square(queries[:, None] - prototypes).sum(-1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, query_y).mean()


def maml_loss(workload: Workload, params: Params, *task: jax.Array) -> jax.Array:
    def loss(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        outputs = forward(workload.pool, params, x)
        if workload.pool is None:
            return jnp.mean((outputs - y) ** 2)
        return optax.softmax_cross_entropy_with_integer_labels(outputs, y).mean()

    for _ in range(workload.inner_steps):
        gradient = jax.grad(loss)(params, *task[:2])
        params = jax.tree.map(lambda p, g: p - workload.inner_rate * g, params, gradient)
    return loss(params, *task[2:])


def build(workload: Workload, weights: Weights) -> Peer:
    jax.config.update("jax_default_matmul_precision", "highest")
    task_loss = protonet_loss if workload.learner == "protonet" else maml_loss
    optimizer = optax.adam(OUTER_RATE)
    state = jax.device_put((weights, optimizer.init(weights)))

    @jax.jit
    @jax.grad
    def gradient(params: Params, batch: tuple[jax.Array, ...]) -> jax.Array:
        return jax.vmap(functools.partial(task_loss, workload, params))(*batch).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: tuple, batch: tuple[jax.Array, ...]) -> tuple:
        params, moments = state
        updates, moments = optimizer.update(gradient(params, batch), moments)
        return optax.apply_updates(params, updates), moments

    def step(batch: tuple[jax.Array, ...]) -> None:
        nonlocal state
        state = update(state, batch)

    return Peer(
        load=jax.device_put,
        checked=lambda batch: jax.device_get(gradient(state[0], batch)),
        step=step,
        wait=lambda: jax.block_until_ready(state),
    )
