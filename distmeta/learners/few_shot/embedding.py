"""For methods that run a model's body once for each task, and then work on its features."""

import dataclasses
import functools
import operator

from distmeta.core.episode import count, queries_of, take
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree, by_path, map_by_path, selected
from distmeta.learners.few_shot.problem import FewShotProblem, penalty_of
from distmeta.learners.supervised.roles import below
from distmeta.models.model import Pass


def embedded(problem: FewShotProblem, body: Pass, own_head: bool) -> FewShotProblem:
    """The problem on the features of `body`, a pass over its support and then its queries.

    Unless the method has its `own_head`, the problem's weights become those of the model's head.
    """
    network, task, shots = problem.network, problem.task, count(problem.task.support_x)
    support, queries = slice(shots), slice(shots, None)
    on_features = dataclasses.replace(
        problem,
        task=task._replace(
            support_x=take(body.outputs, support), query_x=take(body.outputs, queries)
        ),
        body_penalty=penalty_of(body, problem.real(queries_of(task)), queries),
    )
    if own_head or (head := network.head_path) not in body.layers:
        return on_features
    assert head is not None
    if not below(frozenset(by_path(problem.weights)), head):
        return on_features
    weights, still = (
        functools.reduce(operator.getitem, head, problem.weights),
        below(problem.still, head),
    )
    head_state = selected(problem.state, lambda path: path[1 : 1 + len(head)] == head)
    if body.head is not None and not body.penalties and not head_state:
        frozen = [
            "/".join(path) for path in below(network.layout(task.support_x).roles.frozen, head)
        ]
        alone = dataclasses.replace(
            network,
            module=body.head,
            head=None,
            running_statistics=False,
            frozen=frozen,
            fine_tune_from=None,
        )
        return dataclasses.replace(
            on_features, network=alone, weights=weights, still=still, state={}
        )
    # The head cannot run alone, as when another layer wraps it, so the whole model runs each time.
    if network.running_statistics:
        raise InputError(
            f"With RUNNING_STATISTICS, the model must be a linen module that returns the output of "
            f"its layer {network.head!r} as it is. Set RUNNING_STATISTICS=False."
        )

    def whole(own: PyTree) -> PyTree:
        found = {(*head, *path): x for path, x in by_path(own).items()}
        return map_by_path(lambda path, x: found.get(path, x), problem.weights)

    return dataclasses.replace(problem, weights=weights, still=still, whole=whole)
