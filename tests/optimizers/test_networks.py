"""Each optimizer network against its equations, written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy.special import expit, softmax

import distmeta
from distmeta import LSTM, Fixed, Group, Groups, InputError, RNNprop, SmallFC, Swarm
from distmeta.learners.optimizers.networks import swarm
from distmeta.learners.optimizers.networks.network import Seen
from distmeta.learners.optimizers.networks.recurrent import log_sign, normalised

TIMES = np.array([1, 3, 10, 30, 100, 300, 1000, 3000, 10000, 30000, 100000])


def random_weights(network):
    """With biases and decays that are not zero."""
    rng = np.random.default_rng(0)
    first = network.init(jax.random.key(0))
    return jax.tree.map(lambda w: np.array(w + 0.05 * rng.normal(size=w.shape), np.float32), first)


def run(network, weights, gradients, params, losses=None):
    state, found, update = network.start(params), [], jax.jit(network.update)
    for step, gradient in enumerate(gradients):
        loss = None if losses is None else losses[step]
        updates, state = update(weights, state, Seen(gradient, params, jnp.int32(step), loss))
        found.append(updates)
    return found


def linear(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def lstm(weights, x, memory):
    """`x` is `[coordinates, features]`, and `memory` is changed in place."""
    for name in sorted(name for name in weights if name.startswith("lstm")):
        h, c = memory.get(name, np.zeros((2, len(x), len(weights[name]["bias"]) // 4)))
        i, f, g, o = np.split(linear(weights[name], np.hstack([x, h])), 4, axis=1)
        c = expit(f + 1) * c + expit(i) * np.tanh(g)
        x = expit(o) * np.tanh(c)
        memory[name] = x, c
    return linear(weights["head"], x)


def logged_and_signed(g):
    return np.hstack([np.maximum(np.log(abs(g) + 2**-23) / 5, -1), np.clip(np.e**5 * g, -1, 1)])


def test_the_first_inputs():
    np.testing.assert_allclose(log_sign(jnp.array([[0.0, 1]]), 5).T, [[-1, 0], [0, 1]], atol=1e-6)
    gradient = jnp.array([[-300, 1e-4, 2, 0]])
    inputs, _ = normalised(gradient, jnp.zeros((2, 4)), 0)
    np.testing.assert_allclose(inputs, [[-1, 1, 1, 0]] * 2, atol=1e-5)


@settings(max_examples=4)
@given(rows=st.integers(1, 90), raw=st.booleans())
def test_the_lstm_on_any_number_of_coordinates(rows, raw):
    network = LSTM((5, 3), scale=0.3, log_sign=None if raw else 5.0)
    weights, memory = random_weights(network), {}
    flat = 0.02 * np.random.default_rng(rows).normal(size=(3, 11 * rows + 1))
    gradients = [{"a": g[0], "b": g[1:].reshape(rows, 11)} for g in flat]
    for g, found in zip(flat, run(network, weights, gradients, gradients[0]), strict=True):
        expected = 0.3 * lstm(weights, g[:, None] if raw else logged_and_signed(g[:, None]), memory)
        np.testing.assert_allclose(np.append(found["a"], found["b"]), expected[:, 0], atol=1e-6)


def test_the_kernel_lstm_steps_a_filter_as_one_row():
    network = LSTM((4,), kernel=(3, 2))
    weights, memory = random_weights(network), {}
    gradients = np.random.default_rng(0).normal(size=(2, 3, 2, 30, 15))
    for g, found in zip(gradients, run(network, weights, gradients, gradients[0]), strict=True):
        expected = 0.1 * lstm(weights, logged_and_signed(g.reshape(6, -1).T), memory)
        np.testing.assert_allclose(found, expected.T.reshape(g.shape), atol=1e-6)
    with pytest.raises(InputError, match=r"bias is \[15\]"):
        network.start({"kernel": gradients[0], "bias": np.zeros(15)})


def test_rnnprop_and_its_blindness_to_scale():
    network = RNNprop((4, 4), scale=0.2, embedding=3)
    weights, memory, m, v = random_weights(network), {}, 0, 0
    gradients = np.random.default_rng(0).normal(size=(4, 450))
    found = run(network, weights, gradients, gradients[0])
    for t, g in enumerate(gradients, 1):
        m, v = 0.95 * m + 0.05 * g, 0.95 * v + 0.05 * g**2
        r = np.sqrt(v / (1 - 0.95**t)) + 1e-8
        u = linear(weights["embedding"], np.stack([g / r, m / (1 - 0.95**t) / r], 1))
        expected = -0.2 * np.tanh(lstm(weights, np.where(u > 0, u, np.expm1(u)), memory))
        np.testing.assert_allclose(found[t - 1], expected[:, 0], atol=1e-6)
    np.testing.assert_allclose(run(network, weights, 1e3 * gradients, g), found, atol=1e-6)


def test_the_handwritten_backward_pass_of_the_lstm():
    with jax.enable_x64():
        network = LSTM((3, 2), log_sign=None)
        weights = jax.tree.map(np.float64, random_weights(network))
        gradients = np.random.default_rng(0).normal(size=(3, 420))
        total = jax.jit(lambda w, g: jnp.sin(jnp.stack(run(network, w, g, g[0]))).sum())
        check_grads(total, (weights, gradients), order=1, modes=["rev"], atol=1e-6, rtol=1e-6)


def mlp_step(weights, features, t):
    shape = features[0].shape
    features = np.stack([np.broadcast_to(f, shape).ravel() for f in features], 1)
    features = features / np.sqrt(1e-5 + (features**2).mean(0))
    h = np.hstack([features, np.tile(np.tanh(t / TIMES - 1), (len(features), 1))])
    for i in range(2):
        h = np.maximum(linear(weights[f"dense_{i}"], h), 0)
    d, a = linear(weights["dense_2"], h).T
    return (-0.5 * d * np.exp(0.3 * a)).reshape(shape)


def test_the_per_parameter_mlp():
    network = distmeta.PerParameterMLP(step_scale=0.5, exp_scale=0.3)
    weights, momenta = random_weights(network), np.zeros((6, 1, 1))
    assert optax.tree.size(weights) == 1762
    x, *gradients = np.random.default_rng(0).normal(size=(4, 5, 3))
    decays = np.reshape([0.1, 0.5, 0.9, 0.99, 0.999, 0.9999], (6, 1, 1))
    for t, found in enumerate(run(network, weights, gradients, x)):
        momenta = decays * momenta + (1 - decays) * gradients[t]
        expected = mlp_step(weights, [gradients[t], x, *momenta], t)
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("shape", [(), (6,), (7, 3), (3, 7), (5, 2, 4)], ids=str)
def test_small_fc(shape):
    network = SmallFC(step_scale=0.5, exp_scale=0.3)
    weights = random_weights(network)
    weights["dense_0"]["bias"] += 1  # So that no ReLU hides a feature.
    weights["decays"][0] = 0.5  # Far enough to be clipped.
    assert optax.tree.size(weights) == 197
    first = np.array([0.9, 0.99, 0.999, 0.999, 0.9, 0.99, 0.999])
    beta = np.clip(1 - (1 - first) * np.exp(10 * weights["decays"]), 0, 1)
    x, *gradients = map(np.asarray, np.random.default_rng(0).normal(size=(4, *shape)))
    second, largest = np.argsort(shape)[-2:] if len(shape) > 1 else ((), ())
    m, v, r, c = [0] * 3, 0, [0] * 3, [0] * 3

    def rho(u):
        return 1 / np.sqrt(np.maximum(u, 1e-9))

    for t, found in enumerate(run(network, weights, gradients, x)):
        g = gradients[t]
        m = [beta[i] * m[i] + (1 - beta[i]) * g for i in range(3)]
        v = beta[3] * v + (1 - beta[3]) * g**2
        r, c = (
            [
                b * old[i] + (1 - b) * np.mean(g**2, axis, keepdims=True)
                for i, b in enumerate(beta[4:])
            ]
            for old, axis in ((r, largest), (c, second))
        )
        for_g, for_m = ([1 / np.sqrt(a + tiny) for a in r] for tiny in (1e-9, 1e-6))
        if len(shape) > 1:
            shares = [a / (a.mean(second, keepdims=True) + 1e-9) for a in r]
            for_g = for_m = [rho(shares[i]) * rho(c[i]) for i in range(3)]
        features = [g, x, *m, v, *(m / np.sqrt(v + 1e-6)), 1 / np.sqrt(v + 1e-6)]
        features += [*(g * f for f in for_g), *r, *c, *(1 / np.sqrt(a + 1e-8) for a in r + c)]
        features += [m[i] * for_m[i] for i in range(3)]
        np.testing.assert_allclose(found, mlp_step(weights, features, t), rtol=1e-3, atol=2e-5)


def test_the_swarm():
    network, rng = Swarm((4, 3), scale=0.5, attention=2), np.random.default_rng(0)
    weights, memory = random_weights(network), {}
    points, gradients = 0.5 * rng.normal(size=(2, 4, 3, 2))
    losses, momentum = 10 + rng.normal(size=(4, 3)), 0
    state, w = network.start(points[0]), weights["attention"]
    for t, (x, g, f) in enumerate(zip(points, gradients, losses, strict=True)):
        found, state = network.update(weights, state, Seen(g, x, jnp.int32(t), jnp.array(f)))
        momentum = 0.9 * momentum + 0.1 * g
        hidden = memory.get("lstm_1", np.zeros((2, 6, 3)))[0].reshape(3, 2, 3)
        distances, own = ((x[:, None] - x) ** 2).sum(-1), np.zeros((3, 2))
        for i, d in np.ndindex(3, 2):
            better = np.flatnonzero(f < f[i])
            pull = softmax(-distances[i, better]) @ (x[i, d] - x[better, d]) if len(better) else 0
            best = points[losses[: t + 1, i].argmin(), i, d]
            s = np.array([g[i, d], momentum[i, d], x[i, d] - best, pull])
            keys = np.outer(s, w["feature"]) + w["kind"] + hidden[i, d] @ w["memory"]
            own[i, d] = softmax(np.tanh(keys) @ w["score"]) @ s
        mixing = [softmax(-distances[j] / 2) * softmax(own @ own[j]) for j in range(3)]
        expected = 0.5 * lstm(weights, (own + np.array(mixing) @ own / 3).reshape(6, 1), memory)
        np.testing.assert_allclose(found, expected.reshape(3, 2), atol=1e-6)


def test_the_entropy_of_the_minimum_and_the_swarms_penalty():
    rng = np.random.default_rng(0)
    points, draws = rng.uniform(-3, 3, (12, 2)), rng.uniform(-3, 3, (50, 2))
    losses = (points**2).sum(1)

    def kernel(a, b):
        return np.exp(-((a[:, None] - b) ** 2).sum(-1) / 2)

    def expected(draws):
        gram = kernel(points, points) + 2.1 * np.eye(12)
        believed, h = kernel(draws, points) @ np.linalg.solve(gram, losses), 2 * np.log(5)
        for _ in range(2):
            q = np.exp(-np.exp(np.sqrt(12) / h) * (believed - believed.min())) + 1e-4
            h = -(q / q.sum()) @ np.log(q / q.sum())
        return h

    assert swarm.entropy_of_minimum(points, losses, draws) == pytest.approx(expected(draws), 1e-4)
    network = Swarm(entropy=2.0, weight_penalty=0.5, box=(1.0, 1.0))
    window = points.reshape(4, 3, 2), losses.reshape(4, 3), jax.random.key(0)
    penalty = network.penalty({"w": jnp.array([3.0, 4.0])}, *window)
    assert penalty == pytest.approx((2 * np.log(1000) + 0.5 * 25) / 12, 1e-4)


def test_groups_step_each_parameter_by_its_first_match_and_fixed_adam_is_optaxs():
    learned = LSTM((3,))
    network = Groups([Group("a", ["*/kernel"], learned), Group("b", ["*"], Fixed("adam", 0.03))])
    weights, rng = random_weights(network), np.random.default_rng(0)
    gradients = [
        {"layer": {"kernel": rng.normal(size=(3, 2)), "bias": rng.normal(size=2)}} for _ in range(5)
    ]
    found = run(network, weights, gradients, gradients[0])
    kernels = [g["layer"]["kernel"] for g in gradients]
    expected = run(learned, weights["a"], kernels, kernels[0])
    np.testing.assert_allclose([u["layer"]["kernel"] for u in found], expected, atol=1e-7)
    adam = optax.adam(0.03)
    state = adam.init(np.zeros(2))
    for gradient, updates in zip(gradients, found, strict=True):
        expected, state = adam.update(gradient["layer"]["bias"], state)
        np.testing.assert_allclose(updates["layer"]["bias"], expected, rtol=1e-5)
