"""The two kinds of task on a graph."""

from typing import Any, NamedTuple

STRUCTURE = "structure"  # The split whose tasks are edges.


class Nodes(NamedTuple):
    """An episode of one label, as node numbers."""

    positives: Any
    negatives: Any
    queries: Any
    answers: Any  # 1 for a query that has the label.
    node_count: Any


class Edge(NamedTuple):
    node: Any
    contexts: Any  # Its neighbour, and then the negative samples.
