"""A result as a table for the terminal."""

import math
from typing import Any


def summary(result: dict[str, Any]) -> str:
    split = f" ({result['class_split']} split)" if result["class_split"] else ""
    lines = [
        f"{result['data']}{split}: {result['episodes']:,} {result['split']} episodes, "
        f"{result['protocol']}, checkpoint of step {result['step']}",
        "95% intervals over {over}, from {count:,} of them".format(**result["interval"]),
    ]
    if result["forecast"]:
        lines.append(f"Forecasts: the queries follow the support, by {result['forecast']}")
    if curves := result["by_inner_step"]:
        lines.append("inner step" + "".join(f"{name:>22}" for name in curves))
        rows = list(zip(*curves.values(), strict=False))
        last = len(rows) - 1
        for step in [*range(0, last, 1 if last <= 20 else -(-last // 10)), last]:
            cells = "".join(f"{_interval(point):>22}" for point in rows[step])
            lines.append(f"{step * result['curve_every']:10}{cells}")
    lines += [f"baseline {name}: {_each(scores)}" for name, scores in result["baselines"].items()]
    for name, variant in result["variants"].items():
        lines.append(f"variant {name}: {_each(variant['metrics'])}")
        lines += [f"  {other}: {_each(scores)}" for other, scores in variant["baselines"].items()]
    for part, scores in result["by_source"].items():
        lines.append(f"{part}, {scores['episodes']:,} episodes: {_each(scores['metrics'])}")
    metrics = result["metrics"].items()
    return "\n".join([*lines, *(f"{result['split']} {k}: {_interval(v)}" for k, v in metrics)])


def _each(metrics: dict[str, dict[str, float]]) -> str:
    return "  ".join(f"{name} {_interval(point)}" for name, point in metrics.items())


def _interval(point: dict[str, float]) -> str:
    if math.isnan(point["ci95"]):
        return f"{point['mean']:.4g} (no interval)"
    if point["ci95"] <= 1e-6 * abs(point["mean"]):  # A tuned rate, say.
        return f"{point['mean']:.4g}"
    form = ".2e" if 0 < abs(point["mean"]) < 1e-3 else ".4f"  # A table's units may be tiny.
    return f"{point['mean']:{form}} +/- {point['ci95']:{form}}"
