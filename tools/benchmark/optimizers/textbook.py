"""The MLP and two optimizer networks as one would first write them. `xp` is jax.numpy or torch."""

import math
from typing import NamedTuple

import numpy as np

WINDOW, BATCH, SIGMA = 20, 128, 0.01
SHAPES = {"w1": (784, 20), "b1": (20,), "w2": (20, 10), "b2": (10,)}
SIZE = sum(map(math.prod, SHAPES.values()))
TIMES = (1, 3, 10, 30, 100, 300, 1000, 3000, 10000, 30000, 100000)
DECAYS = (0.9, 0.99, 0.999, 0.999, 0.9, 0.99, 0.999)


class Workload(NamedTuple):
    network: str
    recipe: str
    tasks: int
    unrolls: int  # Of a task.


WORKLOADS = {
    "LSTM": Workload("LSTM", "mnist_lstm", 2, 1),
    "PES": Workload("SmallFC", "mnist_pes", 8, 2),
}


def first_params():
    rng = np.random.default_rng(0)
    return {name: np.float32(0.01 * rng.normal(size=shape)) for name, shape in SHAPES.items()}


def random_batches(tasks, seed):
    """Images `[tasks, WINDOW, BATCH, 784]` and their one-hot labels."""
    rng = np.random.default_rng(seed)
    labels = np.eye(10, dtype=np.float32)[rng.integers(10, size=(tasks, WINDOW, BATCH))]
    return rng.random((tasks, WINDOW, BATCH, 784), np.float32), labels


def blank_state(network):
    if network == "LSTM":
        return [np.zeros((SIZE, 20), np.float32) for _ in range(4)]

    def blank(shape):
        axes = np.argsort(shape)[[-1, -2]] if len(shape) > 1 else ((), ())
        factors = [np.zeros(shape).mean(axis, keepdims=True).shape for axis in axes]
        sizes = [(*shape, 3), (*shape, 1), *((*factor, 3) for factor in factors)]
        return [np.zeros(size, np.float32) for size in sizes]

    return {name: blank(shape) for name, shape in SHAPES.items()}


def loss(nn, params, x, y):
    logits = nn.sigmoid(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]
    return -(y * nn.log_softmax(logits, -1)).sum(-1).mean()


def lstm(xp, cell, weights, state, gradient, params, t):
    g = xp.concatenate([gradient[name].reshape(-1) for name in SHAPES])
    size = xp.clip(xp.log(abs(g) + 2**-23) / 5, -1, None)
    x = xp.stack([size, xp.clip(math.e**5 * g, -1, 1)], 1)
    h1, c1 = cell(weights["lstm_0"], x, *state[:2])
    h2, c2 = cell(weights["lstm_1"], h1, *state[2:])
    flat, start, new = 0.1 * _dense(weights["head"], h2), 0, {}
    for name, shape in SHAPES.items():
        end = start + math.prod(shape)
        new[name], start = params[name] + flat[start:end].reshape(shape), end
    return {name: new[name] for name in params}, [h1, c1, h2, c2]


def small_fc(xp, cell, weights, state, gradient, params, t):
    rates = xp.stack([(1 - b) * xp.exp(10 * weights["decays"][i]) for i, b in enumerate(DECAYS)])
    rates, times = xp.clip(rates, 0, 1), xp.stack([xp.tanh(t / scale - 1) for scale in TIMES])
    new_params, new_state = {}, {}
    for name, x in params.items():
        (m, v, r, c), g = state[name], gradient[name][..., None]
        m, v = m + rates[:3] * (g - m), v + rates[3:4] * (g**2 - v)
        if x.ndim > 1:
            largest, second = (0, 1) if x.shape[0] > x.shape[1] else (1, 0)
            r = r + rates[4:] * ((g**2 + 1e-30).mean(largest, keepdims=True) - r)
            c = c + rates[4:] * ((g**2 + 1e-30).mean(second, keepdims=True) - c)
            shares = r / (r.mean(second, keepdims=True) + 1e-9)
            for_g = for_m = _rsqrt(xp, xp.clip(shares, 1e-9, None)) * _rsqrt(
                xp, xp.clip(c, 1e-9, None)
            )
        else:
            r = c = r + rates[4:] * (g**2 + 1e-30 - r)
            for_g, for_m = _rsqrt(xp, r + 1e-9), _rsqrt(xp, r + 1e-6)
        inverse = _rsqrt(xp, v + 1e-6)
        parts = [g, x[..., None], m, v, m * inverse, inverse, g * for_g, r, c]
        parts += [_rsqrt(xp, r + 1e-8), _rsqrt(xp, c + 1e-8), m * for_m]
        h = xp.concatenate([xp.broadcast_to(f, (*x.shape, f.shape[-1])) for f in parts], -1)
        h = h.reshape(-1, 28)
        h = h * _rsqrt(xp, 1e-5 + (h**2).mean(0))
        h = xp.concatenate([h, xp.broadcast_to(times, (len(h), len(TIMES)))], -1)
        for i in range(2):
            h = xp.clip(_dense(weights[f"dense_{i}"], h), 0, None)
        h = _dense(weights["dense_2"], h)
        new_params[name] = x - (1e-3 * h[:, 0] * xp.exp(1e-3 * h[:, 1])).reshape(x.shape)
        new_state[name] = [m, v, r, c]
    return new_params, new_state


UPDATES = {"LSTM": lstm, "SmallFC": small_fc}


def _dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def _rsqrt(xp, x):
    return 1 / xp.sqrt(x)
