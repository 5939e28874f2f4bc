"""Six problems that are unlike those that the shipped optimizer was meta-trained on."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import distmeta

_CONTEXT, _WIDTH = 32, 48
_HELD_OUT = 2048  # Examples in each of the two held-out splits.


class Problem(NamedTuple):
    model: nn.Module
    loss: Callable[[jax.Array, jax.Array], jax.Array]  # Of outputs and targets.
    splits: dict[str, tuple[np.ndarray, np.ndarray]]
    batch: int = 128
    steps: int = 300


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for filters in (16, 32, 32):
            x = nn.relu(nn.Conv(filters, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, _WIDTH)(tokens) + nn.Embed(_CONTEXT, _WIDTH)(jnp.arange(_CONTEXT))
        for _ in range(2):
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(_WIDTH)(nn.gelu(nn.Dense(4 * _WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def problems(mnist: str | None, text: str) -> dict[str, Problem]:
    digits = _digits(mnist, 14)
    pixels = {name: (x, x.reshape(len(x), -1)) for name, (x, _) in digits.items()}
    entropy = optax.softmax_cross_entropy_with_integer_labels
    return {
        "deeper": Problem(distmeta.MLP(10, (64,) * 6), entropy, digits),
        "wider": Problem(distmeta.MLP(10, (512,)), entropy, digits),
        "convnet": Problem(ConvNet(), entropy, digits, batch=64),
        "transformer": Problem(Transformer(), entropy, _passages(Path(text)), batch=16),
        "autoencoder": Problem(
            distmeta.MLP(196, (96, 24, 96)), optax.sigmoid_binary_cross_entropy, pixels
        ),
        "longer": Problem(distmeta.MLP(10, (32,)), entropy, _digits(mnist, 8), 64, 10_000),
    }


def _digits(path: str | None, size: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    resident = distmeta.mnist(path, size).resident
    splits = {name: resident(name) for name in ("train", "val", "test")}
    return {name: (np.float32(x) / 255, np.int32(y)) for name, (x, y) in splits.items()}


def _passages(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Bytes, and the bytes that follow. A tenth of the files validate, and a tenth are tested."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    held_out = {"val": files[0::10], "test": files[1::10]}
    train = [file for i, file in enumerate(files) if i % 10 > 1]

    def cut(files: list[Path], count: int | None) -> tuple[np.ndarray, np.ndarray]:
        data = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
        rows = data[: len(data) // (_CONTEXT + 1) * (_CONTEXT + 1)].reshape(-1, _CONTEXT + 1)
        rows = np.int32(np.random.default_rng(0).permutation(rows)[:count])
        return rows[:, :-1], rows[:, 1:]

    return {"train": cut(train, None)} | {k: cut(x, _HELD_OUT) for k, x in held_out.items()}
