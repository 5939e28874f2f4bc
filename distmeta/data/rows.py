"""Row numbers, in groups and in blocks."""

import numpy as np


def grouped(group_of: np.ndarray, groups: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows in the order of their groups, and each group's first place and count among them."""
    counts = np.bincount(group_of, minlength=groups)
    return np.argsort(group_of, kind="stable"), np.cumsum(counts) - counts, counts


def blocks(count: int, size: int) -> np.ndarray:
    """The numbers below `count`, in rows of `size`. The last is repeated to fill its row."""
    return np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
