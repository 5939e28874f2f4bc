import csv

import jax
import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.special import log_expit

import distmeta
from distmeta.core.addresses import first_step
from distmeta.core.source import WithResident
from distmeta.data.graphs.features import spectrum
from distmeta.data.graphs.reading import read_graph
from distmeta.learners.representations.graphs.ridge import fitted
from tests import samples

KEY = jax.random.key(0)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_the_spectrum_is_that_of_the_regularised_adjacency(graph_path):
    edges = read_graph(graph_path).edges
    degrees = edges.sum(1) + edges.sum(1).mean()
    values, vectors = np.linalg.eigh(edges.toarray() / np.sqrt(np.outer(degrees, degrees)))
    expected = unit((vectors * values)[:, -10:])
    expected, found = unit(expected - expected.mean(0)), spectrum(edges, 10)
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=0.05)


def test_a_graph_may_be_smaller_than_its_spectrum_and_in_pieces():
    pairs = sparse.csr_array(np.kron(np.eye(3), [[0, 1], [1, 0]]), dtype=np.float32)
    found = spectrum(pairs, 128)
    np.testing.assert_allclose(
        found @ found.T, np.kron(1.5 * np.eye(3) - 0.5, np.ones((2, 2))), atol=1e-3
    )


@pytest.mark.parametrize(("rows", "positives"), [(6, 2), (60, 5)])
def test_the_fit_is_penalised_logistic_regression_about_the_supports_share(rows, positives):
    x, y = np.random.default_rng(0).normal(size=(rows, 9)) / 2, np.arange(rows) < positives

    def loss(w):
        return w[:-1] @ w[:-1] / 2 - log_expit((2 * y - 1) * (x @ w[:-1] + w[-1])).sum()

    best, prior = optimize.minimize(loss, np.zeros(10)).x, np.log(positives / (rows - positives))
    found = fitted({"scale": np.log(2), "offset": 0.1}, x, y).log_odds(x)
    np.testing.assert_allclose(found, 2 * (x @ best[:-1] + best[-1]) - prior + 0.1, atol=5e-3)


def test_no_episode_can_read_its_own_label(graph_path):
    data, learner = distmeta.graph(graph_path, spectrum=8), distmeta.graph_ridge()
    graph, features = read_graph(graph_path), data.resident("train")
    taught = np.isin(graph.labels, data.members["train"])
    assert {*map(tuple, features.labels.T)} == {*map(tuple, graph.members.toarray()[taught])}
    assert (data.sample(first_step(0, "test", np.arange(9))).label == -1).all()

    own = jax.tree.map(lambda x: x[0], data.sample(first_step(0, "train", np.arange(1))))
    task = WithResident(own, features)
    assert features.labels[own.positives, own.label].all()

    def loss_without(column):
        kept = np.arange(taught.sum()) != column
        less = features._replace(labels=features.labels * kept, nearby=features.nearby * kept)
        return float(
            learner.evaluate(learner.init(KEY, task)._replace(shared=less), task, KEY)["loss"]
        )

    assert loss_without(own.label) == loss_without(-1) != loss_without(int(own.label == 0))


@pytest.mark.slow
def test_its_export_ranks_the_nodes_with_calibrated_probabilities(command, graph_path, tmp_path):
    run, model, out = tmp_path / "run", tmp_path / "model", tmp_path / "ranks.csv"
    sizes = samples.overrides(STEPS=100, TASKS=4, FEATURES=16, EVAL_EPISODES=40)
    assert command("train", "graph_ridge", "--data", graph_path, "--workdir", run, *sizes)[0] == 0
    result = samples.result_of(run)
    assert result["metrics"]["auc"]["mean"] > 0.9
    assert result["gains"]["untrained"]["loss"]["mean"] < -0.05
    assert command("export", run, model)[0] == 0

    members = samples.planted_graph()[1]
    label = int(distmeta.graph(graph_path).members["test"][0])
    has = np.isin(np.arange(1, 241), members[members[:, 1] == label, 0])
    lines = [f"{node + 1},{has[node]:d}" for node in range(60)]  # As good as a random sample.
    (support := tmp_path / "support.csv").write_text("\n".join(lines))
    assert command("predict", model, "--support", support, "--out", out)[0] == 0
    rows = [row for row in csv.DictReader(out.read_text().splitlines()) if not row["given"]]
    truth = has[[int(row["node"]) - 1 for row in rows]]
    found = np.array([float(row["probability"]) for row in rows])
    assert len(rows) == 180
    assert found.mean() == pytest.approx(truth.mean(), abs=0.06)
    assert np.mean((found - truth) ** 2) < 0.4 * truth.var()
