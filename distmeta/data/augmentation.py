"""Random changes to training images, drawn from each task's address."""

import dataclasses
from typing import Annotated

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distmeta.checks import Natural, Range, check_fields
from distmeta.data.addresses import Addresses
from distmeta.errors import InputError

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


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
        if inputs.ndim != 4 or (self.jitter and inputs.dtype != np.uint8):
            raise InputError(
                "Augmentation needs images [height, width, channels], and jitter needs them as "
                f"uint8, but the inputs are {inputs.dtype}{list(inputs.shape[1:])}."
            )
        if self.shift >= min(inputs.shape[1:3]):
            raise InputError(f"SHIFT is {self.shift}, which can move an image out of its frame.")

    def apply(self, x: np.ndarray, addresses: Addresses, name: str) -> np.ndarray:
        """Changes `[tasks, examples, height, width, channels]`. Each `name` draws anew."""

        def uniform(what: str, count: int) -> np.ndarray:
            return addresses.uniform(f"{name} {what}", x.shape[1], count).reshape(-1, count)

        images = x.reshape(-1, *x.shape[2:])
        if self.jitter:
            images = _jittered(images, 1 + self.jitter * (2 * uniform("jitter", 3) - 1))
        if self.flip:
            flipped = uniform("flip", 1)[:, 0] < 0.5
            images = np.where(flipped[:, None, None, None], images[:, :, ::-1], images)
        if self.shift:
            corners = (uniform("shift", 2) * (2 * self.shift + 1)).astype(int)
            padded = np.pad(images, [(0, 0), (self.shift,) * 2, (self.shift,) * 2, (0, 0)])
            windows = sliding_window_view(padded, images.shape[1:], axis=(1, 2, 3))
            images = windows[np.arange(len(images)), corners[:, 0], corners[:, 1], 0]
        return images.reshape(x.shape)


def _jittered(images: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """The three changes are linear, so each image takes one small matrix and an offset."""
    count, channels = len(images), images.shape[-1]
    brightness, contrast, saturation = factors.astype(np.float32).T[..., None, None]
    luma = _LUMA if channels == 3 else np.full(channels, 1 / channels, np.float32)
    pixels = images.reshape(count, -1, channels).astype(np.float32)
    mix = saturation * np.eye(channels, dtype=np.float32) + (1 - saturation) * luma[:, None]
    grey = (pixels @ luma).mean(1)[:, None, None]
    pixels = pixels @ (brightness * contrast * mix) + brightness * (1 - contrast) * grey
    return pixels.clip(0, 255).round().astype(np.uint8).reshape(images.shape)
