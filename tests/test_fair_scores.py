"""No score may gain from what was trained on, from a row's place, or from the other queries."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from flax import linen as nn

import distmeta
from distmeta import InputError, Sampling, WarmStart, meta_train
from distmeta.core.addresses import first_step
from distmeta.runtime.plan import make_plan
from distmeta.training import earlier_weights
from tests import backbones, samples, toys

LABELS = np.arange(60).repeat(6)
RNG = np.random.default_rng(0)
# Two inputs tell the classes apart, and the rest are louder noise.
INPUTS = np.c_[RNG.normal(size=(60, 2))[LABELS], 2 * RNG.normal(size=(360, 6))]
PAIRS = Sampling(2, 1, 3)


def experiment(rows=slice(None), seed=0, **changes):
    data = distmeta.from_arrays(INPUTS[rows], LABELS[rows], PAIRS, seed=seed)
    own = {"learner": distmeta.protonet(nn.Dense(2)), "data": data, "eval_every": None}
    return toys.experiment(**own | {"eval_episodes": 300} | changes)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("trained")
    meta_train(experiment(steps=400), home / "run")
    distmeta.export(home / "run", home / "export")
    return home


@pytest.mark.slow
def test_a_subset_of_the_arrays_is_not_tested_on_trained_classes(trained):
    with pytest.raises(InputError, match="has trained or validated on"):
        distmeta.evaluate(experiment(LABELS >= 7), trained / "run")
    other = dataclasses.replace(
        experiment(), data=distmeta.from_arrays(-INPUTS, LABELS + 60, PAIRS)
    )
    assert distmeta.evaluate(other, trained / "run").result["metrics"]["accuracy"]["mean"] > 0.8


@pytest.mark.parametrize("source", ["run", "export"])
def test_a_warm_start_may_not_have_met_the_test(source, trained, tmp_path):
    with pytest.raises(InputError, match="would test on"):
        meta_train(experiment(seed=1, warm_start=WarmStart(trained / source)), tmp_path)
    unrelated = WarmStart(trained / source, unrelated_names=True)
    renamed, other = (
        distmeta.from_arrays(x, y, PAIRS, seed=1)
        for x, y in ((INPUTS, LABELS + 60), (-INPUTS, LABELS))
    )
    with pytest.raises(InputError, match="would test on"):
        meta_train(experiment(data=renamed, warm_start=unrelated), tmp_path)
    assert meta_train(experiment(data=other, warm_start=unrelated), tmp_path).result["step"] == 12


def test_no_source_of_a_mixture_tests_on_what_another_trains_on():
    def mixed(inputs, labels):
        other = distmeta.from_arrays(inputs, labels, PAIRS, seed=1)
        return distmeta.mixture({"a": experiment().data, "b": other})

    assert mixed(-INPUTS, LABELS).name == "a+b"
    with pytest.raises(InputError, match="a tests on"):
        mixed(INPUTS, LABELS)


def test_what_weights_have_met_is_handed_on(trained, tmp_path):
    other = distmeta.from_arrays(-INPUTS, LABELS + 60, PAIRS)
    meta_train(experiment(data=other, warm_start=WarmStart(trained / "export")), tmp_path / "a")
    with pytest.raises(InputError, match="would test on"):
        meta_train(experiment(seed=1, warm_start=WarmStart(tmp_path / "a")), tmp_path / "b")


def test_the_nearest_neighbour_gets_the_warm_start_too(trained, tmp_path):
    distmeta.export(trained / "run", tmp_path / "source")
    warm = experiment(warm_start=WarmStart(tmp_path / "source"))
    meta_train(warm, tmp_path / "run")
    weights = distmeta.evaluate(experiment(), trained / "run").meta.params["model"]
    (tmp_path / "source").rename(tmp_path / "gone")
    found = distmeta.evaluate(warm, tmp_path / "run").result["baselines"]["nearest_neighbour"]

    tasks = warm.data.sample(first_step(0, "test", np.arange(300)))
    support, query = (x @ weights["kernel"] + weights["bias"] for x in tasks[:4:2])
    nearest = (query @ (support / np.linalg.norm(support, axis=2, keepdims=True)).mT).argmax(2)
    expected = np.mean(np.take_along_axis(tasks.support_y, nearest, 1) == tasks.query_y)
    assert found["accuracy"]["mean"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_warm_start_brings_no_count_of_steps_and_hides_no_weight(tmp_path):
    learner = distmeta.maml_plus_plus(distmeta.MLP(1, (1, 1)), distmeta.InnerLoop(0.01))
    counting = toys.experiment(learner=learner, steps=2)
    meta_train(counting, tmp_path / "a")
    warm = dataclasses.replace(counting, warm_start=WarmStart(tmp_path / "a"))
    assert meta_train(warm, tmp_path / "b").meta.shared == 2

    def read(**rename):
        like = make_plan(counting).abstract_state.meta
        start = WarmStart(tmp_path / "a", rename=rename)
        return earlier_weights.read(start, like, counting.learner, counting.data)

    with pytest.raises(InputError, match="dense_0/bias and dense_1/bias one name"):
        read(dense_0="dense_1")
    name = "meta.params.model.dense_{}.kernel".format
    assert read(dense_0="dense_1", dense_1="dense_0").arrays[name(1)] == read().arrays[name(0)]


@pytest.mark.parametrize(("start", "moving"), [("layer4", {"layer4"}), (None, set())])
def test_a_backbone_freezes_itself_from_python(start, moving, tmp_path):
    file = str(backbones.write(tmp_path / "w.safetensors", "basic"))
    model = distmeta.Pretrained(2, distmeta.Backbone(file, start, 16))
    data = distmeta.from_arrays(np.zeros((360, 16, 16, 3), np.uint8), LABELS, PAIRS)
    marks = make_plan(toys.experiment(learner=distmeta.anil(model), data=data)).trained["train"]
    layers = marks["model"]["backbone"].items()
    assert {name for name, own in layers if any(jax.tree.leaves(own))} == moving


def test_a_rows_place_says_nothing_of_its_label(graph_path):
    addresses = first_step(0, "train", np.arange(2000))
    tasks = distmeta.from_arrays(INPUTS, LABELS, Sampling(2, 2, 3)).sample(addresses)
    nodes = distmeta.graph(graph_path, 5, 5).sample(addresses)
    for labels in (tasks.support_y, tasks.query_y, nodes.answers):
        np.testing.assert_allclose(labels.mean(0), 0.5, atol=0.05)


class ByHand(nn.Module):
    axis: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(jax.nn.standardize(nn.Dense(4)(x), self.axis))


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "protocol"), [(0, "transductive"), (1, "inductive")])
def test_normalising_by_hand_is_found_out_and_still_serves_queries_apart(axis, protocol, tmp_path):
    learner = distmeta.maml(ByHand(axis))
    run = meta_train(experiment(learner=learner, eval_episodes=4), tmp_path)
    assert run.result["protocol"] == protocol
    x, y = INPUTS[4:8].astype(np.float32), LABELS[4:8]
    adapted = distmeta.load(tmp_path, learner).adapt(x, y)
    together = adapted.predict(INPUTS[:40])["probability"]
    assert adapted.predict(INPUTS[9:10])["probability"].item() == pytest.approx(together[9])
    logits = learner.predict(learner.adapt(run.meta, x, y), jnp.vstack([x, INPUTS[9]]))[-1]
    flipped = learner.predict(learner.adapt(run.meta, x, 1 - y), jnp.vstack([x, INPUTS[9]]))[-1]
    assert any(
        together[9] == pytest.approx(float(nn.softmax(z).max()), 1e-4) for z in (logits, flipped)
    )


def test_renaming_classes_changes_no_answer_of_a_fixed_head(tmp_path):
    learner = distmeta.maml(distmeta.MLP(2, (4,)))
    meta_train(experiment(learner=learner, eval_episodes=4), tmp_path)
    model = distmeta.load(tmp_path, learner)
    first = model.adapt(INPUTS[4:8], list("aabb")).predict(INPUTS)
    second = model.adapt(INPUTS[4:8][::-1], list("aazz")).predict(INPUTS)
    assert first.equals(second.with_columns(pl.col("label").replace({"a": "b", "z": "a"})))


def test_the_pooled_baseline_gets_each_tasks_offset():
    rng, task = np.random.default_rng(0), np.arange(50).repeat(40)
    x = rng.normal(size=(2000, 3))
    y = 100 * rng.normal(size=50)[task] + x @ [3, -2, 1] + rng.normal(size=2000)
    data = distmeta.table(pl.DataFrame(x).with_columns(task=task, y=y), "task", "y")
    tasks = data.sample(at := first_step(0, "test", np.arange(500)))
    slopes = np.multiply([3, -2, 1], [column.scale for column in data.format.features])
    support, query = (y * tasks.units[:, 1:] - x @ slopes for x, y in (tasks[:2], tasks[2:4]))
    best = np.square(query - support.mean(1, keepdims=True)).mean()
    found = data.baselines(None, types.SimpleNamespace(on_host=lambda score: score(at)))
    assert found["pooled"]["mse"].mean() == pytest.approx(best, rel=0.06)


def test_a_matrix_is_tested_on_columns_that_it_was_not_trained_on(tmp_path):
    np.save(tmp_path / "m.npy", np.arange(50.0) + np.zeros((4, 1)))
    data = distmeta.npy_matrix(tmp_path / "m.npy", 1)
    training = data.sample(first_step(0, "train", np.arange(999), training=True)).main.values
    held_out = (data.sample(first_step(0, split, np.arange(99))) for split in ("val", "test"))
    columns = [np.unique(x) for x in (training, *held_out)]
    assert (list(map(len, columns)), len(np.unique(np.hstack(columns)))) == ([40, 5, 5], 50)


@pytest.mark.slow
def test_eval_refuses_table_settings_that_it_could_only_ignore(command, table_path, tmp_path):
    settings = {"TASK_COLUMN": "device", "TARGET_COLUMN": "load", "DROP_COLUMNS": ["age"]}
    options = *samples.overrides(**settings, STEPS=1, EVAL_EPISODES=8), "--data", table_path
    assert command("train", "table_r2d2", *options, "--workdir", tmp_path)[0] == 0
    for name, value in (
        ("TARGET_COLUMN", "heat"),
        ("DROP_COLUMNS", []),
        ("DROP_COLUMNS", ["age", "day"]),
        ("TEXT_COLUMNS", ["heat"]),
    ):
        status, _, err = command("eval", tmp_path, *samples.overrides(**{name: value}))
        assert (status, f"{name} differs" in err) == (2, True)
    assert "Forecasts" in command("eval", tmp_path)[1]
    assert "Forecasts" not in command("eval", tmp_path, "-p", "TIME_COLUMN=False")[1]


@pytest.mark.slow
def test_a_run_that_draws_rows_at_random_is_not_asked_which_date(command, table_path, tmp_path):
    pl.read_csv(table_path).with_columns(due=pl.col("day")).write_csv(tmp_path / "two.csv")
    settings = {"TASK_COLUMN": "device", "TARGET_COLUMN": "load", "STEPS": 1, "EVAL_EPISODES": 2}
    options = *samples.overrides(**settings), "--data", tmp_path / "two.csv"
    train = "train", "table_r2d2", *options, "--workdir", tmp_path / "run"
    assert (command(*train)[0], command(*train, "-p", "TIME_COLUMN=False")[0]) == (2, 0)
    status, out, _ = command("eval", tmp_path / "run", "-p", "TIME_COLUMN=None")
    assert (status, "Forecasts" in out) == (0, False)


@pytest.mark.slow
def test_a_warm_start_brings_no_stage_of_a_curriculum(tmp_path):
    learner = distmeta.learned_optimizer(
        distmeta.Quadratic(), distmeta.LSTM((2,)), distmeta.Backprop(2),
        distmeta.Curriculum((2, 4)), variants={}, longer=None, tuning_problems=None,
    )  # fmt: skip
    first = toys.experiment(learner=learner, data=distmeta.problem_data(), steps=1, tasks=1)
    meta_train(first, tmp_path)
    like = make_plan(first).abstract_state.meta
    loaded = earlier_weights.read(WarmStart(tmp_path), like, learner, first.data)
    assert {name.split(".")[1] for name in loaded.arrays} == {"params"}
    assert "stage" in loaded.report["unused"]


@pytest.mark.slow
def test_a_graphs_embeddings_serve_only_its_own_nodes(command, graph_path, tmp_path):
    (tmp_path / "new").mkdir()
    for name, pairs in zip(("edges.csv", "labels.csv"), samples.planted_graph(), strict=True):
        pairs[:, : 1 + (name == "edges.csv")] += 1
        np.savetxt(tmp_path / "new" / name, pairs, "%d", ",")
    short = "graph_metatne", *samples.overrides(STEPS=1, EDGES=8, TASKS=1, EVAL_EPISODES=2)
    assert command("train", *short, "--data", graph_path, "--workdir", tmp_path / "run")[0] == 0
    assert "has 1, 241" in command("eval", tmp_path / "run", "--data", tmp_path / "new")[2]
    warm = *samples.overrides(WARM_START=str(tmp_path / "run")), "--data", tmp_path / "new"
    assert "other nodes" in command("train", *short, *warm, "--workdir", tmp_path / "b")[2]
