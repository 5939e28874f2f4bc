"""A picture of adaptation: the score at each inner step and, for a curve, one task's fit."""

import io
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distmeta.core.episode import Episode, is_mask
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.core.trees import PyTree
from distmeta.report.charts import comparison, draw


def adaptation_png(learner: Learner, meta: Meta, result: dict[str, Any], task: PyTree) -> bytes:
    is_curve = (
        isinstance(task, Episode)
        and not is_mask(task.support_mask)
        and all(isinstance(x, np.ndarray) for x in task[:2])
        and task.support_x.size == task.support_y.size == len(task.support_x)
        and task.support_y.dtype.kind == "f"
        and learner.prediction.adapt is not None
    )
    tests = {f"{result['episodes']:,} {result['split']} episodes, 95% intervals": result}
    tests |= result["variants"]
    columns = min(len(tests) + is_curve, 3)
    rows = -(-(len(tests) + is_curve) // columns)
    figure = Figure(figsize=(4.8 * columns, 3.6 * rows), layout="constrained")
    for place, (title, test) in enumerate(tests.items(), 1):
        lines, metric = comparison(test, result["curve_every"])
        draw(axes := figure.add_subplot(rows, columns, place), lines, "inner step", metric)
        axes.set_title(title, parse_math=False)
    if is_curve:
        _draw_fit(figure.add_subplot(rows, columns, len(tests) + 1), learner, meta, task)
    png = io.BytesIO()
    figure.savefig(png, dpi=110)
    return png.getvalue()


def _draw_fit(axes: Axes, learner: Learner, meta: Meta, task: Episode) -> None:
    inputs = np.concatenate([task.support_x, task.query_x])
    x = np.linspace(inputs.min(axis=0), inputs.max(axis=0), 200, dtype=np.float32)
    y = learner.predict(learner.adapt(meta, task.support_x, task.support_y), x)
    # Under a user's loss, a point may have several outputs.
    axes.plot(x.ravel(), np.reshape(jax.tree.leaves(y)[0], (len(x), -1)))[0].set_label(
        "adapted model"
    )
    axes.plot(task.query_x.ravel(), task.query_y.ravel(), ".", color="grey", label="query")
    axes.plot(task.support_x.ravel(), task.support_y.ravel(), "^", label="support")
    axes.set(title="The first of those tasks", xlabel="x", ylabel="y")
    axes.legend()
