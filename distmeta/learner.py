"""The learner protocol: all that the loop knows about a method.

Every function is pure and sees one task. The loop adds batching, devices and checkpoints.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
Metrics = dict[str, jax.Array]
Scores = dict[str, np.ndarray]  # By metric: `[episodes]`, or `[episodes, inner steps + 1]`.


class Meta(NamedTuple):
    """What all tasks share."""

    params: PyTree  # The meta-parameters.
    shared: PyTree = ()  # State that has no gradient; see `Objective.update_shared`.


class Outcome(NamedTuple):
    """What a task yields beside its gradient."""

    metrics: Metrics  # Scalars. The loop logs their means.
    carry: PyTree = ()  # Handed to the same task slot at the objective's next step.
    statistics: PyTree = ()  # Averaged over tasks for `Objective.update_shared`.
    failed: Any = False  # It gave no gradient. Too many steps in which all fail stop the run.


@dataclasses.dataclass(frozen=True)
class Objective:
    """One kind of outer step, with its own task stream, carry and optimizer state.

    Attributes:
      contribute: `(meta, carry, task, key) -> (gradient, Outcome)`.
      returns_loss: `contribute` returns a scalar in place of the gradient. The loop then
        differentiates a whole chunk of tasks at once, and no task needs a gradient of its own.
      sparse: A task touches little of the meta-parameters, so a chunk can hold many.
      init_carry: `(meta, task, key) -> carry`.
      update_shared: `(meta.shared, mean statistics) -> meta.shared`.
      trains: `meta.params ->` a tree of booleans that marks the arrays to update.
    """

    contribute: Callable[[Meta, PyTree, PyTree, jax.Array], tuple[PyTree, Outcome]]
    returns_loss: bool = False
    sparse: bool = False
    init_carry: Callable[[Meta, PyTree, jax.Array], PyTree] = lambda meta, task, key: ()
    update_shared: Callable[[PyTree, PyTree], PyTree] = lambda shared, statistics: shared
    trains: Callable[[PyTree], PyTree] = lambda params: jax.tree.map(lambda _: True, params)


Evaluate = Callable[[Meta, PyTree, jax.Array], Metrics]


class Scorer(Protocol):
    def __call__(self, evaluate: Evaluate, meta: Meta | None, tuning: int | None = None) -> Scores:
        """Scores the episodes of the result or, to tune on, so many validation episodes.

        A `meta` of None stands for what `init` made.
        """


Baselines = Callable[[Meta, Scorer], Mapping[str, Scores]]


class Variant(NamedTuple):
    """A further test, such as on a wider network. Its parts are like the learner's."""

    evaluate: Evaluate
    baselines: Baselines = lambda meta, score: {}


def is_finite(tree: PyTree) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def accuracy_or_loss(means: Mapping[str, float]) -> float:
    return means["accuracy"] if "accuracy" in means else -means["loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner:
    """A method.

    Attributes:
      init: `(key, task) -> Meta`. The task is a concrete example from the first objective.
      objectives: Keyed by the split that each draws its tasks from; most have only "train".
      evaluate: `(meta, task, key) -> metrics` on a held-out task. A metric is a scalar, or a
        vector with an entry for each inner step from step 0, the last being the score.
      curve_every: So many inner steps lie between two entries of such a vector.
      untrained: Baselines by name. Each is like `evaluate`, and sees the run's first weights.
      baselines: `(meta, scorer) ->` the scores of other methods, by name.
      variants: Further tests, by name. They play no part in validation.
      frozen: `(meta.params, task) ->` a tree of booleans that marks what no objective updates.
      check: `(task) ->` raises `InputError` if the method cannot take such tasks. It sees one
        from training and one that is held out, in NumPy, before anything else.
      choose: `(key, step) ->` the position in `objectives` of the one to take at that step.
      score: Ranks checkpoints by their mean validation metrics. Higher is better.
      after_validation: `(meta, step, mean metrics) -> (meta, stop)`, for curricula.
      adapt: `(meta, support_x, support_y, ways=None) -> adapted`, for learners that label new
        inputs. For tables it runs under `vmap`.
      predict: `(adapted, x) -> outputs`.
      protocol: How held-out tasks are scored, as results name it.
      independent: No query's answer can depend on the others. If that is not known, it is tried.
      signature: `(meta, task) ->` a few numbers that tell this model from another with the same
        weights. It must use only the task's shapes.
      warm_shared: `meta.shared` describes the weights, as running averages do, so a warm start
        loads it. A count of steps, or any other progress of a run, starts afresh.
      settings: Plain values that must not change when a run is resumed.
      learned: Those of them that only give the first value of a meta-parameter.
      record: Plain values that are saved with the model, so that it can be used with no config.
    """

    init: Callable[[jax.Array, PyTree], Meta]
    objectives: Mapping[str, Objective]
    evaluate: Evaluate
    curve_every: int = 1
    untrained: Mapping[str, Evaluate] = dataclasses.field(default_factory=dict)
    baselines: Baselines = lambda meta, score: {}
    variants: Mapping[str, Variant] = dataclasses.field(default_factory=dict)
    frozen: Callable[[PyTree, PyTree], PyTree] = lambda params, task: jax.tree.map(
        lambda _: False, params
    )
    check: Callable[[PyTree], None] = lambda task: None
    choose: Callable[[jax.Array, jax.Array], jax.Array | int] = lambda key, step: 0
    score: Callable[[Mapping[str, float]], float] = accuracy_or_loss
    after_validation: Callable[[Meta, int, Mapping[str, float]], tuple[Meta, bool]] | None = None
    adapt: Callable[..., PyTree] | None = None
    predict: Callable[[PyTree, Any], jax.Array] | None = None
    protocol: str = "inductive"
    independent: bool = False
    signature: Callable[[Meta, PyTree], jax.Array] | None = None
    warm_shared: bool = False
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    learned: Sequence[str] = ()
    record: Mapping[str, object] = dataclasses.field(default_factory=dict)
