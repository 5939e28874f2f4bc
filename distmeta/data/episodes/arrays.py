"""Episodes from a user's own NumPy arrays."""

import dataclasses
from typing import Any

import jax
import numpy as np

from distmeta.core.checks import Seed, checked
from distmeta.core.source import Source
from distmeta.data.episodes.array_format import ArrayFormat, as_names, read_arrays
from distmeta.data.episodes.classes import ClassExamples, class_episodes, without_copies
from distmeta.data.episodes.rows import digest_of
from distmeta.data.episodes.sampling import FIVE_WAY_ONE_SHOT, Sampling
from distmeta.data.episodes.splits import Shares, split_by_seed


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
      inputs: `[examples, ...]`, or a dict or tuple of such arrays. Type uint8 stands for images,
        and is scaled to [0, 1].
      labels: `[examples]`, numbers or names.
      sampling: The size of episodes.
      shares: The proportions of classes for training, validation and test.
      rotate: Turn each class of an episode by a random multiple of 90 degrees.
      seed: Fixes the split and the evaluation episodes.
    """
    inputs, labels, *_ = read_arrays(inputs, labels)
    inputs = jax.tree.map(np.ascontiguousarray, ArrayFormat().inputs(inputs))
    examples = ClassExamples(as_names(labels), lambda: (inputs, digest_of(inputs)))
    names, contents = without_copies(inputs, examples.labels)
    split = split_by_seed(names, shares, seed)
    source = class_episodes("arrays", examples, split, sampling, rotate=rotate, seed=seed)
    return dataclasses.replace(source, contents=contents)
