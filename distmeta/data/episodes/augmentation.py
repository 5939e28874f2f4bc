"""Random changes to training images, drawn from each task's address."""

import dataclasses
from typing import Annotated, Any

import numpy as np

from distmeta.core.addresses import Addresses
from distmeta.core.checks import Natural, Range, check_fields
from distmeta.core.errors import InputError
from distmeta.core.trees import described_shapes

_LUMA = 299, 587, 114  # Thousandths.
# The units of jitter. It works in whole numbers, so that a host and any device agree to the bit.
_FACTOR, _LEVEL = 2**14, 2**4


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Each image gets its own draw.

    Attributes:
      shift: Move it by up to so many pixels each way, filling with zeros: a padded random crop.
      flip: Mirror it left to right, half of the time.
      jitter: Scale its brightness, contrast and saturation by factors within this distance of 1.
    """

    shift: Natural = 0
    flip: bool = False
    jitter: Annotated[float, Range(0, 1)] = 0.0

    def __post_init__(self) -> None:
        check_fields(self)

    def check(self, inputs: np.ndarray) -> None:
        if self == Augmentation():
            return
        if getattr(inputs, "ndim", None) != 4 or (self.jitter and inputs.dtype != np.uint8):
            raise InputError(
                "Augmentation needs images [height, width, channels], and jitter needs them as "
                f"uint8, but the inputs are read as {described_shapes(inputs)}."
            )
        if self.shift >= min(inputs.shape[1:3]):
            raise InputError(f"SHIFT is {self.shift}, which can move an image out of its frame.")

    def draw(self, addresses: Addresses, name: str, *shape: int) -> dict[str, np.ndarray]:
        """The changes to `[tasks, *shape]` images. Each `name` draws anew."""

        def uniform(what: str, count: int) -> np.ndarray:
            return addresses.uniform(f"{name} {what}", *shape, count)

        changes = {}
        if self.jitter:
            factors = np.moveaxis(1 + self.jitter * (2 * uniform("jitter", 3) - 1), -1, 0)
            brightness, contrast, saturation = factors
            # All three are linear, and so mix a pixel, its grey and the image's mean grey.
            shares = contrast * saturation, contrast * (1 - saturation), 1 - contrast
            mix = _FACTOR * brightness[..., None] * np.stack(shares, -1)
            changes["mix"] = mix.round().astype(np.int32)
        if self.flip:
            changes["flipped"] = uniform("flip", 1) < 0.5
        if self.shift:
            changes["corner"] = (uniform("shift", 2) * (2 * self.shift + 1)).astype(np.int32)
        return changes

    def apply(self, x: Any, changes: dict[str, Any]) -> Any:
        """Changes `[..., height, width, channels]` as was drawn, in NumPy or in JAX."""
        if not changes:
            return x
        xp, images = x.__array_namespace__(), x.reshape(-1, *x.shape[-3:])
        each = {name: c.reshape(len(images), -1).T[..., None, None] for name, c in changes.items()}
        if self.jitter:
            images = _jittered(images, each["mix"][..., None])
        if self.flip:
            images = xp.where(each["flipped"][0, ..., None], images[:, :, ::-1], images)
        if self.shift:
            number, row, column = np.ogrid[tuple(map(slice, images.shape[:3]))]
            padded = xp.pad(images, [(0, 0), (self.shift,) * 2, (self.shift,) * 2, (0, 0)])
            images = padded[number, each["corner"][0] + row, each["corner"][1] + column]
        return images.reshape(x.shape)


def turned(x: Any, turns: Any) -> Any:
    """Rotates the images `[tasks, examples, ...]` by `[tasks, examples]` quarter turns."""
    xp, turns = x.__array_namespace__(), turns.reshape(*turns.shape, *[1] * (x.ndim - 2))
    for quarters in (1, 2):
        x = xp.where(turns & quarters > 0, xp.rot90(x, quarters, axes=(2, 3)), x)
    return x


def _jittered(images: Any, mix: Any) -> Any:
    def mean(x: Any, axis: int) -> Any:
        return (x.sum(axis, np.int32, keepdims=True) + x.shape[axis] // 2) // x.shape[axis]

    pixels = images.astype(np.int32) * _LEVEL
    grey = mean(pixels, 3)
    if images.shape[3] == len(_LUMA):
        grey = (500 + sum(pixels[..., i, None] * share for i, share in enumerate(_LUMA))) // 1000
    mixed = mix[0] * pixels + mix[1] * grey + mix[2] * mean(mean(grey, 2), 1)
    unit = _FACTOR * _LEVEL
    return ((mixed + unit // 2) // unit).clip(0, 255).astype(np.uint8)
