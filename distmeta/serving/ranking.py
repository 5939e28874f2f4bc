"""Ranks a graph's nodes for a new label."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from scipy.special import expit

from distmeta.core.errors import InputError, some
from distmeta.core.trees import PyTree
from distmeta.data.episodes.rows import blocks
from distmeta.data.files.listing import existing, on_disk
from distmeta.data.files.pair_lists import Lines, read_lines
from distmeta.data.graphs.tasks import NodeFeatures
from distmeta.learners.representations.graphs import ridge
from distmeta.learners.representations.graphs.metatne import odds
from distmeta.models.architectures.set_transformer import SetTransformer
from distmeta.storage import stored

_ANSWERS = dict.fromkeys(("1", "1.0", "+1", "true", "yes", "positive", "pos"), True)
_ANSWERS |= dict.fromkeys(("0", "0.0", "-1", "false", "no", "negative", "neg"), False)
_BATCH_ROWS = 2**13  # Nodes that are worked on at once, counting each set that one is in.


# From the numbers of the positive nodes, the negative ones and the queries, to log-odds.
Classify = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class GraphModel:
    nodes: pl.Series
    embeddings: np.ndarray  # [nodes, features]
    classify: Classify

    @classmethod
    def of(cls, found: stored.Stored) -> "GraphModel":
        nodes, params = pl.Series("node", found.record["nodes"]), found.params
        if sizes := found.record.get("set_transformer"):
            table, weights = params["embedding"]["node"], params["transformer"]
            classify = functools.partial(_by_transformer, SetTransformer(**sizes), weights, table)
            return cls(nodes, table, classify)
        features = NodeFeatures(*(found.arrays[f"meta.shared.{k}"] for k in NodeFeatures._fields))
        return cls(nodes, features.spectrum, functools.partial(_by_ridge, params, features))

    def adapt(self, support: str | os.PathLike | Mapping[Any, bool]) -> "Ranking":
        """Takes a file with a node and 1 or 0 on each line, or such a mapping."""
        if isinstance(support, Mapping):
            support = [[str(node), str(answer)] for node, answer in support.items()]  # type: ignore[assignment]
        lines = self._lines(support, "The support")
        words = lines.column(1).str.to_lowercase()
        lines.refuse(~words.is_in(list(_ANSWERS)).fill_null(False), "needs a node, then 1 or 0")
        given = pl.DataFrame({"node": lines.column(0), "given": words.replace_strict(_ANSWERS)})
        conflicts = given.select(pl.col("given").n_unique().over("node") > 1).to_series()
        lines.refuse(conflicts, "names a node that is both positive and negative")
        if given["given"].n_unique() < 2:
            raise InputError(f"{lines.name} needs both a positive and a negative node.")
        return Ranking(self, given.unique().sort("node"))

    def numbers(self, nodes: pl.Series) -> np.ndarray:
        return nodes.cast(pl.Enum(self.nodes)).to_physical().to_numpy()

    def _lines(self, given: Any, name: str) -> Lines:
        """Lines that each start with a known node, after any header."""
        if isinstance(given, str | os.PathLike):
            path = existing(given)
            if path.is_dir():
                raise InputError(f"{path} is a folder. Name a file with a node on each line.")
            lines = read_lines(on_disk(str(path), path.parts)).without_comments(self.nodes)
            first = lines.frame["cells"][0]
            if first[0] not in self.nodes and not _is_data(first):
                lines = lines.without_header()
        else:
            cells = pl.DataFrame({"cells": given}, {"cells": pl.List(pl.String)})
            lines = Lines(name, cells.with_row_index("line", 1))
        unknown = ~lines.column(0).is_in(self.nodes.implode())
        lines.refuse(
            unknown,
            f"names none of the graph's nodes ({some(self.nodes.to_list())}) that have edges",
        )
        return lines


@dataclasses.dataclass(frozen=True)
class Ranking:
    model: GraphModel
    given: pl.DataFrame

    def predict(self, queries: str | os.PathLike | Sequence[Any] | None = None) -> pl.DataFrame:
        """The likeliest first, with what the support said of each. By default, all the nodes."""
        model, nodes = self.model, self.model.nodes
        if queries is not None:
            listed = (
                queries if isinstance(queries, str | os.PathLike) else [[str(x)] for x in queries]
            )
            nodes = model._lines(listed, "The queries").column(0).unique(maintain_order=True)
        if nodes.is_empty():
            raise InputError("There are no queries.")
        yes, no = (model.numbers(self.given.filter(given=x)["node"]) for x in (True, False))
        with jax.default_matmul_precision("highest"):
            found = model.classify(yes, no, model.numbers(nodes))
        frame = pl.DataFrame({"node": nodes, "probability": expit(found)})
        frame = frame[np.argsort(-found, kind="stable")].with_row_index("rank", 1)
        frame = frame.join(
            self.given.cast({"given": pl.Int8}), "node", "left", maintain_order="left"
        )
        return frame.select("rank", "node", "given", "probability")


def _by_transformer(
    transformer: SetTransformer, weights: PyTree, table: np.ndarray, *nodes: np.ndarray
) -> np.ndarray:
    positives, negatives, queries = nodes
    run = functools.partial(jax.jit(odds, static_argnums=0), transformer, weights)
    size = max(1, _BATCH_ROWS // (len(positives) + len(negatives)))
    return _in_batches(lambda x: run(table[positives], table[negatives], table[x]), queries, size)


def _by_ridge(params: PyTree, features: NodeFeatures, *nodes: np.ndarray) -> np.ndarray:
    def rows(numbers: np.ndarray) -> NodeFeatures:
        return jax.tree.map(lambda x: x[numbers], features)

    positives, negatives, queries = nodes
    support = rows(np.concatenate([positives, negatives]))
    has = jnp.arange(len(support.degree)) < len(positives)
    fit = jax.jit(lambda rows: ridge.fitted(params, ridge.weighted(params, rows), has))(support)
    run = jax.jit(lambda fit, rows: fit.log_odds(ridge.weighted(params, rows)))
    return _in_batches(lambda x: run(fit, rows(x)), queries, _BATCH_ROWS)


def _in_batches(run: Callable, queries: np.ndarray, size: int) -> np.ndarray:
    found = [run(queries[batch]) for batch in blocks(len(queries), size)]
    return np.concatenate(found, dtype=float)[: len(queries)]


def _is_data(cells: pl.Series) -> bool:
    """Whether a first line that names an unknown node is a mistake, and no header."""
    return cells[0].isdecimal() or cells[-1].lower() in _ANSWERS
