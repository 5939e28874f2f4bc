"""Multiplies an axis by a fixed sparse matrix, as a gather whose transpose is a gather too.

Autodiff would transpose a gather into a scatter, which is many times slower on a CPU.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from scipy import sparse

from distmeta.kernels.linear_maps import linear_map, unfused

_ROWS = jax.lax.GatherDimensionNumbers(
    offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,)
)


@dataclasses.dataclass(frozen=True, eq=False)
class Mixer:
    """Compared by identity, so cache each one."""

    matrix: sparse.csr_array

    def __call__(self, x: jax.Array, source: int = 1, target: int = 1) -> jax.Array:
        """Multiplies axis `source`, and moves it to `target`."""
        return _mix(x, mixer=self, source=source, target=target)

    @functools.cached_property
    def T(self) -> "Mixer":
        transposed = Mixer(self.matrix.T.tocsr())
        transposed.__dict__["T"] = self
        return transposed

    def terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Columns and values, each `[terms, rows]`. Rows with fewer terms are filled with zeros."""
        counts = np.diff(self.matrix.indptr)
        rank = np.arange(max(1, counts.max()))[:, None]
        places = np.minimum(self.matrix.indptr[:-1] + rank, self.matrix.nnz - 1)
        return self.matrix.indices[places], np.where(rank < counts, self.matrix.data[places], 0)


@functools.partial(jax.jit, static_argnames=("mixer", "source", "target"))
def _gather(x: jax.Array, *, mixer: Mixer, source: int, target: int) -> jax.Array:
    # Whole rows of a matrix are gathered, in the order of the result. Anything else is slower: XLA
    # would transpose afterwards, or find each value's place by a division.
    split = max(source, target) + 1
    places = np.arange(math.prod(x.shape[:split]), dtype=np.int32).reshape(x.shape[:split])
    rows = x.reshape(places.size, math.prod(x.shape[split:]))

    def term(columns: np.ndarray, values: np.ndarray) -> jax.Array:
        chosen = np.moveaxis(places.take(columns, source), source, target)
        values = np.broadcast_to(values.reshape(-1, *[1] * (split - target - 1)), chosen.shape)
        found = jax.lax.gather(
            rows, chosen.reshape(-1, 1), _ROWS, (1, rows.shape[1]), mode="promise_in_bounds"
        )
        return jax.lax.mul(found, values.astype(x.dtype).reshape(-1, 1))

    return functools.reduce(jax.lax.add, map(term, *mixer.terms()))


def _compute(x: jax.Array, **options: Any) -> jax.Array:
    return unfused(_gather, x, **options).reshape(_shape(x.shape, **options))


def _shape(given: tuple[int, ...], *, mixer: Mixer, source: int, target: int) -> tuple[int, ...]:
    others = given[:source] + given[source + 1 :]
    return (*others[:target], mixer.matrix.shape[0], *others[target:])


_mix = linear_map(
    "mix",
    _compute,
    _shape,
    transpose=lambda x, mixer, source, target: mixer.T(x, target, source),
    batch=lambda x, mixer, source, target: mixer(x, source + 1, target + 1),
)
