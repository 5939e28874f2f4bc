"""The vision transformer of DINOv2 (Oquab et al. 2023), with the weights that Meta publishes."""

import math
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import unflatten_dict

from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree

_HEAD_WIDTH = 64


class Block(nn.Module):
    only_first: bool  # Nothing reads the last block's other tokens.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]

        def heads(name: str, tokens: jax.Array) -> jax.Array:
            projected = nn.Dense(width, name=name)(tokens)
            return projected.reshape(*tokens.shape[:2], -1, _HEAD_WIDTH).swapaxes(1, 2)

        y = nn.LayerNorm(1e-6, name="norm1")(x)
        x = x[:, :1] if self.only_first else x
        query, key, value = heads("query", y[:, : x.shape[1]]), heads("key", y), heads("value", y)
        y = nn.softmax(query / math.sqrt(_HEAD_WIDTH) @ key.mT) @ value
        y = nn.Dense(width, name="dense")(y.swapaxes(1, 2).reshape(x.shape))
        x += y * self.param("layer_scale1", nn.initializers.ones, (width,))
        y = nn.Dense(4 * width, name="fc1")(nn.LayerNorm(1e-6, name="norm2")(x))
        y = nn.Dense(width, name="fc2")(y * (1 + jax.lax.erf(y / math.sqrt(2))) / 2)
        return x + y * self.param("layer_scale2", nn.initializers.ones, (width,))


class DINOv2(nn.Module):
    """Maps normalised images to their class token."""

    depth: int
    width: int
    patch: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        count, side = len(x), x.shape[1] // self.patch
        x = x.reshape(count, side, self.patch, side, -1).swapaxes(2, 3).reshape(count, side**2, -1)
        x = nn.Dense(self.width, name="patches")(x)
        token = self.param("token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([token.repeat(count, 0), x], axis=1)
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        for i in range(self.depth):
            x = Block(only_first=i == self.depth - 1, name=f"block_{i}")(x)
        return nn.LayerNorm(1e-6, name="norm")(x[:, 0])


def from_torch(weights: Mapping[str, np.ndarray], size: int) -> tuple[nn.Module, PyTree]:
    """The module and its parameters for images of that size, from PyTorch's names and layouts."""
    kernel = weights["embeddings.patch_embeddings.projection.weight"].transpose(2, 3, 1, 0)
    patch, width = len(kernel), kernel.shape[-1]
    if size % patch:
        raise InputError(f"IMAGE_SIZE must be a multiple of {patch} for DINOv2, but is {size}.")
    params = {
        ("patches", "kernel"): kernel.reshape(-1, width),
        ("patches", "bias"): weights["embeddings.patch_embeddings.projection.bias"],
        ("token",): weights["embeddings.cls_token"],
        ("positions",): _resized(weights["embeddings.position_embeddings"][0], size // patch),
        ("norm", "scale"): weights["layernorm.weight"],
        ("norm", "bias"): weights["layernorm.bias"],
    }
    depth = 0
    for name, x in weights.items():
        if match := re.fullmatch(r"encoder\.layer\.(\d+)\.(?:.*\.)?(\w+)\.(\w+)", name):
            number, layer, part = match.groups()
            leaf = {"lambda1": (), "weight": ("kernel" if x.ndim == 2 else "scale",)}
            params[f"block_{number}", layer, *leaf.get(part, (part,))] = x.T
            depth = max(depth, int(number) + 1)
        elif "register" in name:
            params[name,] = x  # The module has no place for it, so the weights are refused.
    return DINOv2(depth, width, patch), unflatten_dict(params)


def _resized(positions: np.ndarray, side: int) -> np.ndarray:
    """PyTorch's bicubic interpolation, whose kernel is not that of `jax.image.resize`."""
    old = math.isqrt(len(positions) - 1)
    centres = (np.arange(side) + 0.5) * old / side - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    shares = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    matrix = np.einsum("st,sto->so", shares, np.eye(old)[taps.clip(0, old - 1).astype(int)])
    grid = np.einsum(
        "ya,xb,abc->yxc", matrix, matrix, positions[1:].reshape(old, old, -1), optimize=True
    )
    return np.concatenate([positions[:1], grid.reshape(side**2, -1)], dtype=positions.dtype)
