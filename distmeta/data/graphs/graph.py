"""Tasks on one graph: episodes of a label, and edges with negative samples."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from distmeta.core.addresses import Addresses, distinct
from distmeta.core.checks import Count, Natural, Seed, Shots, checked
from distmeta.core.errors import InputError, some
from distmeta.core.source import HeldOut, Source
from distmeta.data.episodes.splits import Shares, split_by_seed
from distmeta.data.files.listing import DataPath, existing
from distmeta.data.graphs.tasks import STRUCTURE, Edge, NodeFeatures, Nodes


@checked
def graph(
    path: DataPath = None,
    positives: Shots = 10,
    negatives: Shots = 20,
    negative_samples: Shots = 5,
    shares: Shares | None = None,
    seed: Seed = 0,
    spectrum: Count | None = None,
    known_labels: Natural = 128,
) -> Source:
    """The labels are split, and all splits share the nodes and edges.

    Args:
      path: A .mat file, or a folder or zip with a list of edges and a list of labels.
      positives: Nodes with the label in the support, and as many again among the queries.
      negatives: The same, without it.
      negative_samples: For each edge, drawn by degree to the power 0.75.
      shares: Of the labels. By default 60% train and 20% are tested, both rounded down.
      spectrum: Also describe the nodes, for `graph_ridge`, by so many eigenvectors.
      known_labels: And by so many of the training labels at most, the largest first.
    """
    from scipy.stats.sampling import DiscreteGuideTable  # These are slow to import.

    from distmeta.data.graphs.features import node_features
    from distmeta.data.graphs.reading import read_graph

    if path is None:
        raise InputError("This recipe needs a graph. Pass --data.")
    found = read_graph(existing(path))
    count, labels = len(found.nodes), np.array(found.labels)
    if len(labels) < 3:
        raise InputError(f"The graph has {len(labels)} labels, but each of three splits needs one.")
    train, test = 3 * len(labels) // 5, len(labels) // 5
    split = split_by_seed(
        labels, shares or (train or 1, len(labels) - train - test, test), seed, at_least=1
    )
    starts, members = found.members.indptr, found.members.indices
    sizes = np.diff(starts)
    usable = (sizes > 2 * positives) & (count - sizes >= 2 * negatives)
    pools = {k: np.flatnonzero(usable & np.isin(labels, v)) for k, v in split.classes.items()}
    for name, pool in pools.items():
        if not len(pool):
            raise InputError(
                f"None of the {len(split.classes[name])} labels of the {name} split has more than "
                f"{2 * positives} nodes and at least {2 * negatives} others ({usable.sum()} of all "
                f"{len(labels)} do). Lower POSITIVES or NEGATIVES, or try another DATA_SEED."
            )
    # Before the ith member of a label lie so many other nodes. Offsets keep all labels in order.
    label_of = np.repeat(np.arange(len(labels)), sizes)
    others_before = members - (np.arange(len(members)) - starts[label_of]) + count * label_of
    taught = np.flatnonzero(np.isin(labels, split.classes["train"]))
    known = taught[np.argsort(-sizes[taught], kind="stable")][:known_labels]
    column = np.full(len(labels), -1)
    column[known] = range(len(known))
    edges = found.edges.tocoo()
    by_weight = DiscreteGuideTable(edges.data)
    by_degree = DiscreteGuideTable(found.edges.sum(1) ** 0.75)

    def edge(addresses: Addresses) -> Edge:
        uniform = addresses.uniform("edge", 1 + negative_samples) + 2.0**-54  # Never 0.
        chosen = by_weight.ppf(uniform[:, 0]).astype(int)
        contexts = np.column_stack([edges.col[chosen], by_degree.ppf(uniform[:, 1:])])
        return Edge(edges.row[chosen].astype(np.int32), contexts.astype(np.int32))

    def label_at(addresses: Addresses) -> np.ndarray:
        pool = pools[addresses.split]
        return pool[(len(pool) * addresses.uniform("label")).astype(int)]

    def episode(addresses: Addresses) -> Nodes:
        label = label_at(addresses)
        start = starts[label, None]
        inside = members[start + distinct(addresses.uniform("with", 2 * positives), sizes[label])]
        ranks = distinct(addresses.uniform("without", 2 * negatives), count - sizes[label])
        outside = (
            ranks + others_before.searchsorted(ranks + count * label[:, None], "right") - start
        )
        queries = np.hstack([inside[:, positives:], outside[:, negatives:]])
        order = addresses.uniform("order", positives + negatives).argsort()
        queries, answers = np.take_along_axis(queries, order, 1), order < positives
        parts = inside[:, :positives], outside[:, :negatives], queries, answers
        return Nodes(
            *(x.astype(np.int32) for x in (*parts, np.full(len(label), count), column[label]))
        )

    @functools.cache
    def described() -> NodeFeatures | None:
        return node_features(found.edges, found.members[known], spectrum) if spectrum else None

    def read_as(record: Mapping[str, Any]) -> Source:
        if differing := sorted(set(record["nodes"]).symmetric_difference(found.nodes)):
            raise InputError(
                f"The run has an embedding for each node of its graph, but only one of the two "
                f"graphs has {some(differing)}. Train on this graph."
            )
        return source

    source = Source(
        name="graph",
        sample=lambda addresses: (edge if addresses.split == STRUCTURE else episode)(addresses),
        resident=lambda split: described(),
        seed=seed,
        split_name=split.name,
        digest=found.digest,
        settings={
            "sizes": (positives, negatives, negative_samples),
            "split": split.name,
            "features": (spectrum, known_labels),
        },
        members=split.classes,
        held_out=HeldOut("labels", lambda addresses: label_at(addresses)[:, None]),
        record={"nodes": found.nodes},
        read_as=read_as,
    )
    return source
