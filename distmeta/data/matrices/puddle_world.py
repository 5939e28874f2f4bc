"""A random walk on the unit square, where two puddles slow it down."""

import numpy as np

_PUDDLES = np.array([[[0.1, 0.75], [0.45, 0.75]], [[0.45, 0.4], [0.45, 0.8]]])
_RADIUS, _STRIDE, _NOISE = 0.1, 0.05, 0.01
_ROLLOUTS, _STEPS, _DISCOUNT = 100, 50, 0.9
_ACTIONS = _STRIDE * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])


def points_in(rows: np.ndarray, bins: int, uniform: np.ndarray | float) -> np.ndarray:
    return (np.stack([rows % bins, rows // bins], -1) + uniform) / bins


def successors(bins: int, rng: np.random.Generator) -> np.ndarray:
    """`[from, to]`: the discounted visits of each bin, as a mean over rollouts."""
    origins = np.arange(bins**2).repeat(_ROLLOUTS)
    points = points_in(origins, bins, rng.random((len(origins), 2)))
    visits = np.zeros((bins**2, bins**2), np.float32)
    for step in range(_STEPS):
        moves = _ACTIONS[rng.integers(4, size=len(points))] + rng.normal(0, _NOISE, points.shape)
        points = moved(points, moves)
        reached = np.minimum(points * bins, bins - 1).astype(int) @ [1, bins]
        np.add.at(visits, (origins, reached), np.float32(_DISCOUNT**step / _ROLLOUTS))
    return visits


def moved(points: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Each puddle in turn shortens a move, as distance within it costs double."""
    for low, high in _PUDDLES:
        enter, leave = _crossing(points, moves, low, high)
        dry, wet = np.clip(enter, 0, 1), np.maximum(leave - np.maximum(enter, 0), 0)
        moves = moves * (1 - np.minimum(wet, (1 - dry) / 2))[:, None]
    return np.clip(points + moves, 0, 1)


def _crossing(points: np.ndarray, moves: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple:
    """Where each line enters and leaves a capsule along an axis, in multiples of its move."""
    margin = _RADIUS * (low == high)
    with np.errstate(divide="ignore", invalid="ignore"):
        a, b = ((side - points) / moves for side in (low - margin, high + margin))
        spans = [(np.minimum(a, b).max(1), np.maximum(a, b).min(1))]
        for centre in (low, high):
            offset, square = points - centre, (moves**2).sum(1)
            middle = -(offset * moves).sum(1) / square
            half = np.sqrt(middle**2 - ((offset**2).sum(1) - _RADIUS**2) / square)
            spans.append((middle - half, middle + half))
    enter, leave = np.array(spans).swapaxes(0, 1)
    met = enter <= leave
    return enter.min(0, where=met, initial=np.inf), leave.max(0, where=met, initial=-np.inf)
