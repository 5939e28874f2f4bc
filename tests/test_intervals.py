"""Intervals must hold the score that endless new tasks or classes would give."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import distmeta
from distmeta.core.addresses import first_step
from distmeta.training.intervals import over_held_out
from distmeta.training.summaries import summarised
from tests import samples, toys


def summary(data, score, episodes=400):
    def tested(split):
        return {"score": score(data.sample(first_step(0, split, np.arange(episodes))))}, {}, {}

    return summarised(tested, data, "test", episodes)


def holds(found, truth):
    return abs(found["metrics"]["score"]["mean"] - truth) <= found["metrics"]["score"]["ci95"]


def test_eight_test_tasks_of_a_table_give_an_interval_that_holds_the_truth():
    def support_mean_error(tasks):
        errors = (tasks.query_y - tasks.support_y.mean(1, keepdims=True)) * tasks.units[:, 1:]
        return np.square(errors, dtype=float).mean(1)

    rng, task, held = np.random.default_rng(0), np.arange(40).repeat(60), 0
    for _ in range(100):
        variances = rng.exponential(size=40)  # Skewed, as errors are. Their mean is 1.
        y = rng.normal(size=40)[task] + rng.normal(size=len(task)) * np.sqrt(variances)[task]
        frame = pl.DataFrame({"task": task, "x": rng.random(len(task)), "y": y})
        found = summary(distmeta.table(frame, "task", "y"), support_mean_error)
        assert found["interval"] == {"over": "tasks", "count": 8}
        held += holds(found, 1 + 1 / 10)
    assert held >= 88


@pytest.mark.parametrize("classes", [25, 100])
def test_intervals_cover_new_classes_even_if_every_episode_has_the_same(classes):
    rng, labels, found = np.random.default_rng(0), np.arange(classes).repeat(6), []
    for _ in range(60):
        inputs = rng.normal(size=(classes, 1))[labels] + 0.1 * rng.normal(size=(len(labels), 1))
        data = distmeta.from_arrays(inputs, labels)
        found.append(summary(data, lambda tasks: tasks.query_x.mean((1, 2), float)))
    assert found[0]["interval"] == {"over": "classes", "count": classes // 5}
    assert sum(holds(each, 0) for each in found) >= 53
    width = np.median([each["metrics"]["score"]["ci95"] for each in found])
    assert width == pytest.approx(1.96 / (classes / 5) ** 0.5, rel=0.3)


def test_with_many_tasks_it_is_students_interval_over_their_means():
    means = np.random.default_rng(0).normal(size=150)
    drawn = np.arange(150).repeat(4)[:, None]
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    assert over_held_out(drawn)(means.repeat(4))["ci95"] == pytest.approx((high - low) / 2, 0.01)


def test_a_positive_scores_interval_reaches_that_of_its_logarithm():
    means = np.linspace(0.1, 2, 8)
    interval = over_held_out(np.arange(8).repeat(50)[:, None])
    top = means.mean() * np.exp(stats.t.ppf(0.975, 7) * stats.sem(means) / means.mean())
    assert interval(means.repeat(50))["ci95"] == pytest.approx(top - means.mean(), 1e-3)
    assert interval(means.repeat(50) - 1)["ci95"] < 0.9 * (top - means.mean())


def test_one_test_task_gives_no_interval():
    assert np.isnan(over_held_out(np.zeros((50, 1), int))(np.arange(50.0))["ci95"])


def test_each_source_says_what_its_interval_is_over(omniglot_path, graph_path, matrix_path):
    def over(data):
        return summarised(lambda split: ({"x": np.arange(99.0)}, {}, {}), data, "test", 99)

    assert over(distmeta.omniglot(omniglot_path))["interval"] == {"over": "episodes", "count": 99}
    assert over(distmeta.graph(graph_path))["interval"] == {"over": "labels", "count": 2}
    assert over(distmeta.npy_matrix(matrix_path))["interval"] == {"over": "columns", "count": 7}
    parts = {k: distmeta.from_arrays(np.eye(300), np.arange(300) // 6) for k in "ab"}
    assert over(distmeta.mixture(parts))["interval"] == {"over": "classes", "count": 20}


def test_gains_and_the_report_cover_new_tasks_too(command, table_path, tmp_path):
    data = distmeta.table(table_path, "device", "load")
    learner = distmeta.r2d2(distmeta.Network(distmeta.TableNet(1, 4), task_offset=True))
    experiment = toys.experiment(learner=learner, data=data, steps=1, eval_episodes=1500)
    result = distmeta.meta_train(experiment, tmp_path / "run").result
    tasks = data.sample(first_step(0, "test", np.arange(1500)))
    errors = (tasks.query_y - tasks.support_y.mean(1, keepdims=True)) * tasks.units[:, 1:]
    over_episodes = 1.96 * np.square(errors).mean(1).std() / 1500**0.5
    for scores in (result["baselines"], result["gains"]):
        assert scores["support_mean"]["mse"]["ci95"] > 3 * over_episodes
    assert command("report", tmp_path / "run", "--out", tmp_path / "r.html")[0] == 0
    assert "by day; intervals over 6 held-out tasks" in (tmp_path / "r.html").read_text()
    assert samples.result_of(tmp_path / "run")["forecast"] == "day"
