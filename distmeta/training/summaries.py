"""From each episode's scores to the means and intervals of a result."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distmeta.core.addresses import first_step
from distmeta.core.scoring import Scores
from distmeta.core.source import Source
from distmeta.runtime.evaluation import by_source, final
from distmeta.training.intervals import Interval, can_leave_one_out, over_episodes, over_held_out

Baselines = Mapping[str, Scores]
# The learner's scores, its baselines', and both again for each variant.
Tests = tuple[Scores, Baselines, Mapping[str, tuple[Scores, Baselines]]]


def summarised(
    tested: Callable[[str], Tests], data: Source, split: str, episodes: int
) -> dict[str, Any]:
    """`tested` scores so many episodes of a split."""
    scores, baselines, variants = tested(split)
    held_out = data.held_out
    drawn = held_out.of(first_step(data.seed, split, np.arange(episodes))) if held_out else None

    def interval_of(own: np.ndarray | slice) -> Interval:
        return over_episodes if drawn is None else over_held_out(drawn[own])

    interval = interval_of(slice(None))
    count = episodes if drawn is None else len(np.unique(drawn))
    summary = {
        "interval": {"over": held_out.kind if held_out else "episodes", "count": count},
        **_compared(scores, baselines, interval),
        "by_source": {
            part: {
                "episodes": int(own.sum()),
                "metrics": _each({name: x[own] for name, x in scores.items()}, interval_of(own)),
            }
            for part, own in by_source(data, split, scores).items()
        },
        "variants": {name: _compared(*variant, interval) for name, variant in variants.items()},
    }
    wider = held_out and held_out.wider
    if drawn is None or can_leave_one_out(drawn) or wider in (None, split) or split == "train":
        return summary
    # Every episode has the same classes. How others would score shows only among more of them.
    assert wider is not None
    more = summarised(tested, data, wider, episodes)
    return _with_widths(summary, more, (more["interval"]["count"] / count) ** 0.5)


def _compared(scores: Scores, baselines: Baselines, interval: Interval) -> dict[str, Any]:
    def curves(scores: Scores) -> dict[str, list]:
        return {name: list(map(interval, x.T)) for name, x in scores.items() if x.ndim > 1}

    return {
        "metrics": _each(scores, interval),
        "by_inner_step": curves(scores),
        "baselines": {name: _each(each, interval) for name, each in baselines.items()},
        "gains": {
            name: _each({k: x - other[k] for k, x in final(scores).items() if k in other}, interval)
            for name, other in zip(baselines, map(final, baselines.values()), strict=True)
        },
        "baselines_by_inner_step": {
            name: found for name, each in baselines.items() if (found := curves(each))
        },
    }


def _each(scores: Scores, interval: Interval) -> dict[str, dict[str, float]]:
    return {name: interval(x) for name, x in final(scores).items()}


def _with_widths(summary: Any, other: Any, factor: float) -> Any:
    """The means of one summary, with the scaled intervals of another."""
    if isinstance(summary, list):
        return [_with_widths(*pair, factor) for pair in zip(summary, other, strict=True)]
    if not isinstance(summary, dict):
        return summary
    if summary.keys() == {"mean", "ci95"}:
        return summary | {"ci95": factor * other["ci95"]}
    return {name: _with_widths(part, other[name], factor) for name, part in summary.items()}
