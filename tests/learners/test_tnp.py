"""The in-context learner and its Gaussian processes."""

import jax
import numpy as np
import pytest
from scipy.stats import norm

import distmeta
from distmeta.core.addresses import first_step
from tests.learners.tasks import KEY, contribution, first_meta
from tests.toys import assert_close

AT = first_step(0, "test", np.arange(3000))
TASKS = distmeta.gaussian_process().sample(AT)
TASK = jax.tree.map(lambda x: x[0], TASKS)


class OnHost:
    def on_host(self, score):
        return score(AT)


def test_sizes_follow_the_protocol():
    shots, queries = TASKS.support_mask.sum(1), TASKS.query_mask.sum(1)
    assert (shots.min(), shots.max(), queries.min(), (shots + queries).max()) == (3, 46, 3, 49)
    assert (shots.mean(), queries.mean()) == pytest.approx((24.5, 13.75), abs=0.6)


def test_the_exact_process_is_the_textbook_posterior_and_is_calibrated():
    scores = distmeta.gaussian_process().baselines(None, OnHost())["exact_gp"]["log_likelihood"]
    lengths, amplitudes = 0.1 + 0.5 * AT.uniform("l"), 0.1 + 0.9 * AT.uniform("s")
    residuals = []
    for i in range(300):
        task = jax.tree.map(lambda x, i=i: x[i], TASKS)
        x, y = (a[task.support_mask].astype(float) for a in task[:2])
        new_x, new_y = (a[task.query_mask].astype(float) for a in task[2:4])
        both = np.r_[x, new_x]
        kernel = amplitudes[i] ** 2 * np.exp(-((both - both.T) ** 2) / 2 / lengths[i] ** 2)
        kernel += 0.02**2 * np.eye(len(both))
        gain = np.linalg.solve(kernel[: len(x), : len(x)], kernel[: len(x), len(x) :]).T
        deviation = np.diag(kernel[len(x) :, len(x) :] - gain @ kernel[: len(x), len(x) :]) ** 0.5
        errors = (new_y - gain @ y).ravel()
        assert scores[i] == pytest.approx(norm.logpdf(errors, 0, deviation).mean(), abs=1e-3)
        residuals += list(errors / deviation)
    assert np.std(residuals) == pytest.approx(1, abs=0.05)


def test_a_prediction_ignores_the_supports_order_and_the_other_queries():
    learner = distmeta.tnp(8, 2, 2, points=49)
    meta = first_meta(learner, TASK)
    x, y = (a[TASK.support_mask] for a in TASK[:2])
    queries, answers = (a[TASK.query_mask] for a in TASK[2:4])
    found = learner.predict(learner.adapt(meta, x, y), queries)
    alone = learner.predict(learner.adapt(meta, x[::-1], y[::-1]), queries[:1])
    assert_close(alone, jax.tree.map(lambda x: x[:1], found))
    expected = norm.logpdf(answers, found["mean"], found["deviation"]).mean()
    assert_close(jax.jit(learner.evaluate)(meta, TASK, KEY)["log_likelihood"], expected)


def test_training_reads_only_so_many_points_and_evaluation_all():
    task = TASK._replace(support_mask=np.arange(46) < 40, query_mask=np.arange(46) < 20)
    limited, whole = distmeta.tnp(8, 1, 2, points=49), distmeta.tnp(8, 1, 2)
    meta, fewer = first_meta(whole, task), task._replace(query_mask=np.arange(46) < 9)
    assert_close(contribution(limited, meta, task), contribution(whole, meta, fewer), 1e-4)
    assert_close(*(jax.jit(each.evaluate)(meta, task, KEY) for each in (limited, whole)))
    with pytest.raises(distmeta.InputError, match=r"tnp\.points is 46"):
        distmeta.tnp(points=46).check(task)


def test_it_has_the_published_size():
    meta = jax.eval_shape(lambda: distmeta.tnp().init(KEY, TASK))
    assert sum(x.size for x in jax.tree.leaves(meta)) == 222_082
