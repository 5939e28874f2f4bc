"""The two kinds of task on a graph, and what is known of its nodes."""

from typing import Any, NamedTuple

STRUCTURE = "structure"  # The split whose tasks are edges.


class Nodes(NamedTuple):
    """An episode of one label, as node numbers."""

    positives: Any
    negatives: Any
    queries: Any
    answers: Any  # 1 for a query that has the label.
    node_count: Any
    label: Any = -1  # Its column among the known labels, if it is one of those.


class Edge(NamedTuple):
    node: Any
    contexts: Any  # Its neighbour, and then the negative samples.


class NodeFeatures(NamedTuple):
    """Each has a row for each node."""

    spectrum: Any
    labels: Any  # 1 for each known label that it has.
    nearby: Any  # How much more common each known label is among its neighbours than overall.
    degree: Any  # The logarithm.
