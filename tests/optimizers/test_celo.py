"""Celo2 against its equations in NumPy, and as the optimizer that ships."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import distmeta
from distmeta import Celo2, InputError, pretrained_optimizer
from distmeta.learners.optimizers.scheduled import schedule
from distmeta.optimizers.matrices import EMBEDDINGS, orthogonalised, row_axes
from tests.optimizers.test_networks import random_weights, run

PARTS = [1, 1, 1, 3, 1, 3, 1, 3, 1, 3, 3, 3, 3, 3]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def unit(x):
    return x / np.sqrt(np.mean(x**2) + 1e-9)


def by_singular_values(x):
    left, s, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return unit(left * s @ right)


def steps(optimizer, gradients, params):
    state, found = optimizer.init(params), []
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, params)
        found.append(updates)
    return found


def test_the_iteration_takes_singular_values_near_to_one():
    np.testing.assert_allclose(orthogonalised(jnp.ones((1, 1))), 0.69644, atol=1e-4)
    found = orthogonalised(jnp.diag(jnp.array([0.6, 0.8])))
    np.testing.assert_allclose(found, np.diag([0.72288, 1.1192]), atol=1e-4)
    pairs = [np.diag([s, np.sqrt(1 - s**2)]) for s in np.geomspace(0.002, 1, 200)]
    found = jax.vmap(orthogonalised)(np.array(pairs))[:, 0, 0]
    assert 0.68 < found.min() < found.max() < 1.21


@pytest.mark.parametrize("mirrored", [True, False])
def test_untrained_it_is_muon_with_a_heavy_ball(mirrored):
    network, momentum = Celo2(rate=0.5, mirrored=mirrored), 0
    x, *gradients = normal(4, 7, 4)
    found = run(network, network.init(jax.random.key(3)), gradients, x)
    for gradient, step in zip(gradients, found, strict=True):
        momentum = 0.9 * momentum + gradient
        np.testing.assert_allclose(step, -0.5 * by_singular_values(momentum), atol=1e-4)


@pytest.fixture
def published(tmp_path):
    rng = np.random.default_rng(1)
    shapes = {f"w0__{i}": (n, 8) for i, n in enumerate(PARTS)}
    shapes |= {"b0": (8,), "w1": (8, 8), "b1": (8,), "w2": (8, 3), "b2": (3,)}
    weights = {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
    (path := tmp_path / "theta.state").write_bytes(
        serialization.to_bytes({"ff_mod_stack": {"~": weights}})
    )
    return path, weights


@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (5, 5)], ids=str)
def test_weights_in_the_authors_layout_give_the_published_rule(published, shape):
    path, w = published
    x, *gradients = 0.1 * normal(4, *shape)
    gradients[1][0, 0] = 5e3
    optimizer = pretrained_optimizer(0.01, weight_decay=0.3, weights=path)
    found = steps(optimizer, [{"w": g, "b": g[0]} for g in gradients], {"w": x, "b": x[0]})
    adam = steps(optax.adam(0.2, 0.9, 0.95), [g[0] for g in gradients], x[0])
    beta, longer = np.reshape([0.9, 0.99, 0.999], (3, 1, 1)), int(shape[1] >= shape[0])
    m = v = r = c = 0
    for t, g in enumerate(np.float64(gradients).clip(-1e3, 1e3)):
        m, v = beta * m + (1 - beta) * g, 0.95 * v + 0.05 * g**2
        r = beta * r + (1 - beta) * np.mean(g**2, longer, keepdims=True)
        c = beta * c + (1 - beta) * np.mean(g**2, 1 - longer, keepdims=True)
        share = r / (r.mean((1, 2), keepdims=True) + 1e-9)
        f = (np.maximum(share, 1e-9) * np.maximum(c, 1e-9)) ** -0.5
        sv, sr, sc = ((a + 1e-8) ** -0.5 for a in (v, r, c))
        inputs = [g, g.clip(-0.1, 0.1), x, *m, v, *(m * sv), sv, *(g * f), g * sv]
        inputs += [*r, *c, *sr, *sc, *(m * f)]
        h = np.dstack([unit(np.broadcast_to(a, shape)) for a in inputs])
        h = np.maximum(h @ np.vstack([w[f"w0__{i}"] for i in range(14)]) + w["b0"], 0)
        d = (np.maximum(h @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"])[..., 0]
        np.testing.assert_allclose(
            found[t]["w"], -0.01 * (by_singular_values(d) + 0.3 * x), atol=1e-5
        )
        np.testing.assert_allclose(found[t]["b"], adam[t] - 0.003 * x[0], atol=1e-6)


def test_a_file_that_is_not_those_weights_is_refused(published):
    path, weights = published
    whole = path.read_bytes()
    changes = {"w1": np.ones((8, 4))}, {"b0": np.full(8, np.nan)}, {"w2": 1.0}
    others = [serialization.to_bytes(weights | change) for change in changes]
    for content in (b"", b"<html>", b"\x07", whole[:-40], *others):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"is not a whole theta\.state"):
            pretrained_optimizer(0.01, weights=path)
    with pytest.raises(InputError, match=r"Cannot read .*missing"):
        pretrained_optimizer(0.01, weights=path.with_name("missing"))


def test_a_step_follows_its_matrix_through_permuting_transposing_negating_and_scaling_the_loss():
    network = Celo2()
    weights, arrays = random_weights(network), normal(4, 7, 4)

    def last(arrays, scale=1):
        return run(network, weights, scale * arrays[1:], arrays[0])[-1]

    rows, columns = np.ix_([3, 0, 6, 1, 2, 5, 4], [2, 3, 1, 0])
    step = last(arrays)
    np.testing.assert_allclose(last(arrays[:, rows, columns]), step[rows, columns], atol=1e-7)
    np.testing.assert_allclose(last(arrays.mT), step.T, atol=1e-7)
    np.testing.assert_allclose(last(-arrays), -step, atol=1e-7)
    for scale in (1e-9, 100):
        np.testing.assert_allclose(last(arrays, scale), step, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("conv/kernel", (3, 3, 64, 32), 3),
        ("conv/weight", (32, 64, 3, 3), 1),
        ("query/kernel", (256, 4, 64), 1),
        ("out/kernel", (4, 64, 256), 2),
        ("head/kernel", (40, 1), 0),
        ("Embed_0/embedding", (100, 8), 0),
        ("temperature", (), 0),
    ],
)
def test_which_weights_are_matrices(name, shape, expected):
    assert row_axes(tuple(name.split("/")), shape, EMBEDDINGS) == expected


def test_it_takes_any_tree_and_never_moves_what_has_no_gradient():
    params = {"conv": normal(3, 3, 2, 5), "half": jnp.ones((4, 3), jnp.bfloat16), "none": None}
    params |= {"more": [1.5, np.zeros((0, 3))], "frozen": normal(4, 4), "unused": normal(6, 3)}
    gradient = params | {"unused": params["unused"] * (np.arange(6) > 0)[:, None]}
    later = gradient | {"frozen": np.zeros((4, 4), np.float32)}
    first, second = steps(pretrained_optimizer(lambda step: 0.1**step), [gradient, later], params)
    assert jax.tree.map(jax.typeof, first["half"]) == jax.tree.map(jax.typeof, params["half"])
    sizes = [float(np.sqrt(np.mean(each["conv"] ** 2))) for each in (first, second)]
    assert sizes == pytest.approx([1, 0.1], 1e-4)
    assert (first["frozen"].all(), second["frozen"].any()) == (True, False)
    assert second["unused"].any(1).tolist() == [False] + [True] * 5


@pytest.mark.parametrize(
    ("kind", "is_set"),
    [(AxisType.Auto, False), (AxisType.Explicit, False), (AxisType.Explicit, True)],
)
def test_sharded_weights_take_the_same_steps_and_stay_sharded(kind, is_set):
    if jax.device_count() < 4:
        pytest.skip("It needs four devices.")
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices()[:4])
    specs = {"tall": ("a", "b"), "conv": (None, None, "a", "b"), "bias": ("b",)}
    params = {"tall": normal(12, 4), "conv": normal(3, 3, 4, 6), "bias": normal(6)}
    gradient, optimizer = jax.tree.map(np.cos, params), pretrained_optimizer(0.1, 0.1)
    expected = steps(optimizer, [gradient] * 2, params)[1]
    shardings = {name: NamedSharding(mesh, PartitionSpec(*x)) for name, x in specs.items()}
    params, gradient = (jax.device_put(tree, shardings) for tree in (params, gradient))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        state = optimizer.init(params)
        for _ in range(2):
            found, state = jax.jit(optimizer.update)(gradient, state, params)
    for name, x in found.items():
        np.testing.assert_allclose(x, expected[name], atol=1e-4)
        assert x.sharding.is_equivalent_to(shardings[name], x.ndim)
    momenta = state[0].memory["tall"].momenta
    assert 4 * momenta.addressable_shards[0].data.size == momenta.size


def test_the_schedule_is_optaxs_after_its_warm_up():
    expected = optax.warmup_cosine_decay_schedule(0.3 / 6, 0.3, 5, 100)
    at = np.arange(110)
    np.testing.assert_allclose(schedule(0.3, 100)(at), jax.vmap(expected)(at), atol=1e-7)


@pytest.mark.slow
def test_the_shipped_weights_beat_adamw_on_data_that_they_never_saw():
    data = jax.device_put(distmeta.glyphs().resident("train"))

    def last_loss(make, peak, key):
        (init, loss), optimizer = distmeta.MLPs()(key, data), make(schedule(peak, 100))

        def step(carry, key):
            value, gradient = jax.value_and_grad(loss)(carry[0], key)
            updates, state = optimizer.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), value

        carry = init(key), optimizer.init(init(key))
        return jax.lax.scan(step, carry, jax.random.split(key, 100))[1][-20:].mean()

    def best(make):
        run = jax.jit(jax.vmap(functools.partial(last_loss, make), (None, 0)))
        keys = jax.random.split(jax.random.key(0), 6)
        return min(float(run(peak, keys).mean()) for peak in (0.01, 0.02, 0.04, 0.08, 0.16))

    assert best(pretrained_optimizer) < 0.9 * best(optax.adamw)
