"""The learner protocol: all that the loop knows about a method.

Every function is pure and sees one task. The loop adds batching, devices and checkpoints.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import jax

from distmeta.core.errors import InputError
from distmeta.core.meta import Meta
from distmeta.core.scoring import Evaluate, Evaluation, Metrics
from distmeta.core.trees import PyTree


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
      sparse: A task needs no copy of the meta-parameters, as when it reads a few rows of a table
        or has no inner loop. A chunk can then hold many tasks.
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """The part of a learner that the loop runs.

    Attributes:
      init: `(key, task) -> Meta`. The task is a concrete example from the first objective.
      objectives: Keyed by the split that each draws its tasks from; most have only "train".
      evaluate: `(meta, task, key) -> metrics` on a held-out task. A metric is a scalar, or a
        vector with an entry for each inner step from step 0, the last being the score.
      choose: `(key, step) ->` the position in `objectives` of the one to take at that step.
      frozen: `(meta.params, task) ->` a tree of booleans that marks what no objective updates.
      check: `(task) ->` raises `InputError` if the method cannot take such tasks. It sees one
        from training and one that is held out, in NumPy, before anything else.
      after_validation: `(meta, step, mean metrics) -> (meta, stop)`, for curricula.
    """

    init: Callable[[jax.Array, PyTree], Meta]
    objectives: Mapping[str, Objective]
    evaluate: Evaluate
    choose: Callable[[jax.Array, jax.Array], jax.Array | int] = lambda key, step: 0
    frozen: Callable[[PyTree, PyTree], PyTree] = lambda params, task: jax.tree.map(
        lambda _: False, params
    )
    check: Callable[[PyTree], None] = lambda task: None
    after_validation: Callable[[Meta, int, Mapping[str, float]], tuple[Meta, bool]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a trained learner can do outside its run. Its functions must be pure.

    Attributes:
      kind: Tells `distmeta.load` what to open the weights as. Runs and exports state it.
      record: Plain values that are saved with the weights, so that they can be used with no config.
      adapt: `(meta, support_x, support_y, ways=None, mask=None) -> adapted`. For tables it runs
        under `vmap`.
      predict: `(adapted, x) -> outputs`.
      independent: No query's answer can depend on the others. If that is not known, it is tried.
      ignores_padding: Examples that `mask` leaves out are known to change nothing.
      signature: `(meta, task) ->` a few numbers that tell this model from another with the same
        weights. It must use only the task's shapes.
      void_label: A label that names no class.
      own_loss: The loss is a user's, so a single output for a whole number need not be a logit.
    """

    kind: Literal["answers", "graph", "subspace", "rule", "optimizer"] = "answers"
    record: Mapping[str, object] = dataclasses.field(default_factory=dict)
    adapt: Callable[..., PyTree] | None = None
    predict: Callable[[PyTree, PyTree], PyTree] | None = None
    independent: bool = False
    ignores_padding: bool = False
    signature: Callable[[Meta, PyTree], jax.Array] | None = None
    void_label: int | None = None
    own_loss: bool = False


class Transfer(NamedTuple):
    """What a warm start may load beside the meta-parameters, and what it must not.

    Attributes:
      shared: `meta.shared ->` the part of it that describes the weights, as running averages do.
        A count of steps, or any other progress of a run, starts afresh.
      rows_of: By a list in the data's record, the names of the arrays with a row for each of its
        items. They are refused if the two runs' lists differ.
    """

    shared: Callable[[PyTree], PyTree] = lambda shared: ()
    rows_of: Mapping[str, Sequence[str]] = MappingProxyType({})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner(Training, Evaluation):
    """A method. It takes the fields of `Training` and of `Evaluation`, and needs only three.

    Attributes:
      settings: Plain values that must not change when a run is resumed.
    """

    prediction: Prediction = dataclasses.field(default_factory=Prediction)
    transfer: Transfer = dataclasses.field(default_factory=Transfer)
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def adapt(self, meta: Meta, x: PyTree, y: PyTree, *more: Any, **options: Any) -> PyTree:
        """Fits a new task's labelled examples. Hand the result to `predict`.

        A few-shot learner also takes `ways`, the number of the task's classes, and a `mask` that
        is False for padding.
        """
        if self.prediction.adapt is None:
            raise InputError("This learner does not label new inputs.")
        return self.prediction.adapt(meta, x, y, *more, **options)

    def predict(self, adapted: PyTree, x: PyTree) -> PyTree:
        """The model's outputs for new inputs, such as logits."""
        assert self.prediction.predict is not None
        return self.prediction.predict(adapted, x)
