"""The baseline that needs no training at all."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from distmeta.data.source import Episode
from distmeta.learner import Meta, Metrics
from distmeta.learners.heads import flat
from distmeta.learners.network import Network


def nearest_neighbour(network: Network, meta: Meta, task: Episode, key: jax.Array) -> Metrics:
    """Gives a query the label of the support example whose features have the nearest direction."""
    # Running averages have seen no data yet, so the support set normalises.
    network = dataclasses.replace(network, running_statistics=False)
    done = network.run_episode(meta.params["model"], task.support_x, task.query_x, None, ())
    support, query = jnp.split(flat(done.outputs), [len(task.support_x)])
    nearest = optax.cosine_similarity(query[:, None], support, epsilon=1e-12).argmax(1)
    return {"accuracy": jnp.mean(task.support_y[nearest] == task.query_y)}
