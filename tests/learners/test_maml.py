"""MAML's meta-gradient against independent answers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.flatten_util import ravel_pytree

from distmeta import MLP, Conv4, InnerLoop, InputError, Network, maml
from tests.learners.tasks import KEY, images, loss_of, random_meta
from tests.toys import assert_close


@pytest.mark.slow
@pytest.mark.parametrize(("pool", "transductive"), [("max", False), ("stride", True)])
def test_conv4_matches_finite_differences(pool, transductive):
    with jax.enable_x64():
        task = images(17, dtype=np.float64)
        learner = maml(Network(Conv4(3, 3, pool), transductive), InnerLoop(0.05, 2))
        flat, unravel = ravel_pytree(random_meta(learner, task, np.float64).params)
        both = jax.jit(jax.value_and_grad(lambda flat: loss_of(learner, task)(unravel(flat))))
        for direction in np.random.default_rng(2).normal(size=(4, flat.size)):
            above, below = both(flat + 1e-7 * direction)[0], both(flat - 1e-7 * direction)[0]
            assert_close(both(flat)[1] @ direction, (above - below) / 2e-7)


def stock_conv4(params, x, pool, statistics=None):
    """Conv4 in the usual order on flax's own layers. Returns the statistics that it used too."""
    used = []
    for i in range(4):
        block = params[f"block_{i}"]
        conv = nn.Conv(3, (3, 3), 1 if pool == "max" else 2, padding=1, use_bias=False)
        x = conv.apply({"params": {"kernel": block["kernel"]}}, x)
        used.append(
            statistics[i] if statistics else {"mean": x.mean((0, 1, 2)), "var": x.var((0, 1, 2))}
        )
        affine = {"scale": block["scale"], "bias": block["bias"]}
        norm = nn.BatchNorm(
            use_running_average=True, force_float32_reductions=False, param_dtype=x.dtype
        )
        x = nn.relu(norm.apply({"params": affine, "batch_stats": used[i]}, x))
        x = nn.max_pool(x, (2, 2), (2, 2)) if pool == "max" else x
    x = x.reshape(len(x), -1) if pool == "max" else x.mean((1, 2))
    return nn.Dense(3).apply({"params": params["head"]}, x), used


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize(("pool", "transductive"), [("max", True), ("stride", False)])
def test_conv4_matches_reverse_mode_on_stock_layers(pool, transductive):
    task = images(20)

    def cross_entropy(params, x, y, statistics=None):
        logits, _ = stock_conv4(params, x, pool, statistics)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def textbook(params):
        params = params["model"]
        for _ in range(2):
            gradient = jax.grad(cross_entropy)(params, task.support_x, task.support_y)
            params = jax.tree.map(lambda p, g: p - 0.05 * g, params, gradient)
        statistics = None if transductive else stock_conv4(params, task.support_x, pool)[1]
        return cross_entropy(params, task.query_x, task.query_y, statistics)

    learner = maml(Network(Conv4(3, 3, pool), transductive), InnerLoop(0.05, 2))
    params = random_meta(learner, task).params
    found = jax.jit(jax.value_and_grad(loss_of(learner, task)))(params)
    assert_close(found, jax.jit(jax.value_and_grad(textbook))(params), 1e-3)


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (sine(x), x), lambda x, cotangent: (cotangent * jnp.cos(x),))


def test_both_modes_handle_a_model_without_a_forward_derivative():
    def gradient(activation, mode):
        model = nn.Sequential([lambda x: x[:, 0, :, 0], nn.Dense(4), activation, nn.Dense(3)])
        learner, task = maml(model, InnerLoop(0.3, 2, mode=mode)), images(4)
        return jax.jit(jax.grad(loss_of(learner, task)))(random_meta(learner, task).params)

    assert_close(gradient(sine, "reverse"), gradient(jnp.sin, "mixed"))
    assert_close(gradient(sine, "mixed"), gradient(jnp.sin, "mixed"))


@pytest.mark.slow
def test_evaluation_scores_every_inner_step_and_agrees_with_predict():
    task = images(16)
    learner = maml(Conv4(3, 4), InnerLoop(0.1, 1, eval_steps=3))
    meta = random_meta(learner, task)
    curve = jax.jit(learner.evaluate)(meta, task, KEY)["loss"]
    logits = learner.predict(learner.adapt(meta, task.support_x, task.support_y), task.query_x)
    last = optax.softmax_cross_entropy_with_integer_labels(logits, task.query_y).mean()
    assert curve.shape == (4,)
    assert_close(curve[3], last)
    assert_close(curve[1], jax.jit(loss_of(learner, task))(meta.params))


@pytest.mark.parametrize("labels", [[1, 2, 3], [-1, 0, 1], [0], [0.0, 1.0, 2.0]])
def test_adapt_refuses_labels_that_the_head_cannot_give(labels):
    learner, task = maml(MLP(3)), images(4)
    with pytest.raises(
        InputError, match=r"from 0 to 2|classes from 0|one target for each|do not fit"
    ):
        learner.adapt(random_meta(learner, task), task.support_x.tolist(), labels)


def test_a_head_of_the_wrong_size_is_refused():
    with pytest.raises(InputError, match="fixed at 2 classes"):
        maml(MLP(2)).check(images(4))
