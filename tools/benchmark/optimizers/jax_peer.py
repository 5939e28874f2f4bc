"""`jit(vmap)` over tasks, around a `scan` over inner steps."""

import functools

import jax
import jax.numpy as jnp
import optax

from tools.benchmark.optimizers import textbook
from tools.benchmark.peer import Peer
from tools.benchmark.workloads import OUTER_RATE


def cell(layer, x, h, c):
    i, f, g, o = jnp.split(jnp.hstack([x, h]) @ layer["kernel"] + layer["bias"], 4, axis=1)
    c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def build(workload, weights):
    jax.config.update("jax_default_matmul_precision", "highest")
    update = functools.partial(textbook.UPDATES[workload.network], jnp, cell)
    slope = jax.value_and_grad(functools.partial(textbook.loss, jax.nn))

    def window(weights, live, x, y):
        def step(live, inputs):
            params, state = update(weights, *live, inputs[0])
            loss, gradient = slope(params, *inputs[1:])
            return (state, jax.lax.stop_gradient(gradient), params), loss

        live, losses = jax.lax.scan(step, live, (jnp.arange(len(x)), x, y))
        return losses.mean(), live

    def backprop(weights, carry, key, x, y):
        return jax.grad(window, has_aux=True)(weights, carry, x, y)

    def pes(weights, carry, key, x, y):
        noise = optax.tree.scale(textbook.SIGMA, optax.tree.random_like(key, weights))
        both = jax.tree.map(lambda w, e: jnp.stack([w + e, w - e]), weights, noise)
        losses, pair = jax.vmap(window, (0, 0, None, None))(both, carry[0], x, y)
        total = optax.tree.add(carry[1], noise)
        factor = (losses[0] - losses[1]) / (2 * textbook.SIGMA**2)
        return optax.tree.scale(factor, total), (pair, total)

    def repeated(tree, count):
        return jax.tree.map(lambda x: jnp.stack([x] * count), tree)

    params, optimizer = textbook.first_params(), optax.adam(OUTER_RATE)
    live = textbook.blank_state(workload.network), params, params
    estimate, carry = backprop, live
    if workload.unrolls > 1:
        estimate, carry = pes, (repeated(live, 2), optax.tree.zeros_like(weights))
    carries = repeated(carry, workload.tasks)
    state = jax.device_put((weights, optimizer.init(weights), carries, jax.random.key(0)))

    @functools.partial(jax.jit, donate_argnums=0)
    def outer(state, batch):
        weights, moments, carries, key = state
        keys = jax.random.split(key, workload.tasks + 1)
        gradient, carries = jax.vmap(functools.partial(estimate, weights))(
            carries, keys[1:], *batch
        )
        updates, moments = optimizer.update(jax.tree.map(lambda g: g.mean(0), gradient), moments)
        return optax.apply_updates(weights, updates), moments, carries, keys[0]

    def step(batch):
        nonlocal state
        state = outer(state, batch)

    def first_window(batch):
        last = jax.jit(window)(weights, live, *(x[0] for x in batch))[1][2]
        return jax.device_get(optax.tree.sub(last, params))

    return Peer(jax.device_put, first_window, step, lambda: jax.block_until_ready(state))
