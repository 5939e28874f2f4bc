"""Compares the backbones' features with those of their PyTorch originals.

Usage: python -m tools.check_backbones

It needs torch, timm and transformers beside distmeta, and downloads the published weights. It also
prints the originals' answers for the tiny backbones of the tests.
"""

import numpy as np
import timm
import torch
import transformers
from timm.models.resnet import BasicBlock, Bottleneck

import distmeta
from tests import backbones

PUBLISHED = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small")


def features(model: torch.nn.Module, pixels: np.ndarray) -> np.ndarray:
    x = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        outputs = model.eval()(torch.tensor(x, dtype=torch.float32).permute(0, 3, 1, 2))
    return getattr(outputs, "pooler_output", outputs).numpy()


def tiny(kind: str) -> torch.nn.Module:
    weights = {name: torch.tensor(x) for name, x in backbones.weights(kind).items()}
    if kind == "dinov2":
        sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.Dinov2Config(**sizes, patch_size=8, image_size=40)
        return transformers.Dinov2Model.from_pretrained(None, config=config, state_dict=weights)
    block = BasicBlock if kind == "basic" else Bottleneck
    model = timm.models.ResNet(block, (1, 2, 1, 1), num_classes=0, channels=(4, 8, 16, 32))
    model.load_state_dict(weights)
    return model


if __name__ == "__main__":
    pixels = np.random.default_rng(0).integers(256, size=(4, 14, 14, 3), dtype=np.uint8)
    pixels = pixels.repeat(16, 1).repeat(16, 2)
    for name in PUBLISHED:
        if name.startswith("timm/"):
            original = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0)
        else:
            original = transformers.Dinov2Model.from_pretrained(name)
        gap = np.abs(features(original, pixels) - distmeta.Backbone(name).encode(pixels)).max()
        print(f"{name}: largest difference {gap:.0e}")
    for kind in backbones.SHAPES:
        print(kind, features(tiny(kind), backbones.PIXELS).reshape(4, -1).sum(1).round(4))
