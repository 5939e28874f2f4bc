"""The matrices whose principal subspace can be learned."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from distmeta.core.checks import Count, Rate, Seed, checked
from distmeta.core.errors import InputError
from distmeta.core.source import SPLITS, Source
from distmeta.data.episodes.splits import Shares, dealt
from distmeta.data.files.listing import DataPath, existing
from distmeta.data.images.published.mnist import mnist
from distmeta.data.matrices import puddle_world as world
from distmeta.data.matrices.entries import Draws, matrix_source

_DRAWS = Draws()


@checked
def synthetic_matrix(
    rank: Count = 3,
    states: Count = 50,
    columns: Count = 50,
    spectrum: Literal["gap", "normal", "linear", "exp"] | Sequence[Rate] = "gap",
    draws: Draws = _DRAWS,
    seed: Seed = 0,
) -> Source:
    """A normal matrix, with its singular values replaced unless the spectrum is "normal".

    Args:
      spectrum: "gap" has `rank` values from 30 to 20, and the rest from 5 to 1. "linear" and "exp"
        run from 1,000 to 1. Or list the largest ones.
    """
    matrix = np.random.default_rng(seed).normal(size=(states, columns))
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    top, rest = min(rank, len(values)), max(len(values) - rank, 0)
    named = {
        "normal": values,
        "gap": np.append(np.linspace(30, 20, top), np.linspace(5, 1, rest)),
        "linear": np.linspace(1000, 1, len(values)),
        "exp": np.geomspace(1000, 1, len(values)),
    }
    values = named[spectrum] if isinstance(spectrum, str) else np.sort(spectrum)[::-1]
    if (count := len(values)) > len(right):
        raise InputError(f"The spectrum has {count} values, but the matrix only {len(right)}.")
    matrix = left[:, :count] * values @ right[:count]
    # Rounding hides how one machine's LAPACK differs from another's.
    return matrix_source("synthetic", {"train": matrix.round(5)}, rank, draws, seed)


@checked
def mnist_matrix(
    path: DataPath = None, rank: Count = 16, draws: Draws = _DRAWS, seed: Seed = 0
) -> Source:
    """A state is a pixel, less its mean in training, and a column is an image."""
    images = mnist(path).resident
    mean = images("train").x.mean(0).astype(np.float32)
    matrices = {k: ((images(k).x - mean) / 255).reshape(-1, mean.size).T for k in SPLITS}
    return matrix_source("mnist", matrices, rank, draws, seed)


@checked
def puddle_world(
    rank: Count = 10, bins: Count = 20, centres: bool = False, draws: Draws = _DRAWS, seed: Seed = 0
) -> Source:
    """The successor representation of a random walk. A state is one of `bins` x `bins` squares.

    Args:
      centres: A network sees the centre of a drawn state, and not a random point in it.
    """

    def place(rows: np.ndarray, uniform: np.ndarray | float) -> np.ndarray:
        return world.points_in(rows, bins, 0.5 if centres else uniform).astype(np.float32)

    matrix = world.successors(bins, np.random.default_rng(seed))
    source = matrix_source("puddle_world", {"train": matrix}, rank, draws, seed, place)
    return dataclasses.replace(source, settings={**source.settings, "centres": centres})


@checked
def npy_matrix(
    path: DataPath = None,
    rank: Count = 3,
    draws: Draws = _DRAWS,
    seed: Seed = 0,
    shares: Shares | None = (0.8, 0.1, 0.1),
) -> Source:
    """A `[states, columns]` array that `numpy.save` wrote. It is mapped, and never loaded whole.

    Args:
      shares: The proportions of columns for training, validation and test. None trains on all, and
        then the scores are those of training columns.
    """
    if path is None:
        raise InputError("This recipe needs a matrix. Pass an .npy file as --data.")
    try:
        matrix = np.lib.format.open_memmap(file := existing(path), "r")
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not a whole .npy file ({error}). Use numpy.save.") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"{file} must hold a matrix of real numbers, but is {matrix.dtype}{list(matrix.shape)}."
        )
    if shares is None:
        return matrix_source("matrix", {"train": matrix}, rank, draws, seed)
    if matrix.shape[1] < 3:
        raise InputError(f"Each of the three splits needs a column, but {file} has too few.")
    name, columns = dealt(matrix.shape[1], shares, seed, at_least=1)

    def read_as(record: Mapping[str, Any]) -> Source:
        return source if record.get("holds_out") else npy_matrix(path, rank, draws, seed, None)

    source = dataclasses.replace(
        matrix_source("matrix", {"train": matrix}, rank, draws, seed, columns=columns),
        split_name=name,
        record={"holds_out": True},
        read_as=read_as,
    )
    return source
