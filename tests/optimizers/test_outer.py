"""The outer optimizers as gin builds them, against NumPy versions of Trax's rules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import distmeta
from distmeta.config import recipes
from distmeta.config.load import load
from tests import samples, toys


def from_gin(*overrides):
    return load([recipes.find("sinusoid_maml")], overrides)[0].optimizer


def trained(optimizer, weights, gradients):
    def step(carry, gradient):
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda w: jax.lax.scan(step, (w, optimizer.init(w)), gradients)[0][0])(weights)


def momentum(t, g, w, slots):
    slots["v"] = 0.9 * slots.get("v", 0) + g
    return w - 0.01 * (0.9 * slots["v"] + g)


def rmsprop(t, g, w, slots):
    slots["v"] = 0.9 * slots.get("v", 1) + 0.1 * g**2
    return w - 0.01 * g / (np.sqrt(slots["v"]) + 1e-8)


def adam(t, g, w, slots, decay=0.0):
    m = slots["m"] = 0.9 * slots.get("m", 0) + 0.1 * g
    v = slots["v"] = 0.999 * slots.get("v", 0) + 0.001 * g**2
    return (1 - decay) * w - 0.01 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-5)


def adafactor(t, g, w, slots):
    def average(name, square):
        slots[name] = (1 - t**-0.8) * slots.get(name, 0) + t**-0.8 * square
        return slots[name]

    if g.ndim > 1:
        rows = average("rows", (g**2).mean(-1, keepdims=True))
        columns = average("columns", (g**2).mean(-2, keepdims=True))
        y = g * np.sqrt(rows.mean(-2, keepdims=True) / rows / columns)
    else:
        y = g / np.sqrt(average("v", g**2))
    size = max(np.sqrt((w**2).mean()), 1e-3)
    return (1 - 1e-5) * w - 0.01 * size * y / max(1, np.sqrt((y**2).mean()))


def sm3(t, g, w, slots):
    least = np.min(np.broadcast_arrays(*(slots.get(k, 0 * g) for k in range(g.ndim))), 0) + g**2
    for k in range(g.ndim):
        slots[k] = least.max(tuple(set(range(g.ndim)) - {k}), keepdims=True)
    slots["m"] = 0.9 * slots.get("m", 0) + 0.1 * g / np.sqrt(least)
    return w - 0.01 * slots["m"]


TRAX = {
    "sgd": (lambda t, g, w, slots: w - 0.01 * g, "sgd", {}),
    "momentum": (momentum, "sgd", {"momentum": 0.9, "nesterov": True}),
    "rmsprop": (rmsprop, "rmsprop", {"initial_scale": 1.0, "eps_in_sqrt": False}),
    "adam": (adam, "adam", {"eps": 1e-5}),
    "adamw": (lambda *a: adam(*a, decay=1e-3), "adamw", {"eps": 1e-5, "weight_decay": 0.1}),
    "adafactor": (adafactor, "adafactor", {"min_dim_size_to_factor": 0, "weight_decay_rate": 1e-5}),
    "sm3": (sm3, "sm3", {"eps": 0.0}),
}


@pytest.mark.parametrize(("rule", "alias", "options"), TRAX.values(), ids=TRAX)
def test_the_documented_bindings_give_traxs_updates(rule, alias, options):
    bindings = [f"optax.{alias}.{name}={value}" for name, value in options.items()]
    optimizer = from_gin(f"OPTIMIZER=@optax.{alias}", "SCHEDULE=0.01", *bindings)
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape) for shape in [(4,), (3, 5), (2, 3, 4)]]
    gradients = [rng.normal(size=(100, *w.shape)) for w in weights]
    found = trained(optimizer, weights, gradients)
    for w, steps, result in zip(weights, gradients, found, strict=True):
        slots = {}
        for t, g in enumerate(steps, 1):
            w = rule(t, g, w, slots)
        toys.assert_close(result, w)


def test_muon_orthogonalises_convolution_kernels_too():
    optimizer = from_gin("OPTIMIZER=@optax.contrib.muon", "SCHEDULE=1.0")
    gradient = np.random.default_rng(0).normal(size=(1, 3, 3, 2, 4)) * [1, 3, 10, 30]
    found = trained(optimizer, {"kernel": np.zeros((3, 3, 2, 4))}, {"kernel": gradient})
    singular = np.linalg.svd(found["kernel"].reshape(18, 4), compute_uv=False)
    assert 0.6 < singular.min() < singular.max() < 1.25


def test_clipping_comes_before_the_method():
    optimizer = from_gin("OPTIMIZER=@optax.sgd", "SCHEDULE=2.0", "CLIP_NORM=1")
    found = trained(optimizer, np.zeros(2), np.array([[3.0, 4.0], [0.0, 0.5]]))
    toys.assert_close(found, np.array([-1.2, -2.6]))


@pytest.mark.parametrize("alias", [optax.adamw, optax.adafactor, optax.sm3, optax.contrib.muon])
def test_an_update_keeps_each_weights_dtype(alias):
    def contribute(meta, carry, task, key):
        return sum((w * task).sum() for w in meta.params.values()), distmeta.Outcome({})

    start = {"narrow": jnp.ones((2, 2), jnp.bfloat16), "wide": jnp.ones(2)}
    learner = distmeta.Learner(
        init=lambda key, task: distmeta.Meta(start),
        objectives={"train": distmeta.Objective(contribute, returns_loss=True)},
        evaluate=None,
    )
    optimizer = distmeta.outer_optimizer(alias, optax.linear_schedule(0.5, 0.1, 4))
    experiment = toys.experiment(learner=learner, data=toys.vectors(), optimizer=optimizer)
    params = toys.take_steps(experiment, [3], devices=1)[0].meta.params
    assert all(params[k].dtype == w.dtype and (params[k] < w).all() for k, w in start.items())


def test_the_rate_and_the_norms_are_logged(tmp_path):
    norms = {}

    def record(step, meta):
        norms[step] = np.linalg.norm(np.concatenate([x.ravel() for x in jax.tree.leaves(meta)]))

    optimizer = distmeta.outer_optimizer(optax.sm3, optax.linear_schedule(0.3, 0.0, 3))
    options = {"steps": 3, "log_every": 1, "actions": [distmeta.Action(record, 1)]}
    distmeta.meta_train(toys.experiment(optimizer=optimizer, **options), tmp_path)
    lines = samples.logged(tmp_path)
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.3, 0.2, 0.1])
    assert [line["weight_norm"] for line in lines] == pytest.approx([norms[s] for s in (1, 2, 3)])
