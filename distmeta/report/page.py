"""Fills the report's template."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from distmeta.report.charts import Line, chart, colour, comparison, curve
from distmeta.report.runs import LoggedRun, Point, grouped, pooled, read_runs

Groups = list[list[LoggedRun]]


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
        comparisons=[found for group in groups if (found := _comparisons(group))],
        speeds=[[_speed(run) for run in group] for group in groups],
        different={name: values for name, values in rows.items() if len(set(values)) > 1},
        same={name: values[0] for name, values in rows.items() if len(set(values)) == 1},
    )


def _results(group: list[LoggedRun]) -> dict[str, Any]:
    results = [run.result for run in group if run.result]
    together = _pooled_test(results) if results else {"baselines": {}}
    metrics = together["metrics"] if len(results) > 1 else None
    return {"seeds": len(results), "pooled": metrics, "baselines": together["baselines"]}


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
            results = [run.result for run in group if run.result]
            curves = [result["by_inner_step"].get(metric, ()) for result in results]
            if points := [pooled(step) for step in zip(*curves, strict=True)]:
                lines.append(curve(i, points, results[0]["curve_every"]))
        if lines:
            yield f"Test {metric}", chart(lines, "inner step", metric)


def _comparisons(group: list[LoggedRun]) -> dict[str, Any] | None:
    """A table and charts of a group's variants and of its baselines' curves, if it has any."""
    results = [run.result for run in group if run.result]
    if not results or not (results[0]["variants"] or results[0]["baselines_by_inner_step"]):
        return None
    each = [{"as in training": result} | result["variants"] for result in results]
    tests = {name: _pooled_test([seed[name] for seed in each]) for name in each[0]}
    drawn = {name: comparison(test, results[0]["curve_every"]) for name, test in tests.items()}
    charts = [(name, chart(lines, "inner step", metric)) for name, (lines, metric) in drawn.items()]
    metric = drawn["as in training"][1]
    return {"group": group, "tests": tests, "metric": metric, "charts": charts}


def _pooled_test(tests: list[dict[str, Any]]) -> dict[str, Any]:
    def pool(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], list):
            return list(map(pool, zip(*parts, strict=True)))
        if parts[0].keys() == {"mean", "ci95"}:
            return pooled(parts)
        return {name: pool([part[name] for part in parts]) for name in parts[0]}

    fields = "metrics", "by_inner_step", "baselines", "baselines_by_inner_step"
    return {name: pool([test[name] for test in tests]) for name in fields}


def _speed(run: LoggedRun) -> dict[str, float | None]:
    def median(name: str) -> float | None:
        return statistics.median(run.curve("train", name)[1] or [math.nan])

    return {name: median(name) for name in ("tasks_per_second", "input_wait")}


def _interval(point: Point | None) -> str:
    """To the interval's second digit, or the mean's third if that is finer."""
    if not point or point["mean"] is None:
        return "not finite" if point else ""
    if not point["ci95"]:
        return f"{point['mean']:.4g}"
    finest = min(point["ci95"], abs(point["mean"]) / 10 or math.inf)
    digits = max(0, 1 - math.floor(math.log10(max(finest, point["ci95"] / 100))))
    return f"{point['mean']:,.{digits}f} ± {point['ci95']:,.{digits}f}"


def _figure(value: float) -> str:
    return "" if math.isnan(value) else f"{float(f'{value:.3g}'):,.10g}"
