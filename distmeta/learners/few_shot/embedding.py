"""Runs a model's body once for each task, so that a method can work on its features."""

import dataclasses
import functools
import operator

from distmeta.core.episode import count, queries_of, take
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree, assembled, by_path, selected
from distmeta.learners.few_shot.problem import FewShotProblem, penalty_of
from distmeta.learners.supervised.network import Network
from distmeta.learners.supervised.roles import below
from distmeta.models.model import Pass


def on_features(problem: FewShotProblem, body: Pass) -> FewShotProblem:
    """The problem on the outputs of `body`, a pass over its support and then its queries."""
    task, shots = problem.task, count(problem.task.support_x)
    support, queries = (take(body.outputs, rows) for rows in (slice(shots), slice(shots, None)))
    penalty = penalty_of(body, problem.real(queries_of(task)), slice(shots, None))
    task = task._replace(support_x=support, query_x=queries)
    return dataclasses.replace(problem, task=task, body_penalty=penalty)


def on_the_head(problem: FewShotProblem, body: Pass) -> FewShotProblem:
    """The problem whose weights are those of the model's head. If it can, it runs on features."""
    network, head = problem.network, problem.network.head_path
    if head is None or not below(frozenset(by_path(problem.weights)), head):
        return on_features(problem, body)
    weights = functools.reduce(operator.getitem, head, problem.weights)
    own: dict = {"weights": weights, "still": below(problem.still, head)}
    has_state = selected(problem.state, lambda path: path[1 : 1 + len(head)] == head)
    if body.head is not None and not body.penalties and not has_state:
        options = {name: getattr(network, name) for name in ("dtype", "loss", "metrics")}
        alone = Network(body.head, head=None, **options)
        return dataclasses.replace(on_features(problem, body), network=alone, state={}, **own)
    # The head cannot run alone, as when another layer wraps it, so the whole model runs each time.
    if network.running_statistics:
        raise InputError(
            "With RUNNING_STATISTICS, the model must be a linen module that returns the output of "
            f"its layer {network.head!r} as it is. Set RUNNING_STATISTICS=False."
        )

    def whole(weights: PyTree) -> PyTree:
        nested = functools.reduce(lambda tree, name: {name: tree}, reversed(head), weights)
        return assembled(problem.weights, problem.weights, nested)

    return dataclasses.replace(problem, whole=whole, **own)
