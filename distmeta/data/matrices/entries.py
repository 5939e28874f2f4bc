"""Tasks that are a few entries of one column of a matrix, whose rows are called states."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from distmeta.core.addresses import Addresses
from distmeta.core.checks import Batch, check_fields
from distmeta.core.errors import InputError
from distmeta.core.named_arrays import sha256
from distmeta.core.source import SPLITS, HeldOut, Source

log = logging.getLogger(__name__)

_PIECE_VALUES = 2**22  # A pass over a matrix reads so many at a time.
_SPARE, _MAX_PASSES = 20, 30


@dataclasses.dataclass(frozen=True)
class Draws:
    """How many states a task draws, with replacement. The last two are drawn twice."""

    main: Batch = 32
    covariance: Batch = 32
    weight: Batch = 32

    def __post_init__(self) -> None:
        check_fields(self)


class States(NamedTuple):
    rows: Any
    points: Any = None  # Their coordinates, if they have any.
    values: Any = None  # The column's entries there.


class Entries(NamedTuple):
    column: Any
    column_count: Any
    main: States  # [N]
    covariance: States  # [2, J]
    weight: States  # [2, M]
    whole: Any = None  # The column, if the matrix is in memory.


class Truth(NamedTuple):
    """What stays on the devices. A held-out task is one whole column."""

    states: States  # All of them.
    basis: Any  # [states, rank]: the top left singular vectors of the training matrix.
    column_count: Any  # Of the split.


def matrix_source(
    name: str,
    matrices: dict[str, np.ndarray],
    rank: int,
    draws: Draws,
    seed: int,
    place: Callable[[np.ndarray, np.ndarray | float], np.ndarray] | None = None,
    columns: Mapping[str, np.ndarray] | None = None,
) -> Source:
    """The source of a `[states, columns]` matrix for each split. Missing ones use "train".

    Args:
      place: From rows and pairs of uniform numbers to a point in each of those states.
      columns: Those of the "train" matrix that each split gets, if not all.
    """
    train = matrices["train"]
    pools = columns or {k: np.arange(matrices.get(k, train).shape[1]) for k in SPLITS}
    size, width = len(train), len(pools["train"])
    if rank > min(size, width):
        raise InputError(
            f"RANK is {rank}, but the matrix is only {size:,} x {train.shape[1]:,}, "
            f"with {width:,} columns to train on."
        )
    basis, digest = top_subspace(name, train, rank, pools["train"])
    everywhere = States(rows := np.arange(size, dtype=np.int32), place and place(rows, 0.5))

    def scored(addresses: Addresses) -> np.ndarray:
        """So many episodes as a split has columns score each once."""
        return pools[addresses.split][addresses.indices % len(pools[addresses.split])]

    def sample(addresses: Addresses) -> Entries | np.ndarray:
        if not addresses.training:
            matrix = matrices.get(addresses.split, train)
            return np.asarray(matrix[:, scored(addresses)].T, np.float32)
        number = (width * addresses.uniform("column")).astype(np.int32)
        column = pools["train"][number]

        def states(name: str, *shape: int, read: bool = True) -> States:
            rows = (size * addresses.uniform(name, *shape)).astype(np.int32)
            points = place and place(rows, addresses.uniform(f"{name} points", *shape, 2))
            return States(rows, points, np.float32(train[rows.T, column].T) if read else None)

        return Entries(
            number,
            np.full(len(column), width, np.int32),
            states("main", draws.main),
            states("covariance", 2, draws.covariance, read=False),
            states("weight", 2, draws.weight),
            None if isinstance(train, np.memmap) else train.T[column].astype(np.float32),
        )

    return Source(
        name=name,
        sample=sample,
        resident=lambda split: Truth(everywhere, basis, np.int32(len(pools[split]))),
        held_out=HeldOut("columns", lambda at: scored(at)[:, None]) if columns else None,
        seed=seed,
        digest=digest,
        settings={"rank": rank, "draws": draws},
    )


def top_subspace(
    name: str, matrix: np.ndarray, rank: int, columns: np.ndarray | slice = slice(None)
) -> tuple[np.ndarray, str]:
    """The top left singular vectors of those columns, and a digest of all.

    It reads the matrix in pieces, in the order in which it is stored.
    """
    by_rows = not matrix.flags.f_contiguous
    stored = matrix if by_rows else matrix.T
    step = max(1, _PIECE_VALUES // stored.shape[1])
    pieces = [stored[i : i + step] for i in range(0, len(stored), step)]
    for i, piece in enumerate(pieces):
        for row, column in np.argwhere(~(abs(piece) <= np.finfo(np.float32).max))[:1]:
            place = (int(i * step + row), int(column))[:: 1 if by_rows else -1]
            raise InputError(f"Entry {place} of {name} is {piece[row, column]}. Fill it in.")
    digest = sha256({str(i): np.array(sha256({"": piece})) for i, piece in enumerate(pieces)})

    used = np.zeros((matrix.shape[1], 1))
    used[columns] = 1

    def gram(vectors: np.ndarray, i: int) -> np.ndarray:
        """One piece's part in the product with the Gram matrix."""
        if by_rows:
            return used * (pieces[i].T @ (pieces[i] @ (used * vectors)))
        return pieces[i].T @ (used[i * step : (i + 1) * step] * (pieces[i] @ vectors))

    # Subspace iteration, until the wanted eigenvalues of the Gram matrix stop changing.
    width = min(2 * rank + _SPARE, stored.shape[1])
    vectors, values = np.random.default_rng(0).normal(size=(stored.shape[1], width)), np.zeros(rank)
    for _ in range(_MAX_PASSES):
        vectors = np.linalg.qr(vectors).Q
        product = functools.reduce(np.add, (gram(vectors, i) for i in range(len(pieces))))
        (new, rotation), old = np.linalg.eigh(vectors.T @ product), values
        top, vectors, values = vectors @ rotation[:, ::-1][:, :rank], product, new[::-1][:rank]
        if np.allclose(values, old, 1e-9, 1e-12 * values[0]):
            break
    else:
        log.warning("The top subspace of %s is ill-defined, so its distance is rough.", name)
    if by_rows:
        top = np.linalg.qr(np.vstack([piece @ (used * top) for piece in pieces])).Q
    return top.astype(np.float32), digest
