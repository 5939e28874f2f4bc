"""Frozen, meta-trained and adapted weights, and warm starts."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict

import distmeta
from distmeta import MLP, InnerLoop, InputError, Network, WarmStart
from distmeta.runtime.plan import make_plan
from distmeta.storage import stored
from tests import samples, toys

X = np.ones((2, 1), np.float32)
LEARNERS = "maml", "anil", "maml_plus_plus", "reptile", "imaml"


def layers(paths):
    return {path[-2] for path in paths}


def test_fine_tuning_follows_the_order_in_which_layers_run():
    class Backwards(nn.Module):
        def setup(self):
            self.a, self.z = nn.Dense(2), nn.Dense(2)

        def __call__(self, x):
            return self.a(self.z(x))

    deep = MLP(1, [2] * 12)
    frozen = Network(deep, fine_tune_from="dense_9").layout(X).roles.frozen
    assert layers(frozen) == {f"dense_{i}" for i in range(9)}
    assert layers(Network(deep, frozen=["dense_1"]).layout(X).roles.frozen) == {"dense_1"}
    assert layers(Network(Backwards(), fine_tune_from="a").layout(X).roles.frozen) == {"z"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": ["dense"]}, "FROZEN has 'dense', which .* dense_0, dense_1, head"),
        ({"fine_tune_from": "block"}, "FINE_TUNE_FROM has 'block'"),
        ({"adapted": ["head", "tail"]}, "ADAPTED has 'tail'"),
        ({"adapted": ["head"], "frozen": ["head"]}, "all that it matches is frozen"),
        ({"frozen": ["*"]}, "nothing to train"),
        ({"frozen": "head"}, "must be a list"),
    ],
)
def test_a_pattern_that_does_nothing_is_an_error(options, message):
    with pytest.raises(InputError, match=message):
        make_plan(toys.experiment(learner=distmeta.maml(Network(MLP(1), **options))))


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_frozen_weights_keep_their_bits_under_weight_decay(name):
    learner = getattr(distmeta, name)(Network(MLP(1, [4, 4]), frozen=["dense_0"]))
    experiment = toys.experiment(learner=learner, optimizer=optax.adamw(0.01, weight_decay=0.5))
    plan = make_plan(experiment, jax.devices()[:1])
    before = flatten_dict(plan.initial_meta().params["model"])
    after = flatten_dict(toys.take_steps(experiment, [6])[0].meta.params["model"])
    same = [path for path in before if before[path].tobytes() == after[path].tobytes()]
    assert sorted(same) == [("dense_0", "bias"), ("dense_0", "kernel")]


def test_adapting_only_the_head_by_name_is_anil():
    inner = InnerLoop(0.05, 2, optimizer=lambda rate: optax.adamw(rate, eps=0.1), clip_norm=0.5)
    model = MLP(1, [4])
    learners = distmeta.maml(Network(model, adapted=["head"]), inner), distmeta.anil(model, inner)
    toys.assert_close(*(toys.take_steps(toys.experiment(learner=x), [3]) for x in learners), 1e-5)
    with pytest.raises(InputError, match="no choice of what adapts"):
        distmeta.reptile(Network(model, adapted=["head"]))


class Wrapped(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="head")(MLP(3, [4], name="body")(x))


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    path = tmp_path_factory.mktemp("earlier")
    distmeta.meta_train(toys.experiment(learner=distmeta.maml(MLP(1, [4])), seed=5), path)
    return path


@pytest.mark.slow
def test_a_warm_start_under_a_new_prefix_is_exact_and_reported(earlier, tmp_path):
    learner = distmeta.maml(Network(Wrapped(), frozen=["dense_0"]))
    warm = WarmStart(earlier, rename={"": "body"}, skip=["body/head"])
    run = distmeta.meta_train(toys.experiment(learner=learner, warm_start=warm), tmp_path)
    source = stored.read(earlier).arrays["meta.params.model.dense_0.kernel"]
    np.testing.assert_array_equal(run.meta.params["model"]["body"]["dense_0"]["kernel"], source)
    assert json.loads((tmp_path / "warm_start.json").read_text()) == {
        "loaded": ["body/dense_0/bias", "body/dense_0/kernel"],
        "missing": ["body/head/bias", "body/head/kernel", "head/bias", "head/kernel"],
        "unused": ["body/head/bias", "body/head/kernel"],
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"head/kernel is \[4, 1\] in .* but \[3, 1\] here"),
        ({"only": ["body"]}, "has no body/dense_0/bias"),
        ({"only": ["trunk"]}, "matches no weight"),
        ({"rename": {"trunk": "body"}}, "no name in .* begins so"),
    ],
)
def test_a_warm_start_that_does_not_fit_writes_nothing(options, message, earlier, tmp_path):
    warm = WarmStart(earlier, **options)
    with pytest.raises(InputError, match=message):
        distmeta.meta_train(
            toys.experiment(learner=distmeta.maml(Wrapped()), warm_start=warm), tmp_path
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_pretrained_adaptor_beats_a_random_one_and_resumes_without_its_source(command, tmp_path):
    x, y = samples.waves(np.arange(1, 25), 12)
    np.savez(tmp_path / "bands.npz", x=x, y=y)
    x, y = samples.waves(np.tile([5.5, 8.5], 10), 10, seed=1, length=48)
    np.savez(tmp_path / "new.npz", x=x, y=y > 7, subject=np.arange(10).repeat(20))
    small = samples.overrides(FILTERS=8, TASKS=2, EVAL_EPISODES=50, EVAL_EVERY=None)

    def train(recipe, data, name, *fragments, **macros):
        options = "--data", tmp_path / data, "--workdir", tmp_path / name, *small
        assert command("train", recipe, *options, *fragments, *samples.overrides(**macros))[0] == 0
        return samples.result_of(tmp_path / name)["metrics"]["accuracy"]["mean"]

    train("signal_finetune", "bands.npz", "first", STEPS=300, OUTER_RATE=0.01)
    assert command("export", tmp_path / "first", tmp_path / "adaptor")[0] == 0
    source = str(tmp_path / "adaptor")
    warm = train("signal_transfer", "new.npz", "warm", STEPS=60, WARM_START=source)
    afresh = "-p", "WarmStart.only=None"
    assert warm > 0.1 + train(
        "signal_transfer", "new.npz", "cold", *afresh, STEPS=60, WARM_START=None
    )

    (tmp_path / "adaptor").rename(tmp_path / "moved")
    train("signal_transfer", "new.npz", "warm", STEPS=61, WARM_START=source)
    name = "meta.params.model.adaptor.conv_2.kernel"
    np.testing.assert_array_equal(
        *(stored.read(tmp_path / x).arrays[name] for x in ("warm", "moved"))
    )

    np.savez(tmp_path / "support.npz", x=x[5:15], y=np.where(y[5:15] > 7, "fast", "slow"))
    answers = distmeta.load(tmp_path / "warm").adapt(tmp_path / "support.npz").predict(x[20:])
    assert np.mean((answers["label"] == "fast").to_numpy() == (y[20:] > 7)) > 0.8
