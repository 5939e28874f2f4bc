"""Users' own modules, losses and metrics, and the choices of statistics and precision."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import distmeta
from distmeta import MLP, Conv4, InnerLoop, InputError, Meta, Network, ResNet12
from tests.learners import tasks
from tests.learners.tasks import KEY, contribution, first_meta, gradient, random_meta
from tests.toys import assert_close

IMAGES = np.random.default_rng(0).integers(256, size=(9, 16, 16, 1), dtype=np.uint8)
TASK = distmeta.Episode(IMAGES[:3], np.arange(3), IMAGES[3:], np.arange(6) // 2, np.arange(3), 3)


class Stock(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.95)(nn.Dense(4)(x))
        x = nn.Dropout(0.5, deterministic=not train)(nn.relu(x)).mean((1, 2))
        return nn.Dense(3, name="head")(x)


class RowsMerged(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm()(x.reshape(-1, 16), False).reshape(len(x), -1)


def initial_params(network, x=IMAGES):
    return jax.jit(lambda: network.init(KEY, x).params)()


@pytest.mark.parametrize("model", [Conv4(3, 4), Stock(), RowsMerged()], ids=type)
def test_a_query_depends_on_the_support_and_on_no_other_query(model):
    network = Network(model)
    params = initial_params(network)
    learner = distmeta.maml(network, InnerLoop(steps=0))

    def run(x, support):
        return learner.predict(learner.adapt(Meta({"model": params}), support, np.zeros(5, int)), x)

    support, queries = IMAGES[:5], IMAGES[5:]
    together = run(queries, support)
    assert_close(run(queries[:1], support), together[:1], 1e-4)
    assert not np.allclose(run(queries, support // 2), together, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("maml_plus_plus", "reptile", "anil", "r2d2", "proto_maml")),
        *((name, {"running_statistics": True}) for name in ("protonet", "finetune")),
        *((name, {"transductive": True}) for name in ("maml", "protonet")),
    ],
)
def test_predictions_match_evaluation_and_only_transduction_mixes_queries(name, options):
    learner = getattr(distmeta, name)(Network(Stock(), **options))
    meta = first_meta(learner, TASK)
    adapted = learner.adapt(meta, TASK.support_x, TASK.support_y)
    logits = learner.predict(adapted, TASK.query_x)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, TASK.query_y).mean()
    assert_close(jax.jit(learner.evaluate)(meta, TASK, KEY)["loss"].ravel()[-1], loss, 1e-4)
    others_dark = TASK.query_x * (np.arange(6) == 0)[:, None, None, None]
    unmoved = np.allclose(learner.predict(adapted, others_dark)[0], logits[0], 1e-5, 1e-7)
    assert unmoved == (learner.protocol == "inductive") == ("transductive" not in options)


class TimeMajor(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.BatchNorm()(x.swapaxes(0, 1), False).mean(0))


def test_batch_norm_over_another_leading_axis_is_refused():
    x, y = np.zeros((3, 6, 2), "f"), np.arange(3)  # As many times as examples in the episode.
    with pytest.raises(InputError, match="examples on its first axis"):
        distmeta.maml(TimeMajor()).check(distmeta.Episode(x, y, x, y))


class Dropping(nn.Module):
    layer: Callable

    @nn.compact
    def __call__(self, x, is_training=False):
        return self.layer(nn.Dense(2)(x[:, 0]), is_training)


DROPOUTS = {
    "told by the model": lambda x, training: nn.Dropout(0.5)(x, not training),
    "not told": lambda x, training: nn.Dropout(0.5)(x),
    "always on": lambda x, _: nn.SelfAttention(1, dropout_rate=0.5, deterministic=False)(x),
}


@pytest.mark.parametrize("layer", DROPOUTS.values(), ids=DROPOUTS)
def test_dropout_is_on_only_with_a_key(layer):
    network = Network(Dropping(layer))
    params = initial_params(network)
    run = jax.jit(network.run)
    assert_close(run(params, IMAGES / np.float32(255)), run(params, IMAGES))
    assert not np.allclose(run(params, IMAGES, KEY), run(params, IMAGES))


@pytest.mark.parametrize("model", [Conv4(3, 4), Stock()], ids=type)
def test_running_averages_reach_the_statistics_of_training_and_replace_the_supports(model):
    running = Network(model, running_statistics=True)
    learner = distmeta.anil(running, InnerLoop(steps=0))
    params, averages = random_meta(learner, TASK).params, first_meta(learner, TASK).shared
    objective = learner.objectives["train"]

    @jax.jit
    def updated(averages):
        statistics = objective.contribute(Meta(params, averages), (), TASK, KEY)[1].statistics
        return objective.update_shared(averages, statistics)

    for _ in range(300):
        averages = updated(averages)
    found = learner.predict(learner.adapt(Meta(params, averages), IMAGES[8:], [0]), IMAGES[:2])
    assert_close(found, jax.jit(Network(model).run)(params["model"], IMAGES)[:2], 1e-3)
    with pytest.raises(InputError, match="RUNNING_STATISTICS=False"):
        distmeta.maml(running)


def test_maml_plus_plus_has_norms_for_each_step_which_do_not_adapt():
    learner = distmeta.maml_plus_plus(Stock(), InnerLoop(0.5, 2, eval_steps=3))
    meta = random_meta(learner, TASK)
    norms = meta.params["norms"]["BatchNorm_0"]
    assert (norms["scale"].shape, "BatchNorm_0" in meta.params["model"]) == ((2, 4), False)
    adapted = learner.adapt(meta, TASK.support_x, TASK.support_y).weights
    assert_close(adapted["BatchNorm_0"], {name: x[1] for name, x in norms.items()})
    evaluate = jax.jit(learner.evaluate)
    before = np.array(evaluate(meta, TASK, KEY)["loss"])
    norms["bias"][1] += 1
    assert (evaluate(meta, TASK, KEY)["loss"] != before).tolist() == [False, False, True, True]


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="head")(nn.RNN(nn.SimpleCell(3))(x[..., None])[:, -1])


def test_a_recurrent_model_has_the_gradient_of_a_plain_loop():
    task, learner = tasks.vectors(), distmeta.maml(Recurrent(), InnerLoop(0.3))
    meta = random_meta(learner, task)

    def loss(params, x, y):
        logits = Recurrent().apply({"params": params["model"]}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def textbook(params):
        return loss(
            optax.tree.add_scale(params, -0.3, jax.grad(loss)(params, *task[:2])), *task[2:4]
        )

    assert_close(gradient(learner, meta, task), jax.jit(jax.grad(textbook))(meta.params), 1e-4)


def test_a_users_loss_drives_both_loops_and_metrics_are_reported():
    def gaussian(outputs, y):
        return (outputs[:, :1] - y) ** 2 * jnp.exp(-outputs[:, 1:]) + outputs[:, 1:]

    def mae(outputs, y):
        return abs(outputs[:, :1] - y)

    task = tasks.values()
    learner = distmeta.maml(Network(nn.Dense(2), loss=gaussian, metrics=[mae]), InnerLoop(0.01))
    learner.check(task)
    meta = random_meta(learner, task)

    def outputs(params, x):
        return x @ params["kernel"] + params["bias"]

    start = meta.params["model"]
    step = jax.grad(lambda p: gaussian(outputs(p, task.support_x), task.support_y).mean())(start)
    last = outputs(optax.tree.add_scale(start, -0.01, step), task.query_x)
    expected = {"loss": gaussian(last, task.query_y).mean(), "mae": mae(last, task.query_y).mean()}
    assert_close(contribution(learner, meta, task)[1].metrics, expected)


def test_a_measure_that_broadcasts_outputs_against_targets_is_refused():
    network = Network(MLP(1), metrics={"gap": lambda outputs, y: outputs - y})
    with pytest.raises(InputError, match="every output with every target"):
        network.scores(jnp.zeros((4, 1)), jnp.zeros(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": [lambda outputs, y: 0]}, "name of its own"),
        ({"metrics": {"loss": optax.l2_loss}}, "already has a field"),
        ({"transductive": True, "running_statistics": True}, "Set one of them to False"),
        ({"dtype": "float16"}, "'float32' or 'bfloat16'"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Network(MLP(1), **options)


@pytest.mark.slow
def test_bfloat16_computes_narrowly_for_float32_meta_parameters():
    task = tasks.images(8, ways=3)
    wide, narrow = (
        distmeta.maml(Network(Conv4(3, 8, "stride"), dtype=dtype), InnerLoop(0.01))
        for dtype in ("float32", "bfloat16")
    )
    meta = first_meta(narrow, task)
    program = str(jax.make_jaxpr(tasks.loss_of(narrow, task))(meta.params))
    assert "bf16[3,4,4,8] = conv" in program
    (exact, outcome), (rough, rough_outcome) = (contribution(x, meta, task) for x in (wide, narrow))
    assert {x.dtype.name for x in jax.tree.leaves((meta, rough))} == {"float32"}
    assert_close(rough_outcome.metrics["loss"], outcome.metrics["loss"], 0.05)
    assert optax.tree.vdot(exact, rough) > 0.9 * optax.tree.norm(exact) * optax.tree.norm(rough)


def test_resnet12_matches_stock_layers_and_has_the_published_size():
    network = Network(ResNet12(3, filters=2))
    params = random_meta(distmeta.maml(network), TASK).params["model"]

    def unit(weights, x):
        y = jax.lax.conv_general_dilated(
            x, weights["kernel"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return jax.nn.standardize(y, (0, 1, 2)) * weights["scale"] + weights["bias"]

    def stock(x):
        for block in (params[f"block_{i}"] for i in range(4)):
            y = nn.leaky_relu(
                unit(block["conv_1"], nn.leaky_relu(unit(block["conv_0"], x), 0.1)), 0.1
            )
            y = nn.leaky_relu(unit(block["conv_2"], y) + unit(block["shortcut"], x), 0.1)
            x = nn.max_pool(y, (2, 2), (2, 2))
        return x.mean((1, 2)) @ params["head"]["kernel"] + params["head"]["bias"]

    assert_close(jax.jit(network.run)(params, IMAGES), jax.jit(stock)(IMAGES / 255), 1e-3)
    full = jax.eval_shape(ResNet12(1).init, KEY, np.zeros((1, 84, 84, 3)))
    assert sum(x.size for x in jax.tree.leaves(full)) == pytest.approx(12.42e6, rel=1e-3)


def test_images_too_small_to_pool_are_refused():
    with pytest.raises(InputError, match="IMAGE_SIZE"):
        initial_params(Network(Conv4(3)), IMAGES[:, :8, :8])
