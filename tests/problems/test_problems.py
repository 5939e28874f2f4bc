import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from scipy.special import log_softmax

import distmeta
from distmeta import Classifier, ConvexCompanion, Quadratic, RandomScaling, Rastrigin, Sum

KEY, OTHER = jax.random.split(jax.random.key(0))
BOWL = (lambda key: jnp.ones(500), lambda x, key: (x**2).sum())


def test_a_quadratic_is_a_mean_over_solvable_normal_systems():
    _, loss = Quadratic(dimensions=3, batch=400)(KEY, ())
    zero = {"x": jnp.zeros((400, 3))}
    gradient = jax.grad(lambda x: loss({"x": x}, KEY))
    columns = [jax.jvp(gradient, (zero["x"],), (jnp.tile(e, (400, 1)),))[1] for e in jnp.eye(3)]
    hessians = np.stack(columns, -1).astype(float)
    np.testing.assert_allclose(hessians.sum(0), 2 * 3 * np.eye(3), atol=0.5)
    solution = -np.linalg.solve(hessians, np.array(gradient(zero["x"]))[..., None])[..., 0]
    assert loss(zero, KEY) == pytest.approx(3, rel=0.1)
    assert loss({"x": solution}, KEY) < 1e-2


def test_rastrigin_has_its_minimum_at_a_random_place():
    grid, optima = jnp.linspace(-3, 3, 6001), []
    for key in jax.random.split(KEY, 20):
        _, loss = Rastrigin(dimensions=1)(key, ())
        values = jax.vmap(loss, (0, None))({"x": grid[:, None]}, key)
        z = grid - grid[values.argmin()]
        np.testing.assert_allclose(values, z**2 + 10 - 10 * np.cos(2 * np.pi * z), atol=0.04)
        optima.append(grid[values.argmin()])
    assert -2 <= min(optima) < -1 < 1 < max(optima) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("filters", [(), (3, 2)], ids=["mlp", "convnet"])
def test_a_classifier_against_stock_layers(filters):
    image = np.random.default_rng(0).integers(256, size=(1, 9, 9, 1), dtype=np.uint8)
    family = Classifier((4, 5), filters, 3, "tanh", batch=2, deviation=0.5)
    init, loss = family(KEY, distmeta.Labelled(image, np.array([7])))
    params, x = init(KEY), image / 255
    assert np.std(jax.flatten_util.ravel_pytree(params)[0]) == pytest.approx(0.5, rel=0.15)
    for i, count in enumerate(filters):
        layer = params[f"conv_{i}"]
        x = nn.Conv(count, (3, 3), use_bias=False).apply({"params": {"kernel": layer["kernel"]}}, x)
        x = (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-5)
        x = nn.max_pool(jnp.tanh(x * (1 + layer["gain"]) + layer["bias"]), (2, 2), (2, 2))
    for name in ("dense_0", "dense_1"):
        x = np.tanh(x.ravel() @ params[name]["kernel"] + params[name]["bias"])
    logits = x @ params["head"]["kernel"] + params["head"]["bias"]
    assert loss(params, KEY) == pytest.approx(-log_softmax(logits)[7], rel=1e-4)


def test_the_variants_of_a_sum_change_the_parts_that_have_them():
    variants = Sum({"net": Classifier(), "bowl": Quadratic(), "own": BOWL}).variants()
    assert {name: list(each.parts.values()) for name, each in variants.items()} == {
        "wider": [Classifier((40,)), Quadratic(20), BOWL],
        "deeper": [Classifier((20, 20)), Quadratic(), BOWL],
        "relu": [Classifier(activation="relu"), Quadratic(), BOWL],
    }


def test_each_part_of_a_sum_has_its_own_problem_and_gradient():
    init, loss = Sum(dict.fromkeys("abc", Quadratic(2, 1)))(KEY, ())
    assert len({float(x) for x in loss(optax.tree.zeros_like(init(KEY)), KEY).values()}) == 3
    gradient = jax.grad(lambda params: loss(params, KEY)["b"])(init(KEY))
    assert [bool(part["x"].any()) for part in gradient.values()] == [False, True, False]


def test_random_scaling_keeps_the_first_loss_and_spreads_the_curvature():
    init, loss = RandomScaling(BOWL, spread=2.0)(KEY, ())
    assert loss(init(KEY), KEY) == pytest.approx(500)
    logs = -np.log(init(KEY))
    assert (logs.min(), logs.mean(), logs.max()) == pytest.approx((-2, 0, 2), abs=0.15)
    np.testing.assert_allclose(jax.grad(loss)(init(KEY), KEY), 2 * np.exp(logs), rtol=1e-5)
    assert (RandomScaling(BOWL)(OTHER, ()).init(KEY) != init(KEY)).all()


def test_the_companion_is_a_capped_bowl_beside_the_problem():
    init, loss = ConvexCompanion(BOWL, dimensions=2000)(KEY, ())
    first = loss(init(KEY), KEY)
    assert (first["main"], first["companion"]) == pytest.approx((500, 1 / 3), rel=0.1)
    assert loss(init(KEY) | {"companion": jnp.full(2000, 99.0)}, KEY)["companion"] == pytest.approx(
        10
    )


def test_one_scale_for_a_problem_keeps_its_first_loss_and_multiplies_its_gradient():
    key, bowl = (
        jax.random.key(0),
        (lambda key: {"a": jnp.ones(3), "b": 2.0}, lambda x, key: x["a"].sum() * x["b"]),
    )
    init, loss = distmeta.RandomScaling(bowl, each=False)(key, ())
    value, gradient = jax.value_and_grad(loss)(init(key), key)
    c = 2 / init(key)["b"]
    assert abs(np.log(c)) > 0.1
    np.testing.assert_allclose(
        [value, *gradient["a"], gradient["b"]], [6, *[2 * c] * 3, 3 * c], 1e-5
    )


def test_some_of_the_mlps_have_a_second_hidden_layer():
    data = jax.device_put(distmeta.glyphs(examples=50).resident("train"))

    def first_step(key):
        init, loss = distmeta.MLPs(width=5)(key, data)
        value, gradient = jax.value_and_grad(loss)(init(key), key)
        return value, gradient["dense_1"]["kernel"].any()

    losses, deep = jax.jit(jax.vmap(first_step))(jax.random.split(jax.random.key(0), 60))
    assert 0.3 < deep.mean() < 0.7
    np.testing.assert_allclose(losses, np.log(10), atol=0.4)
