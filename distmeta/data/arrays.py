"""Episodes from a user's own NumPy arrays."""

import hashlib
from typing import Any

import numpy as np

from distmeta.checks import Seed, checked
from distmeta.data.classes import Examples, Shares, class_episodes, split_by_seed
from distmeta.data.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.source import Source
from distmeta.errors import InputError


@checked
def from_arrays(
    inputs: Any,
    labels: Any,
    sampling: Sampling = FIVE_WAY_ONE_SHOT,
    shares: Shares = (0.6, 0.2, 0.2),
    rotate: bool = False,
    seed: Seed = 0,
) -> Source:
    """Classification episodes, with whole classes held out for validation and test.

    Args:
      inputs: `[examples, ...]`. Type uint8 stands for images, and is scaled to [0, 1].
      labels: `[examples]`, numbers or names.
      sampling: The size of episodes.
      shares: The proportions of classes for training, validation and test.
      rotate: Turn each class of an episode by a random multiple of 90 degrees.
      seed: Fixes the split and the evaluation episodes.
    """
    inputs, labels = np.ascontiguousarray(inputs), np.asarray(labels)
    if labels.shape != inputs.shape[:1]:
        raise InputError(
            f"There must be one label for each input, but the inputs have shape {inputs.shape} "
            f"and the labels {labels.shape}."
        )
    if inputs.dtype.kind not in "biuf":
        raise InputError(f"The inputs must be numbers, but have type {inputs.dtype}.")
    if inputs.dtype.kind == "f":
        inputs = inputs.astype(np.float32, copy=False)
        if not np.isfinite(inputs).all():
            row = np.argwhere(~np.isfinite(inputs))[0, 0]
            raise InputError(f"Input {row} holds NaN or infinity. Fill it in or drop it.")
    examples = Examples(
        labels.astype(str), lambda: (inputs, hashlib.sha256(inputs.data).hexdigest())
    )
    split = split_by_seed(examples.labels, shares, seed)
    return class_episodes("arrays", examples, split, sampling, rotate=rotate, seed=seed)
