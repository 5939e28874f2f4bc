"""Reads an undirected graph whose nodes have labels, from two lists or from a MATLAB file."""

import io
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from distmeta.core.errors import InputError, some
from distmeta.core.named_arrays import sha256
from distmeta.data.files.listing import File, list_files
from distmeta.data.files.pair_lists import Lines, read_lines

log = logging.getLogger(__name__)

_NOT_DATA = re.compile(r"readme|licen[cs]e|\.(md|pdf|zip|html|py|json|png|jpg)$", re.IGNORECASE)
_LABELS = re.compile(r"label|group|categor|communit|class|member", re.IGNORECASE)
_EDGES = re.compile(r"edge|link|network|graph", re.IGNORECASE)


class Graph(NamedTuple):
    """Nodes and labels are numbered in the order of their names, the shorter first."""

    nodes: list[str]
    labels: list[str]
    edges: sparse.csr_array  # [nodes, nodes]: symmetric weights.
    members: sparse.csr_array  # [labels, nodes]

    @property
    def digest(self) -> str:
        arrays = {"nodes": np.array(self.nodes), "labels": np.array(self.labels)}
        arrays |= {"edges": np.array(self.edges.nonzero(), int), "weights": self.edges.data}
        return sha256(arrays | {"members": np.array(self.members.nonzero(), int)})


def read_graph(path: Path) -> Graph:
    files = [f for f in list_files(path, lambda name: True) if not _NOT_DATA.search(f.parts[-1])]
    graphs = {str(file): _from_matlab(file) for file in files if file.suffix == ".mat"}
    lists = [file for file in files if file.suffix != ".mat"]
    if pair := _two_lists(path, lists, required=not graphs):
        graphs[pair[0].name] = _from_lists(*pair)
    if len({graph.digest for graph in graphs.values()}) > 1:
        raise InputError(f"{path} holds different graphs: {some(list(graphs))}. Name one.")
    return next(iter(graphs.values()))


def _two_lists(path: Path, files: Sequence[File], required: bool) -> tuple[Lines, Lines] | None:
    """The edges and the labels, by their files' names. Lists of names alone are passed over."""
    labels = [file for file in files if _LABELS.search(file.parts[-1])]
    edges = [file for file in files if file not in labels and _EDGES.search(file.parts[-1])]
    if len(files) == 2 and len(labels) + len(edges) == 1:
        other = [file for file in files if file not in labels + edges]
        edges, labels = edges or other, labels or other
    found = []
    for candidates in (edges, labels):
        # An archive often lies beside its unpacked copy.
        lists = [read_lines(file) for file in {file.read(): file for file in candidates}.values()]
        found.append(
            [x for x in lists if len(lists) == 1 or (x.column(1).is_not_null() & ~x.marked).any()]
        )
    if [len(lists) for lists in found] == [1, 1]:
        return found[0][0], found[1][0]
    if required:
        held = some([file.parts[-1] for file in files], 9) or "neither"
        raise InputError(
            f"{path} must be a .mat file, or a folder or zip with one list named like edges.csv "
            f"and one like labels.csv. It holds {held}."
        )
    return None


def _nodes(edges: Lines) -> pl.Series:
    """The names in an edge list, including those like #tag that only ever begin a line."""
    first, second, marked = edges.column(0), edges.column(1), edges.marked
    sure = pl.concat([first.filter(~marked), second.filter(~marked)]).unique().implode()
    is_prose = ~edges.frame["cells"].list.len().is_between(2, 3)
    is_title = ((~marked).cum_sum() == 0) & (~marked).any() & ~second.is_in(sure)
    is_struck_out = first.str.slice(1).is_in(sure) & ~first.is_in(second.implode())
    is_edge = ~marked | ~(is_prose | is_title | is_struck_out)
    return pl.concat([first.filter(is_edge), second.filter(is_edge)]).unique()


def _from_lists(edges: Lines, labels: Lines) -> Graph:
    nodes = _nodes(edges)
    edges, labels = edges.without_comments(nodes), labels.without_comments(nodes)
    for lines in (edges, labels):
        lines.refuse(lines.column(1).is_null(), "needs two cells")
    edges.refuse(edges.column(3).is_not_null(), "has more than two nodes and a weight")
    # A header is a first line that names no node.
    later = pl.concat([edges.column(0)[1:], edges.column(1)[1:], labels.column(0)[1:]])
    if not edges.frame["cells"][0].head(2).is_in(later.implode()).any():
        edges = edges.without_header()
    ends = pl.concat([edges.column(0), edges.column(1)]).unique()
    if labels.column(0)[0] not in ends:
        labels = labels.without_header()
    if labels.frame.is_empty():
        raise InputError(f"{labels.name} has no labels of the nodes in {edges.name}.")
    if (sizes := labels.frame["cells"].list.len()).n_unique() == 1:
        labels.refuse(sizes > 2, "has a third column, like every line. Give one label a line")
    weights = edges.column(2).fill_null("1").cast(pl.Float32, strict=False).fill_null(-1)
    edges.refuse(~weights.is_finite() | (weights <= 0), "has a weight that is not a number above 0")
    if 2 * (unknown := ~labels.column(0).is_in(ends.implode())).sum() > len(unknown):
        labels.refuse(unknown, f"must start with a node of {edges.name}, but most do not")
    members = pl.DataFrame({"node": labels.column(0), "label": labels.frame["cells"].list.slice(1)})
    links = pl.DataFrame({"a": edges.column(0), "b": edges.column(1), "weight": weights})
    return _cleaned(edges.name, links, members.explode("label"), labels.column(0))


def _from_matlab(file: File) -> Graph:
    """Nodes and labels are named by their numbers, from 1."""
    from scipy.io import loadmat

    try:
        arrays = loadmat(
            io.BytesIO(file.read()), variable_names=("network", "group"), spmatrix=False
        )
        network, group = sparse.coo_array(arrays["network"]), sparse.coo_array(arrays["group"])
    except KeyError as name:
        raise InputError(f"{file} has no {name}. It needs `network` and `group`.") from None
    except Exception as error:  # SciPy raises many types for a broken file.
        raise InputError(f"Cannot read {file}: {error}. Save it with MATLAB's -v7.") from None
    if network.shape != (group.shape[0],) * 2:
        raise InputError(
            f"In {file}, network must be [nodes, nodes] and group [nodes, labels], but they are "
            f"{list(network.shape)} and {list(group.shape)}."
        )
    if not (np.isfinite(network.data) & (network.data >= 0)).all():
        raise InputError(f"The network of {file} has a weight that is negative or not finite.")
    network = sparse.triu(network.maximum(network.T), format="coo")
    network.eliminate_zeros()

    def names(numbers: np.ndarray) -> pl.Series:
        return pl.Series(numbers + 1).cast(pl.String)

    links = {"a": names(network.row), "b": names(network.col), "weight": np.float32(network.data)}
    members = {"node": names(group.row), "label": names(group.col)}
    listed = names(np.arange(network.shape[0]))
    return _cleaned(
        str(file), pl.DataFrame(links), pl.DataFrame(members).filter(group.data > 0), listed
    )


def _cleaned(name: str, links: pl.DataFrame, members: pl.DataFrame, listed: pl.Series) -> Graph:
    """Drops self-loops, then isolated nodes. A repeated edge keeps its largest weight."""

    def ordered(names: pl.Series) -> list[str]:
        return sorted(names.unique(), key=lambda name: (len(name), name))

    def numbers(column: str, names: list[str]) -> pl.Expr:
        return pl.col(column).cast(pl.Enum(names), strict=False).to_physical().cast(pl.Int32)

    proper = links.filter(pl.col("a") != pl.col("b"))
    if proper.is_empty():
        raise InputError(f"{name} has no edge between two nodes.")
    nodes, labels = ordered(pl.concat([proper["a"], proper["b"]])), ordered(members["label"])
    a, b = numbers("a", nodes), numbers("b", nodes)
    pairs = proper.group_by(a=pl.min_horizontal(a, b), b=pl.max_horizontal(a, b)).max()
    upper = sparse.csr_array((pairs["weight"], (pairs["a"], pairs["b"])), (len(nodes),) * 2)
    kept = members.select(numbers("label", labels), numbers("node", nodes)).drop_nulls().unique()
    shape = len(labels), len(nodes)
    groups = sparse.csr_array((np.ones(len(kept), bool), (kept["label"], kept["node"])), shape)
    isolated = pl.concat([links["a"], links["b"], listed]).n_unique() - len(nodes)
    log.info(
        "%s: %d nodes, %d edges, %d labels. "
        "Left out: %d self-loops, %d repeated edges, %d isolated nodes.",
        name, len(nodes), len(pairs), len(labels),
        len(links) - len(proper), len(proper) - len(pairs), isolated,
    )  # fmt: skip
    return Graph(nodes, labels, (upper + upper.T).sorted_indices(), groups.sorted_indices())
