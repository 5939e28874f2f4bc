"""Tiny backbones with random weights, saved as PyTorch names and lays them out."""

import zlib

import numpy as np
import safetensors.numpy


def resnet_shapes(bottleneck):
    shapes = {}

    def add(conv, norm, *shape):
        shapes[f"{conv}.weight"] = shape
        for part in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm}.{part}"] = shape[:1]

    add("conv1", "bn1", 64, 3, 7, 7)
    channels = 64
    for stage, block in ((1, 0), (2, 0), (2, 1), (3, 0), (4, 0)):
        name, width = f"layer{stage}.{block}", 2 << stage
        layers = [(width, channels, 3), (width, width, 3)]
        if bottleneck:
            layers = [(width, channels, 1), (width, width, 3), (4 * width, width, 1)]
        for i, (outputs, inputs, size) in enumerate(layers, 1):
            add(f"{name}.conv{i}", f"{name}.bn{i}", outputs, inputs, size, size)
        if outputs != channels:
            add(f"{name}.downsample.0", f"{name}.downsample.1", outputs, channels, 1, 1)
        channels = outputs
    return shapes


def dinov2_shapes():
    shapes = {
        "embeddings.cls_token": (1, 1, 128),
        "embeddings.mask_token": (1, 128),
        "embeddings.position_embeddings": (1, 26, 128),
    }
    layers = {"embeddings.patch_embeddings.projection": (128, 3, 8, 8), "layernorm": (128,)}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (128, 128)
        layers |= {f"{block}.mlp.fc1": (512, 128), f"{block}.mlp.fc2": (128, 512)}
        for i in (1, 2):
            layers[f"{block}.norm{i}"] = shapes[f"{block}.layer_scale{i}.lambda1"] = (128,)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


SHAPES = {
    "basic": resnet_shapes(False),
    "bottleneck": resnet_shapes(True),
    "dinov2": dinov2_shapes(),
}
PIXELS = np.random.RandomState(0).randint(256, size=(1, 32, 32, 3)).astype(np.uint8)


def weights(kind):
    def draw(name, shape):
        x = np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape)
        if len(shape) > 1:
            return x / np.sqrt(np.prod(shape[1:])) if name.endswith("weight") else x
        return np.exp(x / 4) if name.endswith(("weight", "var")) else x / 4

    return {name: draw(name, shape).astype(np.float32) for name, shape in SHAPES[kind].items()}


def write(path, kind):
    safetensors.numpy.save_file(weights(kind), path)
    return path
