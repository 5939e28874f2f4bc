"""Whole runs on unusual inputs and targets, from training to an export's answers."""

import collections
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from scipy.special import expit, softmax

import distmeta
from distmeta import Episode, InnerLoop, InputError, Network
from tests import samples, toys
from tests.models.zoo import Made
from tests.toys import assert_close

Graph = collections.namedtuple("Graph", "atoms bonds")


def source(make):
    """`make` turns `[tasks, 8, 4]` uniform numbers into inputs and targets."""

    def sample(at):
        both = make(at.uniform("x", 8, 4).astype("f"))
        return Episode(
            *(jax.tree.map(lambda a, s=s: a[:, s], x) for s in np.s_[:4, 4:] for x in both)
        )

    return distmeta.Source(name="mine", sample=sample)


def trained(learner, data, folder, **options):
    options = {"steps": 4, "tasks": 2, "eval_episodes": 3} | options
    run = distmeta.meta_train(
        toys.experiment(learner=learner, data=data, **options), folder / "run"
    )
    distmeta.export(folder / "run", folder / "export")
    return run, distmeta.load(folder / "export", learner)


def embedding(self, x):
    return nn.Dense(50, name="head")(nn.Embed(50, 4)(x))


def graph_net(self, graph):
    return {
        "kind": nn.Dense(3)(graph.atoms * graph.bonds["order"]),
        "size": nn.Dense(1)(graph.atoms),
    }


def classes(logits, name=""):
    return {f"{name}label": logits.argmax(-1), f"{name}probability": softmax(logits, -1).max(-1)}


CASES = {
    "tokens": (
        Made(embedding),
        lambda u: (np.int32(9 * u), np.where(u < 0.2, -100, np.int32(20 * u))),
        classes,
    ),
    "the next token": (
        Made(lambda self, x: embedding(self, x).mean(1)),
        lambda u: (np.int32(9 * u), 7 + np.int32(9 * u[..., 0])),
        classes,
    ),
    "pixels": (
        nn.Conv(3, (1, 1)),
        lambda u: (u.reshape(-1, 8, 2, 2, 1), np.uint8(3 * u).reshape(-1, 8, 2, 2)),
        classes,
    ),
    "several labels": (
        nn.Dense(4),
        lambda u: (u, np.int32(u > 0.5)),
        lambda logits: {"label": logits > 0, "yes_probability": expit(logits)},
    ),
    "pytrees": (
        Made(graph_net),
        lambda u: (
            Graph(u, {"order": u > 0.5}),
            {"kind": np.int32(3 * u[..., 0]), "size": u[..., 1]},
        ),
        lambda found: classes(found["kind"], "kind_") | {"size_prediction": found["size"]},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "make", "expected"), CASES.values(), ids=CASES)
def test_it_trains_and_its_export_answers_as_the_learner_does(model, make, expected, tmp_path):
    learner = distmeta.maml(model, InnerLoop(0.5))
    run, opened = trained(learner, source(make), tmp_path)
    x, y = jax.tree.map(lambda a: a[0], make(np.random.default_rng(0).random((1, 8, 4), "f")))
    answers = opened.adapt(x, y).predict(x)
    outputs = jax.device_get(learner.predict(learner.adapt(run.meta, x, y), x))
    for name, values in expected(outputs).items():
        found = answers.select(f"^{name}(_\\d+)?$").to_numpy().astype(float)
        assert_close(found, values.reshape(8, -1).astype(float), 1e-4)
    assert any(name.endswith("accuracy") for name in run.result["metrics"])


@pytest.mark.slow
def test_an_export_takes_a_vocabularys_labels_in_any_type_and_skips_the_void(tmp_path):
    model, make, _ = CASES["the next token"]
    learner = distmeta.maml(Network(model, void_label=255), InnerLoop(0.5))
    _, opened = trained(learner, source(make), tmp_path)
    x, y = np.arange(16, dtype=np.int32).reshape(4, 4), np.array([7, 9, 255, -100])
    expected = opened.adapt(x[:2], y[:2]).predict(x)
    for labels in (y, y.astype(float), y.astype(str)):
        assert opened.adapt(x, labels).predict(x).equals(expected)


@pytest.mark.slow
def test_an_export_leaves_out_unused_ways_and_never_takes_padding_for_a_class(tmp_path):
    def sample(at):
        x = at.uniform("x", 4, 4).astype("f")
        y, classes = (np.tile(row, (len(x), 1)) for row in ([0, 1, 0, -1], [0, 1, -1, -1]))
        return Episode(x, y, x, y, classes)

    learner = distmeta.maml(Network(nn.Dense(4), void_label=255), InnerLoop(0.5))
    run, opened = trained(learner, distmeta.Source(name="mine", sample=sample), tmp_path)
    x = np.random.default_rng(0).random((3, 4), "f")
    found = opened.adapt(x, [11, 12, 255]).predict(x)["probability"].to_numpy()
    adapted = (learner.adapt(run.meta, x[:2], y, ways=2) for y in ([0, 1], [1, 0]))
    expected = [softmax(learner.predict(each, x), 1).max(1) for each in adapted]
    assert any(np.allclose(found, each, atol=1e-5) for each in expected)
    with pytest.raises(InputError, match="The label -1 could mark padding"):
        opened.adapt(x, [11, 12, -1])


@pytest.mark.slow
def test_counts_under_a_users_loss_are_predicted_as_values(tmp_path):
    network = Network(nn.Dense(1), loss=lambda rate, y: jnp.exp(rate[:, 0]) - y * rate[:, 0])
    learner = distmeta.maml(network, InnerLoop(0.01))
    run, opened = trained(learner, source(lambda u: (u, np.int32(9 * u[..., 0]))), tmp_path)
    x = np.random.default_rng(0).random((3, 4), "f")
    for y in ([0, 1, 0], [4, 0, 7]):
        expected = learner.predict(learner.adapt(run.meta, x, y), x)
        assert_close(opened.adapt(x, y).predict(x)["prediction"].to_numpy(), expected[:, 0], 1e-4)


@pytest.mark.slow
def test_nan_marks_a_missing_value_for_an_export_that_was_trained_with_masks(tmp_path):
    def sample(at):
        x = at.uniform("x", 4, 2).astype("f")
        return Episode(x, 2 * x, x, 2 * x, support_mask=x > 0.1)

    learner = distmeta.maml(nn.Dense(2), InnerLoop(0.5))
    run, opened = trained(learner, distmeta.Source(name="mine", sample=sample), tmp_path)
    x, real = np.random.default_rng(0).random((3, 2), "f"), np.arange(6).reshape(3, 2) != 2
    found = opened.adapt(x, np.where(real, x, np.nan)).predict(x).drop("index").to_numpy()
    assert_close(found, learner.predict(learner.adapt(run.meta, x, x, mask=real), x), 1e-4)


def clusters(sampling, wrap=lambda x: x):
    rng, labels = np.random.default_rng(0), np.arange(40).repeat(12)
    inputs = 2 * rng.normal(size=(40, 6))[labels] + 0.2 * rng.normal(size=(480, 6))
    return inputs, distmeta.from_arrays(wrap(inputs), labels, sampling)


@pytest.mark.slow
def test_a_model_with_one_logit_names_either_class(tmp_path):
    inputs, data = clusters(distmeta.Sampling(2, 3, 3))
    _, opened = trained(distmeta.maml(nn.Dense(1), InnerLoop(0.3, 5)), data, tmp_path)
    answers = opened.adapt(inputs[9:15], ["cat"] * 3 + ["dog"] * 3).predict(inputs[[0, 20]])
    assert answers["label"].to_list() == ["cat", "dog"]
    assert 0.5 < answers["probability"].min() < 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["maml", "protonet"])
def test_varying_sizes_and_a_dict_of_inputs_train_on_the_device_and_predict(name, tmp_path):
    sampling = distmeta.Sampling(6, 4, 2, min_ways=2)
    inputs, data = clusters(sampling, lambda x: {"a": x[:, :2], "b": x[:, 2:]})
    model = Made(
        lambda self, x: nn.Dense(6, name="head")(nn.Dense(16)(jnp.hstack([x["a"], x["b"]])))
    )
    learner = (
        distmeta.protonet(model) if name == "protonet" else distmeta.maml(model, InnerLoop(0.1, 9))
    )
    forms = distmeta.Forms(data_on_device=True)
    run, opened = trained(learner, data, tmp_path, eval_episodes=30, forms=forms)
    assert run.result["metrics"]["accuracy"]["mean"] > 0.9
    assert run.result["baselines"]["nearest_neighbour"]["accuracy"]["mean"] > 0.9
    support, queries = ({"a": x[:, :2], "b": x[:, 2:]} for x in (inputs[:36:12], inputs[1:36:12]))
    assert opened.adapt(support, list("xyz")).predict(queries)["label"].to_list() == list("xyz")


def test_a_users_loss_ranks_checkpoints_unless_the_experiment_says_otherwise():
    network = Network(nn.Dense(2), loss=lambda outputs, y: outputs[:, 0])
    means = {"loss": 2.0, "accuracy": 0.5, "mae": 3.0}
    assert toys.experiment().score(means) == 0.5
    assert toys.experiment(learner=distmeta.maml(network)).score(means) == -2
    assert toys.experiment(rank_by="lowest mae").score(means) == -3


def climber(**changes):
    """Its one weight rises by 1 at each step, and it has no `loss`."""
    parts = {
        "init": lambda key, task: distmeta.Meta(jnp.zeros(())),
        "objectives": {
            "train": distmeta.Objective(lambda *_: (-jnp.ones(()), distmeta.Outcome({})))
        },
        "evaluate": lambda meta, task, key: {"height": meta.params, "gap": abs(meta.params - 8)},
    }
    return toys.experiment(learner=distmeta.Learner(**parts | changes), optimizer=optax.sgd(1.0))


@pytest.mark.parametrize("rank_by", [None, "gap", "lowest gaps"])
def test_a_ranking_that_cannot_work_is_refused_before_anything_is_written(rank_by, tmp_path):
    with pytest.raises(InputError, match=r"validation gives gap, height\. Set RANK_BY"):
        distmeta.meta_train(dataclasses.replace(climber(), rank_by=rank_by), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_named_metric_picks_the_checkpoint_and_a_declared_baseline_appears(tmp_path):
    experiment = climber(untrained={"start": lambda meta, task, key: {"height": meta.params}})
    result = distmeta.meta_train(
        dataclasses.replace(experiment, rank_by="lowest gap"), tmp_path
    ).result
    assert (result["step"], result["baselines"]["start"]["height"]["mean"]) == (8, 0)
    assert json.loads((tmp_path / "data.json").read_text())["kind"] == "answers"
    assert len(samples.logged(tmp_path, "val")) == 3


def test_checkpoints_are_ranked_again_when_a_resumed_learner_has_another_score(tmp_path):
    assert distmeta.meta_train(climber(score="highest height"), tmp_path).result["step"] == 12
    longer = dataclasses.replace(climber(score="lowest gap"), steps=16)
    assert distmeta.meta_train(longer, tmp_path).result["step"] == 8


@pytest.mark.slow
def test_a_problem_may_index_its_data_by_a_traced_value():
    def problem(key, data):
        return lambda key: jnp.zeros(2), lambda w, key: w @ data[jax.random.randint(key, (), 0, 3)]

    learner = distmeta.learned_optimizer(problem, distmeta.SmallFC(), distmeta.Backprop(2), 2)
    experiment = toys.experiment(learner=learner, data=distmeta.problem_data(np.ones((3, 2))))
    assert toys.take_steps(experiment, [1], devices=1)[0].skipped == 0
