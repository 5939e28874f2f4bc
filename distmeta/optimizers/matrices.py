"""Which weights an optimizer like Muon takes as matrices, and what it does with those."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from distmeta.core.trees import Path, PyTree, map_by_path, matches

EMBEDDINGS = ("*[Ee]mbed*", "wte", "wpe")


def row_axes(path: Path, shape: tuple[int, ...], embeddings: Sequence[str]) -> int:
    """How many leading axes number a matrix's rows. It is 0 for a vector or a table of rows.

    The squarest cut puts a convolution's taps with its inputs, and an attention layer's heads with
    their channels, whichever way round a library keeps them.
    """
    sides = [min(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape))]
    if max(sides, default=0) < 2 or any(matches(pattern, path) for pattern in embeddings):
        return 0
    return sides.index(max(sides))


def orthogonalised(x: jax.Array) -> jax.Array:
    """Takes the singular values of a wide matrix near to 1, by Muon's five Newton-Schulz steps."""
    x /= optax.safe_norm(x, 0.0) + 1e-8
    for _ in range(5):
        square = x @ x.T
        x = 3.4445 * x + (2.0315 * square @ square - 4.775 * square) @ x
    return x


def muon(rate: float) -> optax.GradientTransformation:
    """Optax's Muon on those matrices, with steps the size of Adam's so that one rate serves all."""

    def axes(path: Path, x: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        cut, every = row_axes(path, jnp.shape(x), EMBEDDINGS), tuple(range(jnp.ndim(x)))
        return optax.contrib.MuonDimensionNumbers(every[:cut], every[cut:]) if cut else None

    def of_tree(params: PyTree) -> PyTree:
        return map_by_path(axes, params)

    return optax.contrib.muon(
        rate, adam_b2=0.95, consistent_rms=0.2, muon_weight_dimension_numbers=of_tree
    )
