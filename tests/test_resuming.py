"""A run goes on only as what it was, whatever a setting's name can show."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import distmeta
from distmeta import InputError, meta_train
from distmeta.report.runs import grouped, read_runs
from tests import samples, toys
from tests.samples import overrides

ACTIVATION = [nn.relu]
SLOPES = [1.0]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="head")(ACTIVATION[0](nn.Dense(8)(x)))


def lines(at):
    x = at.uniform("x", 10, 1).astype(np.float32)
    y = x * at.uniform("slope", 1, 1).astype(np.float32) * (SLOPES[0] if at.split == "test" else 1)
    return distmeta.Episode(x[:, :5], y[:, :5], x[:, 5:], y[:, 5:])


def experiment(**changes):
    own = {"learner": distmeta.maml(Net()), "data": distmeta.Source(name="lines", sample=lines)}
    return toys.experiment(**own | changes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    meta_train(experiment(), workdir)
    return workdir


@pytest.fixture
def edit():
    def edit(activation=nn.relu, slope=1.0):
        ACTIVATION[0], SLOPES[0] = activation, slope

    yield edit
    edit()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "changes", "part"),
    [
        ({}, {"optimizer": optax.adam(1.01e-2)}, "optimizer,"),
        ({}, {"optimizer": optax.adam(1e-2, b1=0.5)}, "optimizer,"),
        ({}, {"optimizer": optax.adam(2e-2), "steps": 20}, "optimizer,"),
        ({"activation": nn.leaky_relu}, {}, "training,"),
        ({"slope": 1.01}, {}, "data, test"),
    ],
)
def test_a_change_that_no_setting_shows_is_refused(finished, edit, code, changes, part):
    before = samples.contents(finished)
    edit(**code)
    with pytest.raises(InputError, match=f"(?s)continue_from.*{part}"):
        meta_train(experiment(**changes), finished)
    assert samples.contents(finished) == before


def test_a_schedule_that_differs_only_later_is_refused_unless_the_length_does_too(tmp_path):
    def cosine(steps, length):
        return toys.experiment(
            optimizer=optax.sgd(optax.cosine_decay_schedule(0.01, length)), steps=steps
        )

    meta_train(cosine(8, 8), tmp_path)
    with pytest.raises(InputError, match="optimizer later on"):
        meta_train(cosine(8, 16), tmp_path)
    assert meta_train(cosine(16, 16), tmp_path).result["last_step"] == 16


def test_other_versions_chunks_and_spellings_of_the_code_resume(edit, tmp_path):
    meta_train(experiment(steps=4), tmp_path)
    attempt = json.loads((tmp_path / "attempts.jsonl").read_text())
    attempt["versions"]["jax"] = "0.1"
    (tmp_path / "attempts.jsonl").write_text(json.dumps(attempt) + "\n")
    edit(lambda x: (x + abs(x)) / 2)
    assert meta_train(experiment(steps=8, devices_per_task=2), tmp_path).result["last_step"] == 8


@pytest.mark.slow
def test_a_version_of_jax_with_other_random_numbers_resumes(tmp_path):
    with jax.threefry_partitionable(False):
        meta_train(experiment(steps=4), tmp_path)
    attempt = json.loads((tmp_path / "attempts.jsonl").read_text())
    attempt["versions"]["jax"] = "0.1"
    (tmp_path / "attempts.jsonl").write_text(json.dumps(attempt) + "\n")
    assert meta_train(experiment(steps=8), tmp_path).result["last_step"] == 8


def test_old_weights_are_not_scored_or_served_by_another_model(finished, edit):
    edit(nn.tanh)
    with pytest.raises(InputError, match="computes something other"):
        distmeta.evaluate(experiment(), finished)
    with pytest.raises(InputError, match="computes something other"):
        distmeta.load(finished, distmeta.maml(Net()))


def test_an_edit_that_shows_only_at_trained_weights_is_refused(edit, tmp_path):
    def steep():
        def sample(at):
            task = lines(at)
            return task._replace(support_y=900 * task.support_x, query_y=900 * task.query_x)

        learner = distmeta.maml(Net(), distmeta.InnerLoop(steps=0))
        data = distmeta.Source(name="steep", sample=sample)
        return experiment(learner=learner, data=data, optimizer=optax.adam(1.0))

    meta_train(steep(), tmp_path)
    edit(nn.relu6)
    with pytest.raises(InputError, match="validation loss"):
        meta_train(steep(), tmp_path)
    with pytest.raises(InputError, match="computes something other"):
        distmeta.evaluate(steep(), tmp_path)


@pytest.mark.slow
def test_a_run_continues_elsewhere_after_a_fix_and_stays_as_it_was(finished, edit, tmp_path):
    before = samples.contents(finished)
    whole = meta_train(experiment(steps=16), tmp_path / "whole").result
    continued = meta_train(experiment(steps=16), tmp_path / "same", continue_from=finished).result
    assert continued["params_sha256"] == whole["params_sha256"]
    edit(nn.tanh)
    for _ in range(2):  # The second time, it has a checkpoint of its own.
        fixed = meta_train(experiment(steps=16), tmp_path / "fixed", continue_from=finished).result
    assert fixed["params_sha256"] != whole["params_sha256"]
    assert [line["step"] for line in samples.logged(tmp_path / "fixed")] == [14, 16]
    assert samples.contents(finished) == before
    with pytest.raises(InputError, match="nothing to continue"):
        meta_train(experiment(), tmp_path / "new", continue_from=tmp_path / "none")


def test_only_runs_that_compute_the_same_are_pooled_as_seeds(finished, tmp_path):
    meta_train(experiment(seed=1), tmp_path / "seed")
    meta_train(experiment(seed=2, optimizer=optax.adam(1e-6)), tmp_path / "rate")
    runs = read_runs([str(finished), str(tmp_path / "seed"), str(tmp_path / "rate")])
    assert [[run.seed for run in group] for group in grouped(runs)] == [["0", "1"], ["2"]]


@pytest.mark.slow
def test_a_new_length_stretches_the_schedule_and_the_config_still_repeats(command, tmp_path):
    def train(name, *options, recipe="sinusoid_maml"):
        return command("train", recipe, "--workdir", tmp_path / name, *options)[0]

    short = overrides(TASKS=3, LOG_EVERY=1, EVAL_EPISODES=4, OUTER_RATE=0.01)
    for steps in (4, 8, 8, 12):
        assert train("run", *short, *overrides(STEPS=steps)) == 0
    rates = [line["learning_rate"] for line in samples.logged(tmp_path / "run")]
    lengths = np.repeat([4, 8, 12], 4)
    expected = 0.01 * (0.01 + 0.99 * (1 + np.cos(np.pi * np.arange(12) / lengths)) / 2)
    np.testing.assert_allclose(rates, expected, rtol=1e-4)

    config = tmp_path / "run/config.gin"
    assert "EARLIER_STEPS = [(4, 4), (8, 8)]\n" in config.read_text()
    assert (train("again", recipe=config), train("run", recipe=config)) == (0, 0)
    first, second = (
        samples.result_of(tmp_path / x) | {"train_seconds": 0} for x in ("run", "again")
    )
    assert first == second
    assert (tmp_path / "again/config.gin").read_text() == config.read_text()


def test_a_length_typed_by_mistake_keeps_the_result_and_can_be_lowered(tmp_path):
    result = meta_train(toys.experiment(), tmp_path).result
    crash = distmeta.Action(lambda *_: 1 / 0, distmeta.Every(at=[17]))
    with pytest.raises(ZeroDivisionError):
        meta_train(toys.experiment(steps=10**6, actions=[crash]), tmp_path)
    assert samples.result_of(tmp_path) == result
    assert read_runs([str(tmp_path)])[0].is_extended
    with pytest.raises(InputError, match="at step 16 already"):
        meta_train(toys.experiment(steps=15), tmp_path)
    assert meta_train(toys.experiment(steps=16), tmp_path).result["last_step"] == 16
