"""Row numbers, in groups and in blocks."""

import hashlib
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from distmeta.core.trees import PyTree


def grouped(group_of: np.ndarray, groups: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows in the order of their groups, and each group's first place and count among them."""
    counts = np.bincount(group_of, minlength=groups)
    return np.argsort(group_of, kind="stable"), np.cumsum(counts) - counts, counts


def row_bytes(examples: PyTree) -> Iterator[bytes]:
    rows = zip(*jax.tree.leaves(examples), strict=True)
    return (b"".join(part.tobytes() for part in row) for row in rows)


def digest_of(examples: PyTree) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(examples):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def row_hashes(examples: PyTree) -> np.ndarray:
    digests = (hashlib.blake2b(row, digest_size=8).digest() for row in row_bytes(examples))
    return np.frombuffer(b"".join(digests), "<u8")


def group_contents(hashes: np.ndarray, names: np.ndarray, group_of: np.ndarray) -> dict[str, str]:
    """By name, a digest of each group's rows in any order.

    Groups of one row over and over have none, as they may be alike by design.
    """
    order, starts, _ = grouped(group_of)
    hashes = hashes[order]
    varied = np.minimum.reduceat(hashes, starts) < np.maximum.reduceat(hashes, starts)
    sums = np.add.reduceat(hashes, starts)[varied].tolist()
    return {name: f"{x:016x}" for name, x in zip(names[varied].tolist(), sums, strict=True)}


def repeated(contents: Mapping[str, str]) -> dict[str, str]:
    """From each name that has the content of an earlier one to that one."""
    first: dict[str, str] = {}
    originals = {name: first.setdefault(digest, name) for name, digest in contents.items()}
    return {name: original for name, original in originals.items() if original != name}


def blocks(count: int, size: int) -> np.ndarray:
    """The numbers below `count`, in rows of `size`. The last is repeated to fill its row."""
    return np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
