"""The loop, through the Python interface."""

import dataclasses
import itertools
import os
import signal
import struct

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboardX.proto.event_pb2 import Event

import distmeta
from distmeta import Action, Every, InputError, Preempted, meta_train
from distmeta.core.addresses import grid
from distmeta.core.errors import DistmetaError
from tests import samples, toys


def steps_of(workdir, split):
    return [line["step"] for line in samples.logged(workdir, split)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    return workdir, meta_train(toys.experiment(), workdir)


def test_the_result_is_the_mean_and_interval_of_the_test_episodes(unbroken):
    workdir, run = unbroken
    experiment = toys.experiment()
    tasks = experiment.data.sample(grid(0, "test", np.zeros(1, int), np.arange(7)))
    evaluate = jax.vmap(experiment.learner.evaluate, (None, 0, None))
    mse = evaluate(run.meta, tasks, jax.random.key(0))["mse"]
    expected = [{"mean": x.mean(), "ci95": 1.96 * x.std(ddof=1) / 7**0.5} for x in np.array(mse.T)]
    toys.assert_close(run.result["by_inner_step"]["mse"], expected)
    assert run.result["metrics"]["mse"] == run.result["by_inner_step"]["mse"][-1]
    assert samples.result_of(workdir) == run.result == distmeta.evaluate(experiment, workdir).result


def test_tensorboard_events_hold_the_logged_numbers(unbroken):
    workdir, _ = unbroken
    (path,) = workdir.glob("events.out.tfevents.*")
    data, losses = path.read_bytes(), []
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        losses += [v.simple_value for v in event.summary.value if v.tag == "train/loss"]
    assert losses == pytest.approx([line["loss"] for line in samples.logged(workdir)])


def test_the_checkpoint_is_chosen_on_validation(tmp_path, unbroken):
    scores = itertools.chain([0.0], itertools.cycle([1.0, 3.0, 2.0]))  # The first only tries it.
    learner = dataclasses.replace(toys.experiment().learner, score=lambda means: next(scores))
    result = meta_train(toys.experiment(learner=learner, keep_checkpoints=1), tmp_path).result
    assert (result["step"], samples.saved_steps(tmp_path)) == (8, [8, 12])
    assert result["params_sha256"] == unbroken[1].result["params_sha256"]


@pytest.mark.optimised
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_next_attempt_finishes_the_same(tmp_path, unbroken, number):
    interrupt = Action(lambda step, meta: os.kill(os.getpid(), number), Every(at=[5]))
    with pytest.raises(Preempted, match="step 6"):
        meta_train(toys.experiment(actions=[interrupt]), tmp_path)
    assert samples.saved_steps(tmp_path) == [4, 6]
    result = meta_train(toys.experiment(), tmp_path).result
    assert result["params_sha256"] == unbroken[1].result["params_sha256"]
    assert steps_of(tmp_path, "train") == [2, 4, 6, 8, 10, 12]


def test_a_run_stopped_before_its_first_step_does_not_hold_the_directory(tmp_path, unbroken):
    def interrupting(addresses):
        os.kill(os.getpid(), signal.SIGTERM)
        return distmeta.sinusoid(shots=5).sample(addresses)

    with pytest.raises(Preempted, match="step 0"):
        meta_train(
            toys.experiment(data=distmeta.Source(name="mistake", sample=interrupting)), tmp_path
        )
    assert samples.saved_steps(tmp_path) == [0]
    result = meta_train(toys.experiment(), tmp_path).result
    assert result["params_sha256"] == unbroken[1].result["params_sha256"]


def test_what_a_crash_logged_past_its_checkpoint_is_dropped(tmp_path):
    with pytest.raises(ZeroDivisionError):
        meta_train(toys.experiment(actions=[Action(lambda *_: 1 / 0, Every(at=[7]))]), tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "spl')
    meta_train(toys.experiment(), tmp_path)
    assert steps_of(tmp_path, "train") == [2, 4, 6, 8, 10, 12]
    assert steps_of(tmp_path, "val") == [4, 8, 12]


def test_a_validation_that_is_cut_short_is_redone_with_its_hook(tmp_path):
    def hook(meta, step, means):
        return meta._replace(shared=meta.shared + means["loss"]), step == 8

    def experiment(interrupt):
        def sample(addresses):
            if (
                interrupt and addresses.split == "val" and len(addresses) > 1
            ):  # Not the first check.
                os.kill(os.getpid(), signal.SIGTERM)
            return toys.vectors().sample(addresses)

        data = distmeta.Source(name="vectors", sample=sample)
        return toys.experiment(learner=toys.two_objectives(after_validation=hook), data=data)

    expected = meta_train(experiment(False), tmp_path / "unbroken").result
    with pytest.raises(Preempted, match="step 4"):
        meta_train(experiment(True), tmp_path / "resumed")
    assert steps_of(tmp_path / "resumed", "val") == []
    found = meta_train(experiment(False), tmp_path / "resumed").result
    assert (found["last_step"], found["params_sha256"]) == (8, expected["params_sha256"])

    unhooked = toys.experiment(learner=toys.two_objectives(), data=toys.vectors(), steps=8)
    assert (
        meta_train(unhooked, tmp_path / "plain").result["params_sha256"] != found["params_sha256"]
    )


def test_actions_timed_saves_and_the_profiler_fire(tmp_path):
    seen, later = {}, []
    actions = [
        Action(seen.__setitem__, Every(steps=5, at=[7])),
        Action(lambda step, meta: later.append(step), 6, asynchronous=True),
    ]
    timed = {"checkpoint_every": Every(seconds=0), "keep_checkpoints": 99}
    meta_train(toys.experiment(actions=actions, profile=Every(at=[2]), **timed), tmp_path)
    assert (list(seen), later) == ([0, 5, 7, 10], [0, 6, 12])
    assert (
        seen[0].params["model"]["head"]["bias"] == 0
    ).all()  # A copy, which later steps left alone.
    assert {5, 7, 10} < set(samples.saved_steps(tmp_path))
    assert list(tmp_path.glob("profile/**/*.xplane.pb"))


def test_a_run_of_non_finite_steps_stops_with_advice(tmp_path):
    learner = distmeta.maml(distmeta.MLP(1, (8,)), distmeta.InnerLoop(1e30))
    with pytest.raises(DistmetaError, match=r"3 steps in a row.*INNER_RATE"):
        meta_train(toys.experiment(learner=learner, max_skipped_steps=3), tmp_path)
    assert samples.logged(tmp_path)[0]["skipped_steps"] == 2
    # Nothing was saved, so the directory can be used again with a better rate.
    assert meta_train(toys.experiment(), tmp_path).result["last_step"] == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"learner": distmeta.maml(distmeta.MLP(1, (8,)), distmeta.InnerLoop(0.5))},
            "inner.rate: was None, now 0.5",
        ),
        ({"data": distmeta.sinusoid(shots=6)}, "data.shots: was 5, now 6"),
        ({"steps": 11}, "at step 12 already"),
        ({"optimizer": optax.sgd(0.1)}, "does not fit this model or optimizer"),
    ],
)
def test_another_experiment_is_refused_and_harms_nothing(unbroken, change, message):
    workdir, _ = unbroken
    before = samples.contents(workdir)
    with pytest.raises(InputError, match=message):
        meta_train(toys.experiment(**change), workdir)
    assert samples.contents(workdir) == before


def test_a_second_job_is_refused_while_the_first_runs(tmp_path):
    refusals = []

    def intrude(step, meta):
        with pytest.raises(InputError, match="Another job is running") as refusal:
            meta_train(toys.experiment(), tmp_path)
        refusals.append(refusal)

    meta_train(toys.experiment(actions=[Action(intrude, Every(at=[5]))]), tmp_path)
    assert len(refusals) == 1


def test_somebody_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(InputError, match="not a run directory"):
        meta_train(toys.experiment(), tmp_path)
    assert samples.contents(tmp_path) == {tmp_path / "result.json": b"mine"}


def test_the_stability_score_is_the_mean_of_the_validations_after_the_best(tmp_path):
    scores = jnp.array([0, 3, jnp.nan, 9, 4, 8, 0])
    learner = toys.two_objectives(
        objectives={"train": distmeta.Objective(lambda meta, *_: (1.0, distmeta.Outcome({})))},
        init=lambda key, task: distmeta.Meta(jnp.zeros(())),
        choose=lambda key, step: 0,
        evaluate=lambda meta, task, key: {"accuracy": scores[jnp.int32(-meta.params)]},
    )
    for steps, expected in ((3, [9, 0, 9]), (6, [9, 5, 4])):
        settings = {"optimizer": optax.sgd(1.0), "steps": steps, "eval_every": 1}
        result = distmeta.meta_train(toys.experiment(learner=learner, **settings), tmp_path).result
        assert result["stability"] == dict(
            zip(("best", "deviation", "score"), expected, strict=True)
        )
