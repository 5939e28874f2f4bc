"""Tiny experiments, and a learner that uses every optional part of the protocol."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import distmeta
from distmeta import Meta, Objective, Outcome
from distmeta.runtime.plan import make_plan
from distmeta.runtime.step import lower_steps


def experiment(**changes):
    settings = {
        "learner": distmeta.maml(distmeta.MLP(1, (8,))),
        "data": distmeta.sinusoid(shots=5),
        "optimizer": optax.adam(1e-2),
        "steps": 12,
        "tasks": 5,
        "eval_every": 4,
        "eval_episodes": 7,
        "log_every": 2,
        "checkpoint_every": None,
    }
    return distmeta.Experiment(**settings | changes)


class OneConvolution(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.max_pool(nn.Conv(2, (3, 3))(x), (2, 2), (2, 2)).mean((1, 2))


def vectors():
    """Tasks that are two random numbers."""
    return distmeta.Source(name="vectors", sample=lambda at: at.uniform("x", 2).astype(np.float32))


def two_objectives(**changes):
    """ "train" emits a gradient for `a` and keeps a carry. "side" emits a loss, and trains `b`."""

    def init(key, task):
        return Meta(
            {"a": jax.random.normal(key, task.shape), "b": jnp.ones(2)}, shared=jnp.zeros(2)
        )

    def with_carry(meta, carry, task, key):
        carry = 0.9 * carry + task + 0.1 * jax.random.normal(key, task.shape)
        gap = meta.params["a"] - carry + meta.shared
        return {"a": gap, "b": gap}, Outcome({"loss": gap @ gap}, carry, statistics=task)

    def with_loss(meta, carry, task, key):
        loss = jnp.sum((meta.params["b"] * task - meta.params["a"]) ** 2)
        return loss, Outcome({"loss": loss})

    parts = {
        "init": init,
        "objectives": {
            "train": Objective(
                with_carry,
                init_carry=lambda meta, task, key: task + jax.random.uniform(key, task.shape),
                update_shared=lambda shared, mean: 0.5 * shared + mean,
                trains=lambda params: {"a": True, "b": False},
            ),
            "side": Objective(
                with_loss, returns_loss=True, trains=lambda params: {"a": False, "b": True}
            ),
        },
        "choose": lambda key, step: jax.random.bernoulli(key, 0.3).astype(int),
        "evaluate": lambda meta, task, key: with_loss(meta, (), task, key)[1].metrics,
    }
    return distmeta.Learner(**parts | changes)


def first_devices(count):
    """A CPU is split into eight, but an accelerator may have fewer than a test needs."""
    if count and count > jax.device_count():
        pytest.skip(f"needs {count} devices")
    return jax.devices()[:count]


def take_steps(experiment, ends, devices=None, start=None):
    """The portable state and the last tallies after dispatches that stop at each of `ends`."""
    plan = make_plan(experiment, first_devices(devices))
    steps = lower_steps(plan).compile()
    state = plan.initial_state() if start is None else plan.placed(start)
    for end in ends:
        state, tallies = steps(state, plan.block(0), plan.seed, np.int32(end))
    return plan.portable(state), jax.device_get(tallies)


def assert_close(found, expected, tolerance=1e-5):
    """Each array is within `tolerance` of the expected one, relative to its largest entry."""

    def compare(a, b):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * (np.abs(b).max() + 1e-3))

    jax.tree.map(compare, found, expected)
