"""How a learner is judged: what ranks its checkpoints, and what it is compared with."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from distmeta.core.addresses import Addresses
from distmeta.core.errors import InputError
from distmeta.core.meta import Meta
from distmeta.core.trees import PyTree

Metrics = dict[str, jax.Array]
Scores = dict[str, np.ndarray]  # By metric: `[episodes]`, or `[episodes, inner steps + 1]`.
Evaluate = Callable[[Meta, PyTree, jax.Array], Metrics]
# Such as "highest accuracy" or "lowest loss". Or a function of the mean metrics, higher is better.
Ranking = str | Callable[[Mapping[str, float]], float]

_SIGNS = {"highest": 1, "lowest": -1}


class Scorer(Protocol):
    """Scores a baseline on the very episodes that the learner is scored on."""

    def __call__(self, evaluate: Evaluate, meta: Meta | None, tuning: int | None = None) -> Scores:
        """On the devices. A `meta` of None stands for the weights that the run began with.

        With `tuning`, it scores so many validation episodes instead.
        """

    def first_meta(self) -> Meta | None:
        """The weights that the run began with, unless those of its warm start are gone."""

    def on_host(self, score: Callable[[Addresses], Mapping[str, Scores]]) -> Mapping[str, Scores]:
        """Scores baselines in NumPy. `score` gets a batch of addresses at a time."""


Baselines = Callable[[Meta, Scorer], Mapping[str, Scores]]
Tuned = Callable[[Meta, Scorer], Scores]


def no_baselines(meta: Meta, score: Scorer) -> Mapping[str, Scores]:
    return {}


class Variant(NamedTuple):
    """A further test, such as on a wider network. Its parts are like the learner's."""

    evaluate: Evaluate
    baselines: Baselines = no_baselines
    tuned: Tuned | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The part of a learner that results are made from.

    Attributes:
      score: Ranks checkpoints by their validation metrics, unless the experiment has `rank_by`.
        By default it is the highest accuracy or, without that, the lowest loss.
      baselines: `(meta, scorer) ->` the scores of other methods, by name.
      tuned: `(meta, scorer) ->` its own test scores, if a user would first tune a setting such as
        a rate. By default they are those of `evaluate`.
      untrained: A short way to give baselines that are like `evaluate`, and are scored with the
        weights that the run began with.
      variants: Further tests, by name. They play no part in validation.
      protocol: How held-out tasks are scored, as results name it.
      curve_every: So many inner steps lie between two entries of a metric that is a vector.
      learned: Settings that only give the first value of a meta-parameter, so that an evaluation
        cannot vary them.
    """

    score: Ranking | None = None
    baselines: Baselines = no_baselines
    tuned: Tuned | None = None
    untrained: Mapping[str, Evaluate] = dataclasses.field(default_factory=dict)
    variants: Mapping[str, Variant] = dataclasses.field(default_factory=dict)
    protocol: str = "inductive"
    curve_every: int = 1
    learned: Sequence[str] = ()

    def all_baselines(self, meta: Meta, score: Scorer) -> Mapping[str, Scores]:
        untrained = {name: score(evaluate, None) for name, evaluate in self.untrained.items()}
        return {**self.baselines(meta, score), **untrained}


def rank(ranking: Ranking | None, means: Mapping[str, float]) -> float:
    """A checkpoint's score from its mean validation metrics. Higher is better."""
    if callable(ranking):
        return ranking(means)
    ranking = ranking or ("highest accuracy" if "accuracy" in means else "lowest loss")
    direction, _, metric = ranking.partition(" ")
    return _SIGNS[direction] * means[metric]


def check_ranking(ranking: Ranking | None, metrics: Collection[str]) -> None:
    try:
        rank(ranking, dict.fromkeys(metrics, np.float64(0.5)))
    except KeyError as missing:
        cause = f"{ranking!r} cannot rank" if isinstance(ranking, str) else f"No {missing} ranks"
        raise InputError(
            f"{cause} the checkpoints, as validation gives {', '.join(metrics) or 'no metric'}. "
            f'Set RANK_BY (in Python, `Experiment.rank_by`) to "highest" or "lowest" and one of '
            f'those, as in "lowest {next(iter(metrics), "loss")}".'
        ) from None
