"""MetaTNE (Lan et al. 2020): node embeddings and a set transformer, for labels that are new."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from distmeta.core.checks import Count, Rate, checked
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner, Objective, Outcome, Prediction, Transfer
from distmeta.core.meta import Meta
from distmeta.core.trees import PyTree, by_path
from distmeta.data.graphs.tasks import STRUCTURE, Edge, Nodes
from distmeta.learners.representations.graphs.scores import by_auc_and_f1, plain_classifiers, scored
from distmeta.models.architectures.set_transformer import SetTransformer

_TRANSFORMER = SetTransformer()


@checked
def metatne(
    transformer: SetTransformer = _TRANSFORMER,
    features: Count = 128,
    decay: Rate = 0.1,
    decay_every: Count = 500,
    weight_penalty: Rate = 0.01,
    baselines: bool = True,
    episodes_move_embeddings: bool = True,
) -> Learner:
    """Learns from a `graph`, by the objectives "train", on episodes, and "structure", on edges.

    Args:
      features: Of a node's embedding.
      decay: Step s is structural with probability 1 / (1 + decay * floor(s / decay_every)).
      weight_penalty: Multiplies half the squared norm of the transformer's kernels.
      baselines: Also score plain classifiers, on embeddings that only the same edges train.
      episodes_move_embeddings: As in the paper. With few labels, they learn those by heart.
    """
    tables = ["embedding", "structure_only"][: 1 + (baselines and episodes_move_embeddings)]

    def init(key: jax.Array, task: Nodes) -> Meta:
        table_key, key = jax.random.split(key)
        shape = 2, int(task.node_count), features
        node, context = (jax.random.uniform(table_key, shape) - 0.5) / features
        params = {name: {"node": node, "context": context} for name in tables}
        return Meta(
            params | {"transformer": transformer.init(key, node[:1], node[:1], False)["params"]}
        )

    def logits(meta: Meta, task: Nodes, key: jax.Array | None = None) -> jax.Array:
        table = meta.params["embedding"]["node"]
        # One lookup, so that the table's gradient is put together once.
        rows = table[jnp.concatenate([task.negatives, task.positives, task.queries])]
        ends = len(task.negatives), len(task.negatives) + len(task.positives)
        negatives, positives, queries = jnp.split(rows, ends)
        return odds(transformer, meta.params["transformer"], positives, negatives, queries, key)

    def on_episode(meta: Meta, carry: PyTree, task: Nodes, key: jax.Array) -> tuple:
        metrics = scored(logits(meta, task, key), task.answers)
        weights = by_path(meta.params["transformer"]).items()
        squares = sum(jnp.sum(w**2) for path, w in weights if path[-1] == "kernel")
        return metrics["loss"] + weight_penalty * squares / 2, Outcome(metrics)

    def on_edge(meta: Meta, carry: PyTree, task: Edge, key: jax.Array) -> tuple:
        losses = [_line_loss(meta.params[name], task) for name in tables]
        return sum(losses), Outcome({"loss": losses[0]})

    def choose(key: jax.Array, step: jax.Array) -> jax.Array:
        return jnp.int32(jax.random.uniform(key) < 1 / (1 + decay * (step // decay_every)))

    def check(task: PyTree) -> None:
        if not isinstance(task, Nodes):
            raise InputError("MetaTNE needs a graph as its data. Add data/graph.gin.")

    def trains(*starts: tuple[str, ...]) -> Callable[[PyTree], PyTree]:
        def mark(params: PyTree) -> PyTree:
            marks = [any(path[: len(s)] == s for s in starts) for path in by_path(params)]
            return jax.tree.unflatten(jax.tree.structure(params), marks)

        return mark

    on_episodes = trains(("transformer",), *[("embedding", "node")] * episodes_move_embeddings)
    on_edges = trains(*((name,) for name in tables))
    others = plain_classifiers(
        (lambda meta: meta.params[tables[-1]]["node"]) if baselines else None
    )
    sizes = {k: getattr(transformer, k) for k in ("attention", "heads", "hidden", "blocks")}
    return Learner(
        init=init,
        objectives={
            "train": Objective(on_episode, returns_loss=True, trains=on_episodes, sparse=True),
            STRUCTURE: Objective(on_edge, returns_loss=True, trains=on_edges, sparse=True),
        },
        evaluate=lambda meta, task, key: scored(logits(meta, task), task.answers),
        baselines=lambda meta, score: {name: score(each, meta) for name, each in others.items()},
        check=check,
        choose=choose,
        score=by_auc_and_f1,
        protocol="new labels",
        settings={
            "transformer": transformer,
            "features": features,
            "decay": (decay, decay_every),
            "weight_penalty": weight_penalty,
            "episodes_move_embeddings": episodes_move_embeddings,
        },
        prediction=Prediction(kind="graph", record={"set_transformer": sizes}),
        transfer=Transfer(rows_of={"nodes": ("node", "context")}),
    )


def odds(
    transformer: SetTransformer,
    weights: PyTree,
    positives: jax.Array,
    negatives: jax.Array,
    queries: jax.Array,
    key: jax.Array | None = None,
) -> jax.Array:
    """The log-odds that each query has the label, from embeddings. A key turns dropout on."""

    def distances(support: jax.Array, number: int) -> jax.Array:
        rngs = {} if key is None else {"dropout": jax.random.fold_in(key, number)}
        sets = jnp.asarray(
            transformer.apply({"params": weights}, support, queries, bool(rngs), rngs=rngs)
        )
        return jnp.sum((sets[:, -1] - sets[:, :-1].mean(1)) ** 2, -1)

    return (distances(negatives, 0) - distances(positives, 1)) / math.sqrt(queries.shape[1])


def _line_loss(tables: PyTree, edge: Edge) -> jax.Array:
    """Second-order LINE, with the negative samples averaged."""
    products = (tables["context"][edge.contexts] * tables["node"][edge.node]).sum(-1)
    return jax.nn.softplus(-products[0]) + jax.nn.softplus(products[1:]).mean()
