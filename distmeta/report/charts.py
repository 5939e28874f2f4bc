"""The report's charts, each as the address of an image that holds its own data."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]
_MAX_POINTS = 500


class Line(NamedTuple):
    group: int
    x: Sequence[float]
    y: Sequence[float | None]
    spread: Sequence[float | None] | None = None


def colour(group: int) -> str:
    return _PALETTE[group % len(_PALETTE)]


def chart(lines: Sequence[Line], x_label: str, y_label: str) -> str:
    figure = Figure(figsize=(4.4, 3))
    figure.subplots_adjust(0.19, 0.17, 0.96, 0.96)
    axes = figure.subplots()
    for group, x, y, spread in lines:
        xs, ys = (_thinned(np.array(values, float)) for values in (x, y))
        axes.plot(xs, ys, color=colour(group), marker="o" * (len(xs) < 15), markersize=3)
        if spread is not None:
            band = _thinned(np.array(spread, float))
            axes.fill_between(xs, ys - band, ys + band, color=colour(group), alpha=0.15, lw=0)
    values = np.concatenate([np.array(line.y, float) for line in lines])
    if len(values := values[np.isfinite(values)]) and values.max() > 30 * values.min() > 0:
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label, parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "distmeta"}):  # The same runs, the same page.
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _thinned(values: np.ndarray) -> np.ndarray:
    """The means of neighbouring values, if there are more than a chart can show."""
    if len(values) <= _MAX_POINTS:
        return values
    return np.array([part.mean() for part in np.array_split(values, _MAX_POINTS)])
