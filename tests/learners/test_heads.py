"""The learners that work on features, against NumPy and against each other."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

import distmeta
from distmeta import MLP, InnerLoop, InputError, Network
from distmeta.gradients.solvers.ridge import ridge
from tests.learners import tasks
from tests.learners.tasks import KEY, first_meta, gradient, random_meta
from tests.toys import assert_close

MODEL = MLP(3, (5,))
TASK = tasks.vectors()


def features(params, x):
    layer = params["model"]["dense_0"]
    return (x @ layer["kernel"] + layer["bias"]).clip(0)


def predictions(learner, meta, task):
    return learner.predict(learner.adapt(meta, task.support_x, task.support_y), task.query_x)


def test_protonet_gives_minus_the_squared_distances_for_any_classes_and_shots():
    learner = distmeta.protonet(MODEL)
    meta = random_meta(learner, TASK)
    assert meta.params["model"].keys() == {"dense_0"}
    task = TASK._replace(support_y=np.array([0, 4, 4, 1, 4, 3]))
    support, queries = features(meta.params, task.support_x), features(meta.params, task.query_x)
    logits = predictions(learner, meta, task)
    for label in (0, 1, 3, 4):
        centre = support[task.support_y == label].mean(0)
        assert_close(logits[:, label], -((queries - centre) ** 2).sum(1), 1e-4)
    assert not softmax(logits, 1)[:, 2].any()


def test_protonet_keeps_its_precision_far_from_the_origin():
    learner = distmeta.protonet(
        nn.Sequential([nn.Dense(4, kernel_init=lambda _, s, t: np.eye(*s, dtype=t))])
    )
    x = (1e4 + np.random.default_rng(0).normal(size=(7, 4))).astype(np.float32)
    task = distmeta.Episode(x[:3], np.arange(3), x[3:], np.zeros(4, int), np.arange(3))
    logits = predictions(learner, first_meta(learner, task), task)
    assert_close(logits, -np.square(x[3:, None] - x[:3]).sum(2), 1e-4)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_r2d2_gives_outputs_of_the_targets_shape(shape):
    task = tasks.values()._replace(support_y=np.ones((6, *shape), "f"))
    learner = distmeta.r2d2(MODEL)
    assert predictions(learner, first_meta(learner, task), task).shape == (4, *shape)


@settings(max_examples=8)
@given(rows=st.integers(1, 7), size=st.integers(1, 7), penalty=st.floats(0.1, 50))
def test_both_forms_of_ridge_solve_the_normal_equations(rows, size, penalty):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, size)), rng.normal(size=(rows, 2))
    expected = np.linalg.solve(x.T @ x + penalty * np.eye(size), x.T @ y)
    assert_close(jax.jit(ridge)(x, y, penalty), expected, 1e-4)


@pytest.mark.parametrize("task", [TASK, tasks.values(rows=9)], ids=["classes", "values"])
def test_r2d2_follows_the_papers_equations(task):
    learner = distmeta.r2d2(MODEL, penalty=0.3, scale=4.0)
    meta, m = first_meta(learner, task), len(task.support_y)
    x, queries = (np.c_[features(meta.params, x), np.ones(len(x))] for x in task[:3:2])
    y, scale = (np.eye(3)[task.support_y], 4) if task is TASK else (task.support_y, 1)
    x, y = x / m**0.5, y / m**0.5
    weights = x.T @ np.linalg.solve(x @ x.T + 0.3 * np.eye(m), y)
    assert_close(predictions(learner, meta, task), scale * queries @ weights, 1e-4)
    assert gradient(learner, meta, task)["log_penalty"].all()
    fixed = distmeta.r2d2(MODEL, penalty=0.3, learn_penalty=False)
    assert "log_penalty" not in first_meta(fixed, task).params


@pytest.mark.parametrize(
    "task", [TASK._replace(support_y=TASK.support_y % 2), tasks.values()], ids=["classes", "values"]
)
def test_shared_targets_pull_towards_learned_weights_even_for_an_absent_class(task):
    learner = distmeta.r2d2(MODEL, penalty=0.3, learn_penalty=False, shared_targets=True)
    meta, m = random_meta(learner, task), len(task.support_y)
    x, queries = (np.c_[features(meta.params, x), np.ones(len(x))] for x in task[:3:2])
    y, scale, ways = task.support_y, 1, None
    if task.classes is not None:
        y, scale, ways = np.eye(3)[y], np.exp(meta.params["log_scale"]), 3
    pull = 0.3 * m * np.eye(x.shape[1])
    weights = np.linalg.solve(x.T @ x + pull, x.T @ y + pull @ meta.params["prior"])
    adapted = learner.adapt(meta, task.support_x, task.support_y, ways)
    assert_close(learner.predict(adapted, task.query_x), scale * queries @ weights, 1e-4)
    assert gradient(learner, meta, task)["prior"].any()


def textbook_loss(params, head, steps, adapt_body):
    """Gradient descent at rate 0.1 on a body and a head, with the features computed each time."""

    def loss(both, x, y):
        logits = features(both[0], x) @ both[1]["kernel"] + both[1]["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    for _ in range(steps):
        by_body, by_head = jax.grad(loss)((params, head), TASK.support_x, TASK.support_y)
        head = optax.tree.add_scale(head, -0.1, by_head)
        params = optax.tree.add_scale(params, -0.1 * adapt_body, by_body)
    return loss((params, head), TASK.query_x, TASK.query_y)


def test_anil_adapts_only_the_head_and_trains_the_body_through_it():
    learner = distmeta.anil(MODEL, InnerLoop(0.1, 3))
    meta = random_meta(learner, TASK)
    expected = jax.jit(jax.grad(lambda p: textbook_loss(p, p["model"]["head"], 3, False)))
    assert_close(gradient(learner, meta, TASK), expected(meta.params))


def test_anil_runs_the_body_once():
    learner = distmeta.anil(distmeta.Conv4(3, 2), InnerLoop(0.1, 3))
    task = tasks.images(16)
    program = jax.make_jaxpr(tasks.loss_of(learner, task))(random_meta(learner, task).params)
    assert str(program).count("rsqrt") == 4  # One for each block's batch norm.


def test_proto_maml_starts_from_the_prototypes_and_differentiates_through_them():
    def textbook(params):
        centres = features(params, TASK.support_x).reshape(3, 2, -1).mean(1)
        return textbook_loss(
            params, {"kernel": 2 * centres.T, "bias": -(centres**2).sum(1)}, 2, True
        )

    learner = distmeta.proto_maml(MODEL, InnerLoop(0.1, 2))
    meta = random_meta(learner, TASK)
    assert_close(gradient(learner, meta, TASK), jax.jit(jax.grad(textbook))(meta.params), 1e-4)
    unadapted = jax.jit(learner.evaluate)(meta, TASK, KEY)["loss"][0]
    assert_close(unadapted, jax.jit(distmeta.protonet(MODEL).evaluate)(meta, TASK, KEY)["loss"])


def test_finetune_pretrains_on_the_global_classes_and_tunes_a_new_head():
    task = TASK._replace(classes=np.array([6, 0, 2]), class_count=np.int32(7))
    learner = distmeta.finetune(MODEL, InnerLoop(0.1, 2))
    meta = random_meta(learner, task)
    x, y = np.r_[task.support_x, task.query_x], np.tile([6, 6, 0, 0, 2, 2], 2)
    classifier = meta.params["classifier"]
    logits = features(meta.params, x) @ classifier["kernel"] + classifier["bias"]
    assert_close(
        tasks.loss_of(learner, task)(meta.params), -log_softmax(logits, 1)[range(12), y].mean()
    )
    zeros = {"kernel": np.zeros((5, 3), "f"), "bias": np.zeros(3, "f")}
    tuned = jax.jit(learner.evaluate)(meta, task, KEY)["loss"][-1]
    assert_close(tuned, jax.jit(lambda p: textbook_loss(p, zeros, 2, True))(meta.params))


@pytest.mark.parametrize(
    ("learner", "task", "message"),
    [
        (distmeta.protonet(MODEL), tasks.values(), "For regression use r2d2, maml"),
        (distmeta.proto_maml(MODEL), tasks.values(), "needs classes"),
        (distmeta.anil(MODEL), tasks.vectors(ways=4), "protonet, r2d2, proto_maml and finetune"),
        (distmeta.maml(MODEL), tasks.vectors(ways=2), "head has 3 outputs"),
        (distmeta.anil(Network(MODEL, head="last")), TASK, "they are: head, dense_0"),
        (distmeta.protonet(MODEL), TASK._replace(support_y=TASK.support_y - 1), "classes from 0"),
        (distmeta.protonet(MLP(3, ())), TASK, "nothing to learn"),
        (distmeta.finetune(MODEL), TASK._replace(class_count=None), "class_count"),
        (distmeta.protonet(MODEL), TASK._replace(classes=None), "must give `Episode.classes`"),
        (distmeta.r2d2(MODEL), TASK._replace(query_y=TASK.query_y + 1), "has the label 3"),
        (distmeta.protonet(Network(MODEL, head="haed")), TASK, "no layer called 'haed'"),
        (distmeta.maml(Network(MODEL, loss=np.add)), tasks.vectors(ways=2), "head has 3 outputs"),
    ],
)
def test_an_impossible_pairing_names_what_would_work(learner, task, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda: learner.check(task) or learner.init(KEY, task))
