"""The baseline that needs no training at all."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from distmeta.core.episode import masked_mean, queries_of
from distmeta.core.scoring import Metrics
from distmeta.core.targets import has_ways
from distmeta.learners.few_shot.heads import flat
from distmeta.learners.few_shot.problem import FewShotProblem


def nearest_neighbour(problem: FewShotProblem) -> Metrics:
    """Gives a query the label of the support example whose features have the nearest direction."""
    task, network = problem.task, problem.network
    shapes = [
        [x.shape[1:] for x in jax.tree.leaves(each)] for each in (task.support_x, task.query_x)
    ]
    if not has_ways(task.support_y) or shapes[0] != shapes[1]:
        return {}
    first = network.layout(task.support_x).first
    has_features = first.features is not None and first.calls_of(network.head_path) == 1
    # Running averages have seen no data yet, so the support set normalises.
    network = dataclasses.replace(
        network, running_statistics=False, head=network.head if has_features else None
    )
    done = dataclasses.replace(problem, network=network).episode_pass(headless=True)
    support, query = jnp.split(flat(done.outputs), [len(task.support_y)])
    likeness = optax.cosine_similarity(query[:, None], support, epsilon=1e-12)
    if (real := problem.real(problem.support)) is not None:
        likeness = jnp.where(real, likeness, -jnp.inf)
    is_right = task.support_y[likeness.argmax(1)] == task.query_y
    return {"accuracy": masked_mean(is_right, problem.real(queries_of(task)))}
