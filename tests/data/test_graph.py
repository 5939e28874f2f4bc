import collections
import re
import shutil

import numpy as np
import pytest
from scipy import io, sparse

import distmeta
from distmeta import InputError
from distmeta.core.addresses import grid
from distmeta.data.graphs.reading import read_graph
from tests import samples

EDGES, MEMBERS = samples.planted_graph()


def write(folder, edges, labels, names=("edges.csv", "labels.csv")):
    for name, text in zip(names, (edges, labels), strict=True):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def draw(source, split, count):
    return source.sample(grid(0, split, np.zeros(1, int), np.arange(count)))


def test_lists_an_archive_and_a_matlab_file_give_the_same_graph(graph_path, tmp_path):
    network, group = (sparse.coo_array((np.ones(len(x)), tuple(x.T - 1))) for x in (EDGES, MEMBERS))
    network.resize(240, 240)
    group.resize(240, 10)
    io.savemat(tmp_path / "graph.mat", {"network": network + network.T, "group": group})
    other = shutil.copytree(graph_path, tmp_path / "other")
    (other / "labels.csv").rename(other / "group-edges.csv")
    write(other, "1\n2\n", "About \xff".encode("latin-1"), ("groups.csv", "readme.txt"))
    archive = shutil.make_archive(tmp_path / "archive", "zip", other)
    found = read_graph(graph_path)
    assert found.nodes == [str(i) for i in range(1, 241)]
    np.testing.assert_array_equal(found.edges.toarray(), (network + network.T).toarray())
    np.testing.assert_array_equal(found.members.toarray(), group.toarray().T)
    paths = tmp_path / "graph.mat", archive, tmp_path
    assert {distmeta.graph(path).digest for path in paths} == {found.digest}
    io.savemat(tmp_path / "graph.mat", {"network": 2 * network, "group": group})
    with pytest.raises(InputError, match="holds different graphs"):
        read_graph(tmp_path)


@pytest.mark.parametrize(
    ("edges", "labels"),
    [
        ("Ann,Bo Li,2\nBo Li,Cé\nCé,Ann,1\nBo Li,Ann,2\nDi,Di", "Ann,x\nAnn,y\nCé,y\nEd,y"),
        (
            '\ufeffwho;whom;w\r\n"Ann" ; Bo Li;2;;\r\n;;\r\n'
            "Bo Li;Ce\u0301\r\nCé;Ann\r\nAnn;Bo Li\r\nDi;Di",
            "who;tag\nAnn;x;y\nCé;y\nEd;y",
        ),
        (
            '# A graph\nAnn  "Bo Li" 2.0\n"Bo Li" Cé\n\n Cé Ann\nAnn Cé\nDi Di',
            "% Labels\nAnn x y\nCé y\nEd y",
        ),
        (
            "a\tb\nAnn\tBo Li\t2e0\nBo Li\tCé\nCé\tAnn\nCé\tAnn\nDi\tDi\n",
            "node\tlabel\nAnn\tx\nAnn\ty\nCé\ty\nEd\ty\nAnn\tx",
        ),
    ],
    ids=["commas", "a spreadsheet's", "spaces", "tabs"],
)
def test_lists_as_people_write_them(edges, labels, tmp_path, caplog):
    with caplog.at_level("INFO", "distmeta"):
        found = read_graph(write(tmp_path, edges, labels, ("friends.txt", "Categories.TXT")))
    assert (found.nodes, found.labels) == (["Cé", "Ann", "Bo Li"], ["x", "y"])
    assert found.edges.toarray().tolist() == [[0, 1, 1], [1, 0, 2], [1, 2, 0]]
    assert found.members.toarray().tolist() == [[0, 1, 0], [1, 1, 0]]
    assert "1 self-loops, 1 repeated edges, 2 isolated nodes" in caplog.text


@pytest.mark.parametrize(
    ("edges", "labels", "message"),
    [
        ("1,2\n\n2\n2,3", "1,x", r"Line 3 of .*edges.csv needs two cells: 2"),
        ("1,2\n2,3,-1", "1,x", r"Line 2 of .*edges.csv has a weight that is not a number above 0"),
        ("1,2\n2,3,1,1", "1,x", r"Line 2 of .*edges.csv has more than"),
        ("1,2\n,3\n2,3", "1,x", r"Line 2 of .*edges.csv has an empty cell"),
        ("1,2\n2,3", "x,1\ny,2\ny,3", r"Line 2 of .*labels.csv must start with a node"),
        ("1,2\n2,3", "id,a,b\n1,0,1\n2,1,0", r"Line 2 of .*labels.csv has a third column"),
        ('1,2\n2,"a\nb",3', "1,x", r"Line 2 of .*edges.csv has a stray quote"),
        ("1,1\n1,1", "1,x", "no edge between two nodes"),
        ("", "1,x", "edges.csv is empty"),
        ("1,2\n2,3", "node,label", "labels.csv has no labels"),
        ("1,2\n2,3".encode("utf-16"), "1,x", "not UTF-8"),
        (
            "1,2\n2,3",
            "1,x\n2,y\n3,z",
            "None of the 1 labels of the train split has more than 20 nodes",
        ),
    ],
)
def test_a_malformed_graph_is_refused_with_its_line(edges, labels, message, tmp_path):
    with pytest.raises(InputError, match=message):
        distmeta.graph(write(tmp_path, edges, labels))


def test_a_bad_matlab_file_or_a_missing_list(tmp_path, graph_path, command):
    io.savemat(tmp_path / "a.mat", {"network": np.eye(3)})
    io.savemat(tmp_path / "b.mat", {"network": np.eye(3), "group": np.eye(2)})
    (tmp_path / "c.mat").write_text("text")
    for path, message in (
        (tmp_path / "a.mat", "has no 'group'"),
        (tmp_path / "b.mat", "[3, 3] and [2, 2]"),
        (tmp_path / "c.mat", "Cannot read"),
        (graph_path / "edges.csv", "one like labels.csv"),
    ):
        status, _, err = command(
            "train", "graph_metatne", "--data", path, "--workdir", tmp_path / "r"
        )
        assert (status, message in err) == (2, True)


def test_episodes_come_from_their_splits_labels_and_cover_every_node(graph_path):
    source = distmeta.graph(graph_path, positives=3, negatives=5)
    assert [len(source.members[split]) for split in ("train", "val", "test")] == [6, 2, 2]
    for split, labels in source.members.items():
        groups = [set(MEMBERS[MEMBERS[:, 1] == int(label), 0] - 1) for label in labels]
        seen = collections.defaultdict(set)
        for positives, negatives, queries, answers, *_ in zip(
            *draw(source, split, 3000), strict=True
        ):
            inside = {*positives, *queries[answers == 1]}
            outside = {*negatives, *queries[answers == 0]}
            assert (len(inside), len(outside)) == (6, 10)
            label = next(i for i, x in enumerate(groups) if inside <= x and not outside & x)
            seen[label] |= inside | outside
        assert [len(nodes) for nodes in seen.values()] == [240] * len(labels)


def test_edges_are_drawn_by_weight_and_negatives_by_degree(tmp_path):
    lines = [f"{i},{i + 1},{9 if i == 0 else 1}" for i in range(6)]
    labels = [f"{i},{label}" for label in "abcde" for i in range(3)]
    source = distmeta.graph(write(tmp_path, "\n".join(lines), "\n".join(labels)), 1, 1)
    node, contexts = draw(source, "structure", 40_000)
    pairs = np.histogram2d(node, contexts[:, 0], [range(8)] * 2)[0] / 40_000
    weights = np.diag([9, 1, 1, 1, 1, 1], 1)
    np.testing.assert_allclose(pairs, (weights + weights.T) / 28, atol=0.006)
    odds = (weights + weights.T).sum(1) ** 0.75
    np.testing.assert_allclose(
        np.bincount(contexts[:, 1:].ravel()) / 2e5, odds / odds.sum(), atol=0.004
    )


def test_three_labels_give_each_split_one_and_two_are_refused(tmp_path):
    def graph(groups):
        for name, pairs in zip(
            ("edges", "labels"), samples.planted_graph(groups=groups), strict=True
        ):
            np.savetxt(tmp_path / f"{name}.csv", pairs, "%d", ",")
        return distmeta.graph(tmp_path)

    assert [len(labels) for labels in graph(3).members.values()] == [1, 1, 1]
    with pytest.raises(distmeta.InputError, match="has 2 labels, but each of three splits"):
        graph(2)


@pytest.mark.parametrize("separator", [",", " "])
def test_a_node_may_begin_like_a_comment(separator, tmp_path):
    edges = "# A graph\n#made today\na b\n#tag a\n%only b\nb #tag\n#a b\n#see the notes above"
    (tmp_path / "edges.txt").write_text(re.sub(r"(?<!#) ", separator, edges))
    (tmp_path / "labels.txt").write_text(
        "#node label\na x\n#tag y\n%only y".replace(" ", separator)
    )
    found = read_graph(tmp_path)
    assert (found.nodes, found.edges.nnz // 2) == (["a", "b", "#tag", "%only"], 4)
    assert found.members.toarray().tolist() == [[1, 0, 0, 0], [0, 0, 1, 1]]
