import csv
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.special import log_expit, log_softmax, softmax

import distmeta
from distmeta import InputError, SetTransformer
from distmeta.data.graphs.tasks import Edge, Nodes
from distmeta.gradients.solvers.logistic import logistic
from distmeta.learners.representations.graphs.metatne import odds
from distmeta.learners.representations.graphs.scores import scored
from distmeta.models.architectures.set_transformer import Block, each_with
from tests import samples, toys

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
POSITIVES, NEGATIVES, QUERIES = (RNG.normal(size=(n, 6)) for n in (3, 5, 4))


def shaken(tree):
    return jax.tree.map(lambda w: np.float32(w + 0.3 * RNG.normal(size=w.shape)), tree)


def transformed(weights, x):
    def norm(layer, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * layer["scale"] + layer["bias"]

    for w in (weights[f"block_{i}"] for i in range(len(weights) - 1)):
        q, k, v = (
            np.hsplit(norm(w["norm_1"], x) @ w[n]["kernel"], 2) for n in ("query", "key", "value")
        )
        heads = [softmax(q[h] @ k[h].T / 2, 1) @ v[h] for h in range(2)]
        x = x + np.hstack(heads) @ w["out"]["kernel"]
        hidden = norm(w["norm_2"], x) @ w["expand"]["kernel"] + w["expand"]["bias"]
        x = x + np.maximum(hidden, 0) @ w["contract"]["kernel"] + w["contract"]["bias"]
    return norm(weights["norm"], x)


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [1, 2])
def test_logits_are_those_of_each_query_alone_with_the_support_in_any_order(blocks):
    transformer = SetTransformer(8, 2, 7, blocks)
    weights = shaken(transformer.init(KEY, POSITIVES, QUERIES, False)["params"])

    def logit(support, query):
        out = transformed(weights, np.vstack([support[::-1], query]))
        return -((out[-1] - out[:-1].mean(0)) ** 2).sum() / np.sqrt(6)

    expected = [logit(POSITIVES, query) - logit(NEGATIVES, query) for query in QUERIES]
    found = odds(transformer, weights, POSITIVES, NEGATIVES, QUERIES)
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_a_transformer_that_starts_as_the_identity_gives_prototypes_of_normalised_rows():
    transformer = SetTransformer(8, 2, 7, starts_as_identity=True)
    weights = transformer.init(KEY, POSITIVES, QUERIES, False)["params"]
    near, far, queries = (stats.zscore(x, 1) for x in (POSITIVES, NEGATIVES, QUERIES))
    expected = ((queries - far.mean(0)) ** 2 - (queries - near.mean(0)) ** 2).sum(1) / np.sqrt(6)
    found = odds(transformer, weights, POSITIVES, NEGATIVES, QUERIES)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_shared_form_drops_out_as_the_literal_one_does():
    block, sets = Block(6, 8, 2, 7, dropout=0.3), each_with(POSITIVES, QUERIES)
    variables, rngs = shaken(block.init(KEY, sets, False)), {"dropout": KEY}
    literal = block.apply(variables, sets, True, rngs=rngs)
    shared = block.apply(variables, POSITIVES, QUERIES, True, rngs=rngs, method="with_each")
    np.testing.assert_allclose(shared, literal, atol=1e-4)
    assert abs(literal - block.apply(variables, sets, False)).mean() > 0.1


@given(st.lists(st.integers(-2, 2), min_size=7, max_size=7))
def test_the_scores_of_an_episode(log_odds):
    log_odds, answers = np.array(log_odds, np.float32), np.array([1, 0, 1, 0, 0, 1, 0])
    found, guessed = scored(log_odds, answers), answers[log_odds > 0]
    precision, recall = guessed.mean() if len(guessed) else 0, guessed.sum() / 3
    auc = stats.mannwhitneyu(log_odds[answers == 1], log_odds[answers == 0]).statistic / 12
    f1 = 2 * precision * recall / (precision + recall) if recall else 0
    loss = -log_expit(log_odds * (2 * answers - 1)).mean()
    expected = {"auc": auc, "precision": precision, "recall": recall, "f1": f1, "loss": loss}
    assert {name: float(x) for name, x in found.items()} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("classes", "scale"), [(2, 1), (2, 30), (4, 3)])
def test_logistic_regression_reaches_scipys_minimum(classes, scale):
    x, y = scale * np.random.default_rng(1).normal(size=(11, 5)) + 3, np.arange(11) % classes

    def logits(w):
        found = np.c_[x, np.ones(11)] @ w.reshape(6, -1)
        return log_softmax(np.c_[np.zeros(11), found] if classes == 2 else found, 1)

    def loss(w):
        return (w.reshape(6, -1)[:5] ** 2).sum() / 2 - logits(w)[range(11), y].sum()

    best = optimize.minimize(loss, np.zeros(6 if classes == 2 else 6 * classes), tol=1e-9).x
    found = softmax(logistic(jnp.array(x), y, jnp.array(x), classes), 1)
    np.testing.assert_allclose(found, np.exp(logits(best)), atol=5e-3)


@pytest.mark.slow
def test_the_losses_and_the_schedule():
    learner = distmeta.metatne(SetTransformer(8, 2, 7, dropout=0), features=6, weight_penalty=0.5)
    task = Nodes(np.arange(2), np.arange(2, 5), np.arange(5, 8), np.array([1, 0, 0]), 9)
    meta, edge = learner.init(KEY, task), Edge(1, np.array([2, 3, 4]))
    structure, train = (learner.objectives[name].contribute for name in ("structure", "train"))
    assert structure(meta, (), edge, KEY)[1].metrics["loss"] == pytest.approx(2 * np.log(2), 0.01)

    meta = shaken(meta)
    losses = []
    for tables in (meta.params["embedding"], meta.params["structure_only"]):
        products = tables["context"][2:5] @ tables["node"][1]
        losses.append(-log_expit(products[0]) - log_expit(-products[1:]).mean())
    assert structure(meta, (), edge, KEY)[0] == pytest.approx(sum(losses))
    block = meta.params["transformer"]["block_0"]
    squares = sum((block[k]["kernel"] ** 2).sum() for k in block if not k.startswith("norm"))
    plain = float(learner.evaluate(meta, task, KEY)["loss"])
    assert train(meta, (), task, KEY)[0] == pytest.approx(plain + squares / 4, 1e-5)

    choices = jax.vmap(learner.choose, (0, None))
    shares = [float(choices(jax.random.split(KEY, 20_000), s).mean()) for s in (499, 500, 5000)]
    assert shares == [1, pytest.approx(1 / 1.1, abs=0.01), pytest.approx(0.5, abs=0.01)]


@pytest.mark.slow
def test_each_kind_of_step_moves_only_its_own_weights(graph_path):
    learner = distmeta.metatne(SetTransformer(4, 2, 3), features=4, decay=1e9, decay_every=1)
    data, tasks = distmeta.graph(graph_path), {"train": 2, "structure": 9}
    experiment = toys.experiment(learner=learner, data=data, tasks=tasks)
    states = [toys.take_steps(experiment, ends, 1)[0] for ends in ([0], [1], [2])]

    def moved(step):
        changes = jax.tree.map(np.subtract, *(s.meta.params for s in states[step : step + 2]))
        parts = *changes["embedding"].values(), changes["structure_only"], changes["transformer"]
        return [bool(optax.tree.norm(part)) for part in parts]

    assert (moved(0), moved(1)) == ([True, True, True, False], [False, True, False, True])
    assert [state[0].count for state in states[2].optimizers.values()] == [1, 1]


def test_episodes_may_leave_the_embeddings_alone():
    learner = distmeta.metatne(SetTransformer(4, 2, 3), 4, episodes_move_embeddings=False)
    task = Nodes(np.arange(2), np.arange(2, 5), np.arange(5, 8), np.array([1, 0, 0]), 9)
    marks = learner.objectives["train"].trains(
        jax.eval_shape(lambda: learner.init(KEY, task)).params
    )
    assert {name: set(jax.tree.leaves(x)) for name, x in marks.items()} == {
        "embedding": {False},
        "transformer": {True},
    }


@pytest.mark.slow
def test_it_learns_planted_groups_and_ranks_all_nodes_for_a_new_one(command, graph_path, tmp_path):
    run, model, out = tmp_path / "run", tmp_path / "model", tmp_path / "ranks.csv"
    sizes = {"STEPS": 300, "DECAY_EVERY": 150, "EDGES": 1024, "FEATURES": 16, "TASKS": 2}
    sizes |= {"EVAL_EVERY": 60, "EVAL_EPISODES": 20, "STRUCTURE_RATE": 0.03}
    options = "--data", graph_path, "--workdir", run, *samples.overrides(**sizes)
    assert command("train", "graph_metatne", *options)[0] == 0
    result = samples.result_of(run)
    scores = [result["metrics"], *(result["baselines"][k] for k in ("prototypes", "logistic"))]
    assert min(each["auc"]["mean"] for each in scores) > 0.85
    assert result["baselines"]["always_positive"]["f1"]["mean"] == 0.5
    gain = scores[0]["auc"]["mean"] - scores[1]["auc"]["mean"]
    assert result["gains"]["prototypes"]["auc"]["mean"] == pytest.approx(gain)
    history = [line["auc"] + line["f1"] for line in samples.logged(run, "val")]
    assert (result["step"], result["stability"]["best"]) == (
        60 + 60 * np.argmax(history),
        max(history),
    )
    assert command("report", run, "--out", tmp_path / "report.html")[0] == 0

    (label, *_), members = (
        json.loads((run / "data.json").read_text())["members"]["test"],
        samples.planted_graph()[1],
    )
    inside = members[members[:, 1] == int(label), 0].tolist()
    given = dict.fromkeys(inside[:9], 1) | dict.fromkeys(
        sorted({*range(1, 40)} - {*inside})[:14], 0
    )
    lines = [f"{node};{'Yes' if has else 'no'}" for node, has in given.items()]
    (support := tmp_path / "support.csv").write_text("\n".join(["user;likes it", *lines]))
    assert command("export", run, model)[0] == 0
    assert command("predict", model, "--support", support, "--out", out)[0] == 0
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert (
        [int(row["rank"]) for row in rows]
        == sorted(int(row["node"]) for row in rows)
        == [*range(1, 241)]
    )
    assert {int(row["node"]): int(row["given"]) for row in rows if row["given"]} == given
    assert np.mean([int(row["node"]) in inside for row in rows[:48]]) > 0.6
    few = distmeta.load(run).adapt(given).predict([rows[-1]["node"], rows[0]["node"]])
    assert few["probability"].to_list() == [float(rows[i]["probability"]) for i in (0, -1)]
    for text, message in (
        ("1,1\n999,0", "Line 2 of .* names none of the graph's nodes"),
        ("999,1\n2,0\n3,1", "Line 1 of .* names none"),
        ("1,1\n2,maybe", "Line 2 of .* needs a node, then 1 or 0"),
        ("1,1\n2,0\n1,0", "Line 1 of .* both positive and negative"),
        ("1,1\n2,1", "needs both a positive and a negative"),
    ):
        support.write_text(text)
        with pytest.raises(InputError, match=message):
            distmeta.load(model).adapt(support)


@pytest.mark.slow
def test_a_run_that_ends_before_its_first_episode_says_so(command, graph_path, tmp_path):
    sizes = samples.overrides(STEPS=2, TASKS=1, EDGES=8, EVAL_EPISODES=2)
    status, _, err = command(
        "train", "graph_metatne", *sizes, "--data", graph_path, "--workdir", tmp_path
    )
    assert (status, "No step trained on 'train'" in err) == (0, True)
