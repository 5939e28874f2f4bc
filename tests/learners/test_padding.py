"""Padding changes nothing, and what cannot ignore it is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import distmeta
from distmeta import MLP, Episode, InnerLoop, InputError, Meta, Network
from distmeta.core.episode import UNPADDED
from distmeta.models.architectures.conv_block import ConvBlock
from tests.learners import tasks
from tests.learners.tasks import KEY, contribution, random_meta
from tests.models.zoo import Made
from tests.toys import assert_close


class Normed(nn.Module):
    """It has each kind of batch norm, and a penalty for each example."""

    outputs: int

    @nn.compact
    def __call__(self, x):
        x = ConvBlock(3, size=1)(x.reshape(len(x), 2, 2, 1))  # Its statistics come from patches.
        x = ConvBlock(2, size=1)(nn.tanh(x)).reshape(len(x), -1)
        x = nn.tanh(nn.BatchNorm(epsilon=0.1)(nn.Dense(4)(x)))
        self.sow("losses", "activity", 0.1 * jnp.square(x).sum(1))
        return nn.Dense(self.outputs, name="head")(x)


INNER = InnerLoop(0.05, 2, batch_size=4)
CLASSES, VALUES = tasks.vectors(), tasks.values(size=4)
AVERAGING = {"running_statistics": True}
LEARNERS = {
    **{
        name: (getattr(distmeta, name)(Normed(3), INNER), CLASSES)
        for name in ("maml", "fomaml", "anil", "meta_sgd", "reptile", "proto_maml", "finetune")
    },
    "maml_plus_plus": (distmeta.maml_plus_plus(Normed(3), INNER, 0), CLASSES),
    "imaml": (distmeta.imaml(Normed(3), INNER, strength=20.0, cg_steps=2), CLASSES),
    "protonet": (distmeta.protonet(Network(Normed(3), **AVERAGING)), CLASSES),
    "r2d2": (distmeta.r2d2(Network(Normed(3), transductive=True)), CLASSES),
    "r2d2 on values": (distmeta.r2d2(Network(Normed(1), task_offset=True)), VALUES),
    "maml on values": (distmeta.maml(Network(Normed(1), task_offset=True), INNER), VALUES),
    "finetune on values": (distmeta.finetune(Network(Normed(1), **AVERAGING), INNER), VALUES),
    "tnp": (distmeta.tnp(8, 1, 2), VALUES),
}


def padded(task, seed, by_mask=True, rows=11):
    """With rubbish between its rows, at random places."""
    rng, parts = np.random.default_rng(seed), {}
    for name in ("support", "query"):
        x, y = getattr(task, f"{name}_x"), getattr(task, f"{name}_y")
        real = rng.permutation(rows) < len(y)
        label = rng.integers(-5, 9) if by_mask else rng.choice([-1, -100])
        fills = rng.choice([np.nan, 0, 1e30]), label if y.dtype.kind == "i" else np.nan
        for part, values, fill in zip("xy", (x, y), fills, strict=True):
            parts[f"{name}_{part}"] = np.full((rows, *values.shape[1:]), fill, values.dtype)
            parts[f"{name}_{part}"][real] = values
        parts[f"{name}_mask"] = real if by_mask else None
    return task._replace(**parts)


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_random_padding_changes_neither_the_loss_nor_the_meta_gradient(name):
    learner, task = LEARNERS[name]
    meta = random_meta(learner, task)
    both = jax.jit(
        lambda task: (contribution(learner, meta, task), learner.evaluate(meta, task, KEY))
    )
    expected = both(task._replace(support_mask=UNPADDED, query_mask=UNPADDED))
    assert optax.tree.norm(expected[0][0]) > 1e-3

    @settings(max_examples=10)
    @given(st.integers(0, 2**32 - 1))
    def check(seed):
        (gradient, outcome), scores = both(padded(task, seed))
        assert_close((outcome, scores), (expected[0][1], expected[1]), 1e-3)
        gap = optax.tree.norm(optax.tree.sub(gradient, expected[0][0]))
        assert gap < 1e-3 * optax.tree.norm(expected[0][0])

    check()


def entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


def mean_entropy(logits, y):
    return entropy(logits, y).mean()


def summed_entropy(logits, y):
    return entropy(logits, y).sum()


def with_its_own_mask(logits, y, mask):
    return entropy(logits, y).sum(where=mask)


def skipping(logits, y):
    return entropy(logits, y.clip(0)).mean(where=y >= 0)


def one_step(weights, apply, loss, x, y):
    return optax.tree.add_scale(weights, -0.1, jax.grad(lambda w: loss(apply(w, x), y))(weights))


class Centred(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="head")(nn.tanh(x - x.mean(0)))


class CentredWithCare(nn.Module):
    @nn.compact
    def __call__(self, x, example_mask):
        return nn.Dense(3, name="head")(nn.tanh(x - x.mean(0, where=example_mask[:, None])))


class Tracking(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        mean = self.variable("averages", "mean", jnp.ones, x.shape[1:])
        if train:
            mean.value = 0.99 * mean.value + 0.01 * x.mean(0)
        return nn.Dense(3, name="head")(x - mean.value)


NET = MLP(3, (4,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "by_mask"),
    [
        (distmeta.protonet(NET), False),
        (distmeta.maml(Network(NET, loss=entropy)), False),
        (distmeta.maml(Network(NET, loss=skipping)), False),
        (distmeta.maml(Network(NET, loss=mean_entropy)), True),
        (distmeta.maml(Network(NET, loss=with_its_own_mask)), True),
        (distmeta.maml(NET, one_step), True),
        (distmeta.maml(CentredWithCare()), True),
    ],
)
def test_a_users_code_ignores_padding_too(learner, by_mask):
    task, meta = padded(CLASSES, 0, by_mask), random_meta(learner, CLASSES)
    learner.check(task)
    assert_close(*(contribution(learner, meta, each) for each in (task, CLASSES)), 1e-4)
    nearest = jax.jit(functools.partial(learner.untrained["nearest_neighbour"], meta))
    assert_close(nearest(task, KEY), nearest(CLASSES, KEY))


@pytest.mark.parametrize(
    ("network", "by_mask", "message"),
    [
        (Network(NET, loss=summed_entropy), True, "Padding changes a task's loss"),
        (Network(NET, loss=mean_entropy), False, "the loss scores them too"),
        (Network(NET, metrics=[summed_entropy]), True, "Padding changes a task's summed_entropy"),
        (Network(Centred()), True, "example_mask"),
        (Network(Tracking()), True, "change to averages/mean"),
    ],
)
def test_code_that_padding_would_change_is_refused(network, by_mask, message):
    with pytest.raises(InputError, match=message):
        distmeta.maml(network).check(padded(CLASSES, 0, by_mask))


@pytest.mark.parametrize(("void", "dtype"), [(-100, np.int32), (255, np.uint8), (0, np.int32)])
def test_void_tokens_and_pixels_are_not_scored(void, dtype):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 5, 3)).astype("f"), rng.integers(1, 3, (2, 5)).astype(dtype)
    y[0, 1:] = y[1, 0] = void
    task, real = Episode(x, y, x, y), y != void
    network = Network(nn.Dense(3), void_label=void if void >= 0 else None)
    learner = distmeta.maml(network, InnerLoop(steps=0))
    learner.check(task)
    meta = Meta({"model": {"kernel": np.eye(3, dtype="f"), "bias": np.zeros(3, "f")}})
    expected = {
        "loss": -log_softmax(x[real], 1)[range(5), y[real]].mean(),
        "accuracy": np.mean(x[real].argmax(1) == y[real]),
    }
    assert_close(contribution(learner, meta, task)[1].metrics, expected)


@pytest.mark.parametrize(
    ("changes", "outputs", "message"),
    [
        ({"query_y": np.full(6, 255), "classes": None}, 3, "void_label=255"),
        ({"support_y": np.array([-1, 1] * 3), "classes": None}, 2, "labels are -1, 1,"),
        ({"support_y": np.array([-1, 1] * 3), "classes": None}, 1, "labels are -1, 1,"),
        ({"classes": None}, 1, "make the targets floats"),
    ],
)
def test_labels_that_would_be_scored_wrongly_are_refused(changes, outputs, message):
    task = CLASSES._replace(**changes)
    with pytest.raises(InputError, match=message):
        distmeta.maml(MLP(outputs, ())).check(task)


def test_a_fixed_head_leaves_out_the_ways_that_an_episode_does_not_use():
    wide, narrow = (distmeta.maml(nn.Dense(ways), InnerLoop(0.1)) for ways in (5, 3))
    task = padded(CLASSES, 0)._replace(classes=np.array([0, 1, 2, -1, -1]))
    meta = random_meta(wide, task)
    cut = functools.partial(jax.tree.map, lambda x: x[..., :3])
    found, expected = contribution(wide, meta, task), contribution(narrow, cut(meta), CLASSES)
    assert_close((cut(found[0]), found[1]), expected, 1e-4)


def test_adapt_leaves_out_the_outputs_beyond_its_ways():
    wide, narrow = (distmeta.maml(nn.Dense(ways), InnerLoop(0.1)) for ways in (5, 3))
    meta, (x, y, queries) = random_meta(wide, CLASSES), CLASSES[:3]
    cut = jax.tree.map(lambda x: x[..., :3], meta)
    found = jax.nn.softmax(wide.predict(wide.adapt(meta, x, y, ways=3), queries))
    assert_close(found[:, :3], jax.nn.softmax(narrow.predict(narrow.adapt(cut, x, y), queries)))
    with pytest.raises(InputError, match="With ways=2, no label can be 2"):
        wide.adapt(meta, x, y, ways=2)


def test_minus_one_is_padding_beside_an_unused_way():
    y = np.array([0, 1, 2, -1, -1, 0])
    task = CLASSES._replace(support_y=y, classes=np.array([0, 1, 2, -1]))
    distmeta.maml(nn.Dense(4)).check(task)
    with pytest.raises(InputError, match="a negative label marks padding"):
        distmeta.maml(nn.Dense(4)).check(task._replace(classes=np.arange(4)))


@pytest.mark.parametrize("unmasked", ["support", "query"])
@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: y > 0, lambda y: {"size": y}])
def test_one_set_alone_may_have_a_mask(unmasked, wrap):
    task = padded(VALUES, 0)
    names = [f"{unmasked}_{part}" for part in ("x", "y", "mask")]
    task = task._replace(**{name: getattr(VALUES, name) for name in names})
    task = task._replace(support_y=wrap(task.support_y), query_y=wrap(task.query_y))
    is_dict = isinstance(task.query_y, dict)
    model = Made(lambda self, x: {"size": nn.Dense(1)(x)} if is_dict else nn.Dense(1)(x))
    learner = distmeta.maml(model)
    learner.check(task)
    assert np.isfinite(contribution(learner, random_meta(learner, task), task)[1].metrics["loss"])


def test_conv1d_gives_a_padded_window_the_outputs_that_it_has_alone():
    network, x = Network(distmeta.Conv1D(3, 2, 4)), np.random.default_rng(0).normal(size=(3, 27, 2))
    params, lengths = jax.jit(lambda: network.init(KEY, x).params)(), np.array([27, 9, 18])
    run = jax.jit(network.run)
    together = run(params, distmeta.Sequences(x, np.arange(27) < lengths[:, None]))
    assert_close(together, np.vstack([run(params, x[i, None, :n]) for i, n in enumerate(lengths)]))
    with pytest.raises(InputError, match="must take an argument `mask`"):
        Network(NET).init(KEY, distmeta.Sequences(x, np.ones((3, 27), bool)))
