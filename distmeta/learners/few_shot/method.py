"""Builds a whole learner from a way to fit a support set."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.core.episode import (
    Episode,
)
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner, Objective, Outcome, Transfer
from distmeta.core.meta import Meta
from distmeta.core.scoring import Metrics
from distmeta.core.trees import PyTree, map_by_path
from distmeta.learners.few_shot import model_state
from distmeta.learners.few_shot.checks import check_task
from distmeta.learners.few_shot.nearest_neighbour import nearest_neighbour
from distmeta.learners.few_shot.parts import MethodParts
from distmeta.learners.few_shot.prediction import prediction_of
from distmeta.learners.few_shot.problem import (
    FewShotProblem,
    total_loss,
    unobserved,
)
from distmeta.models.model import State


class OuterStep(NamedTuple):
    """How a method trains, if not by the query loss after its fit. The parts are `Objective`'s."""

    contribute: Callable[[Meta, FewShotProblem], tuple[PyTree, Outcome]]
    returns_loss: bool = False
    update_shared: Callable[[PyTree, PyTree], PyTree] = lambda shared, statistics: shared
    adapts: bool = True  # It fits each task, so running averages would not fit the weights.


class Method(MethodParts):
    """A few-shot method. `MethodParts` documents its fields, and `learner` adds all the rest.

    Training, evaluation and prediction all come from the one `fit`, so they cannot disagree.
    """

    def learner(self, outer: OuterStep | None = None) -> Learner:
        network = self.network
        if network.running_statistics and not self.embeds and (outer is None or outer.adapts):
            raise InputError(
                f"{self.name} adapts the layers that batch norm follows, so running averages would "
                "not fit them. Set RUNNING_STATISTICS=False, or use anil, protonet, r2d2 or "
                "finetune."
            )
        if network.adapted is not None and (self.embeds or not self.adapts_some):
            raise InputError(
                f"{self.name} has no choice of what adapts. Set ADAPTED=None, or use maml, fomaml, "
                "meta_sgd, maml_plus_plus, proto_maml or finetune."
            )
        settings = {"method": self.name, "network": network, **self.settings}
        if not isinstance(network.module, nn.Module | tuple):  # Its text would hold its weights.
            settings["network.module"] = type(network.module).__name__
        return Learner(
            init=functools.partial(self.first_meta, learn_offset=outer is None),
            objectives={"train": self._objective(outer or OuterStep(self._query_loss, True))},
            evaluate=self._evaluate,
            frozen=self._frozen,
            check=functools.partial(check_task, self, self._evaluate),
            score=None if network.loss is None else "lowest loss",
            untrained={"nearest_neighbour": self._nearest_neighbour},
            protocol="transductive" if network.transductive else "inductive",
            learned=self.learned,
            prediction=prediction_of(self),
            transfer=Transfer(functools.partial(model_state.of_the_model, network)),
            settings=settings,
        )

    def _frozen(self, params: PyTree, task: Episode) -> PyTree:
        """What a method keeps for each weight, such as its rate, is frozen with it."""
        frozen = self.network.layout(task.support_x).roles.frozen
        return map_by_path(lambda path, _: (path[1:] or ("params",)) in frozen, params)

    def _objective(self, outer: OuterStep) -> Objective:
        def contribute(meta: Meta, carry: PyTree, task: Episode, key: jax.Array) -> tuple:
            problem, new_state = self.problem(meta, task, key, training=True)
            own, state = self.split(meta)
            value, outcome = outer.contribute(own, problem)
            change = model_state.change(state, new_state())
            return value, outcome._replace(statistics=(outcome.statistics, change))

        def update_shared(shared: PyTree, means: tuple[PyTree, State]) -> PyTree:
            own, state = model_state.unpacked(self.network, shared)
            own, state = outer.update_shared(own, means[0]), model_state.changed(state, means[1])
            return model_state.packed(self.network, own, state)

        return Objective(contribute, outer.returns_loss, update_shared=update_shared)

    def _query_loss(self, meta: Meta, problem: FewShotProblem) -> tuple[jax.Array, Outcome]:
        metrics = problem.scores(self.fit(meta, problem, unobserved).weights)
        return total_loss(metrics), Outcome(metrics)

    def _evaluate(self, meta: Meta, task: Episode, key: jax.Array) -> Metrics:
        problem, _ = self.problem(meta, task, key, training=False)
        fit = self.fitted(meta, problem, problem.scores)
        if fit.before is None:
            return problem.scores(fit.weights)
        return jax.tree.map(lambda first, rest: jnp.append(first, rest), fit.before, fit.after)

    def _nearest_neighbour(self, meta: Meta, task: Episode, key: jax.Array) -> Metrics:
        problem = self.problem_on_inputs(meta, task, key, training=False)
        return nearest_neighbour(dataclasses.replace(problem, weights=self.model_weights(meta)))
