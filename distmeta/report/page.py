"""Fills the report's template."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from distmeta.report.charts import Line, chart, colour
from distmeta.report.runs import Point, Run, grouped, pooled, read_runs

Groups = list[list[Run]]


def page(workdirs: Sequence[str]) -> str:
    groups = grouped(read_runs(workdirs))
    runs = [run for group in groups for run in group]
    validated = (
        name for run in runs for line in run.lines if line["split"] == "val" for name in line
    )
    tested = (name for run in runs if run.result for name in run.result["metrics"])
    names = {name for name in (*validated, *tested) if "/" not in name} - {"step", "split"}
    metrics = sorted(names or ["loss"], key=lambda name: (name == "loss", name))
    configs = [group[0].config for group in groups]
    settings = sorted({name for config in configs for name in config})
    rows = {name: [config.get(name, "") for config in configs] for name in settings}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    environment.filters |= {"interval": _interval, "colour": colour, "figure": _figure}
    return environment.get_template("page.html").render(
        groups=groups,
        metrics=metrics,
        results=[_results(group) for group in groups],
        curves=list(_curves(groups, metrics)),
        by_inner_step=list(_by_inner_step(groups, metrics)),
        speeds=[[_speed(run) for run in group] for group in groups],
        different={name: values for name, values in rows.items() if len(set(values)) > 1},
        same={name: values[0] for name, values in rows.items() if len(set(values)) == 1},
    )


def _results(group: list[Run]) -> dict[str, Any]:
    results = [run.result for run in group if run.result]

    def over_seeds(scores: list[dict[str, Point]]) -> dict[str, Point]:
        return {name: pooled([each[name] for each in scores]) for name in scores[0]}

    baselines = {
        name: over_seeds([result["baselines"][name] for result in results])
        for name in (results[0]["baselines"] if results else ())
    }
    together = over_seeds([result["metrics"] for result in results]) if len(results) > 1 else None
    return {"seeds": len(results), "pooled": together, "baselines": baselines}


def _curves(groups: Groups, metrics: list[str]) -> Iterator[tuple[str, str]]:
    for metric in metrics:
        for split, title in (("train", "Training"), ("val", "Validation")):
            lines = [Line(i, *run.curve(split, metric)) for i, g in enumerate(groups) for run in g]
            if any(line.x for line in lines):
                yield f"{title} {metric}", chart(lines, "outer step", metric)


def _by_inner_step(groups: Groups, metrics: list[str]) -> Iterator[tuple[str, str]]:
    for metric in metrics:
        lines = []
        for i, group in enumerate(groups):
            curves = [run.result["by_inner_step"].get(metric, ()) for run in group if run.result]
            if points := [pooled(step) for step in zip(*curves, strict=True)]:
                means, spreads = ([point[part] for point in points] for part in ("mean", "ci95"))
                lines.append(Line(i, range(len(points)), means, spreads))
        if lines:
            yield f"Test {metric}", chart(lines, "inner step", metric)


def _speed(run: Run) -> dict[str, float | None]:
    def median(name: str) -> float | None:
        return statistics.median(run.curve("train", name)[1] or [math.nan])

    return {name: median(name) for name in ("tasks_per_second", "input_wait")}


def _interval(point: Point | None) -> str:
    """To the interval's second digit."""
    if not point or point["mean"] is None:
        return "not finite" if point else ""
    if not point["ci95"]:
        return f"{point['mean']:.4g}"
    digits = max(0, 1 - math.floor(math.log10(point["ci95"])))
    return f"{point['mean']:,.{digits}f} ± {point['ci95']:,.{digits}f}"


def _figure(value: float) -> str:
    return "" if math.isnan(value) else f"{float(f'{value:.3g}'):,.10g}"
