"""The source for learned optimizers. Problems are drawn on the devices, from arrays kept there."""

from typing import Any, NamedTuple

import jax
import numpy as np

from distmeta.core.checks import Seed, checked
from distmeta.core.errors import InputError
from distmeta.core.named_arrays import named_arrays, sha256
from distmeta.core.source import SPLITS, Source


class Labelled(NamedTuple):
    x: Any  # [examples, ...]. Uint8 is scaled to [0, 1].
    y: Any  # [examples]: class numbers from 0.


@checked
def problem_data(
    train: Any = (), val: Any = None, test: Any = None, name: str = "problems", seed: Seed = 0
) -> Source:
    """Hands a pytree of arrays to the problems of each split. By default, all get `train`."""
    given = (train, train if val is None else val, train if test is None else test)
    parts = (Labelled(*map(np.asarray, x)) if isinstance(x, Labelled) else x for x in given)
    arrays = jax.tree.map(np.asarray, dict(zip(SPLITS, parts, strict=True)))
    for split, part in arrays.items():
        if isinstance(part, Labelled) and not (
            part.y.shape == part.x.shape[:1] != (0,) and part.y.dtype.kind in "iu"
        ):
            raise InputError(
                f"The {split} data needs a whole number as each example's label, but has inputs "
                f"{list(part.x.shape)} and {part.y.dtype} labels {list(part.y.shape)}."
            )
        if isinstance(part, Labelled) and not np.isfinite(part.x).all():
            row = np.argwhere(~np.isfinite(part.x))[0, 0]
            raise InputError(f"Example {row} of the {split} data is not finite. Fill it in.")
    return Source(
        name=name,
        sample=lambda addresses: addresses.indices.astype(np.int32),
        resident=arrays.__getitem__,
        seed=seed,
        digest=sha256(named_arrays(arrays)),
    )
