"""The ImageNet ResNets (He et al. 2016), with the weights that timm and torchvision publish."""

import collections
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import unflatten_dict

from distmeta.core.trees import PyTree
from distmeta.kernels.convolution import centred, convolve

# The names of all that a plain one holds.
ARRAYS = r"(layer\d\.\d+\.)?(conv\d|bn\d|downsample\.[01])\.\w+|fc\..*"


class NormedConv(nn.Module):
    """Batch norm keeps its pretrained statistics, so it is just a scale and a bias."""

    filters: int
    size: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.filters)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        scale = self.param("scale", nn.initializers.ones, (self.filters,))
        bias = self.param("bias", nn.initializers.zeros, (self.filters,))
        return convolve(x, kernel, centred(len(kernel), self.stride)) * scale + bias


class Stage(nn.Module):
    blocks: int
    filters: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i in range(self.blocks):
            x = Block(self.filters, 1 if i else self.stride, self.bottleneck, name=f"block_{i}")(x)
        return x


class Block(nn.Module):
    filters: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, stride = self.filters, self.stride
        layers = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        y = x
        for i, layer in enumerate(layers):
            y = NormedConv(*layer, name=f"conv{i + 1}")(nn.relu(y) if i else y)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = NormedConv(y.shape[-1], 1, stride, name="downsample")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Maps normalised images to the mean of the last map."""

    stem: int
    blocks: Sequence[int]
    filters: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(NormedConv(self.stem, 7, 2, name="conv1")(x))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for i, blocks in enumerate(self.blocks):
            stride = 2 if i else 1
            x = Stage(blocks, self.filters << i, stride, self.bottleneck, name=f"layer{i + 1}")(x)
        return x.mean((1, 2))


def from_torch(weights: Mapping[str, np.ndarray], size: int) -> tuple[nn.Module, PyTree]:
    """The module and its parameters, from PyTorch's names and layouts."""
    params, blocks = {}, collections.defaultdict(set)
    for name in (name.removesuffix(".weight") for name, x in weights.items() if x.ndim == 4):
        *block, layer = name.removesuffix(".0").split(".")
        norm = name[:-1] + "1" if layer == "downsample" else name.replace("conv", "bn")
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        path = (block[0], f"block_{block[1]}", *block[2:], layer) if block else (layer,)
        params[*path, "kernel"] = weights[f"{name}.weight"].transpose(2, 3, 1, 0)
        params[*path, "scale"] = scale
        params[*path, "bias"] = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
        if block:
            blocks[block[0]].add(block[1])
    counts = tuple(len(blocks[stage]) for stage in sorted(blocks))
    stem, filters = len(weights["conv1.weight"]), len(weights["layer1.0.conv1.weight"])
    module = ResNet(stem, counts, filters, bottleneck="layer1.0.conv3.weight" in weights)
    return module, unflatten_dict(params)
