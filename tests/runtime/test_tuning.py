"""The choice of forms on an accelerator's path. Most times are scripted, so no clock decides."""

import json
import os
import signal

import jax
import numpy as np
import pytest

import distmeta
from distmeta import Forms
from distmeta.runtime import fitting, tuning
from distmeta.runtime.plan import make_plan
from tests import samples, toys


def experiment(**changes):
    images = np.random.default_rng(0).integers(256, size=(75, 5, 5, 1), dtype=np.uint8)
    data = distmeta.from_arrays(images, np.arange(75) % 25, distmeta.Sampling(2, 1, 1))
    learner = distmeta.maml(toys.OneConvolution(), distmeta.InnerLoop(0.1, steps=2))
    settings = {"learner": learner, "data": data, "target": "gpu", "tasks": 2 * jax.device_count()}
    return toys.experiment(**settings | {"eval_every": None} | changes)


def topologies(folder):
    lines = (folder / "attempts.jsonl").read_text().splitlines()
    return [json.loads(line)["topology"] for line in lines]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTMETA_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def timed(monkeypatch):
    """The plans that get timed. Native convolutions are quickest, and narrow chunks."""
    plans = []

    def seconds(step, record=None):
        plans.append(step.plan)
        return step.plan.width * (1 if step.plan.target.forms.convolution == "native" else 2)

    monkeypatch.setattr(tuning, "seconds_a_step", seconds)
    return plans


@pytest.mark.slow
def test_the_quickest_is_chosen_recorded_and_reused_at_other_rates(tmp_path, timed):
    distmeta.meta_train(experiment(), tmp_path / "first")
    (first,) = topologies(tmp_path / "first")
    assert (first["forms"]["convolution"], first["chunk"]) == ("native", {"train": 1})
    forms = [plan.target.forms for plan in timed]
    assert any(each | Forms("native", "native", True) == each for each in forms)

    timed.clear()
    learner = distmeta.maml(toys.OneConvolution(), distmeta.InnerLoop(0.3, steps=2))
    distmeta.meta_train(experiment(learner=learner, seed=1), tmp_path / "second")
    assert (timed, topologies(tmp_path / "second")) == ([], [first])

    (entry,) = tmp_path.glob("cache/forms/*")
    entry.write_text(entry.read_text()[:20])
    distmeta.meta_train(experiment(), tmp_path / "third")
    assert (bool(timed), topologies(tmp_path / "third")) == (True, [first])


def test_pins_hold_and_a_form_that_fails_is_left_out(tmp_path, timed, monkeypatch, caplog):
    def compiled(plan, *arguments, real=fitting.compiled):
        if plan.target.forms.convolution == "products":
            raise jax.errors.JaxRuntimeError("INTERNAL: no tiling")
        return real(plan, *arguments)

    monkeypatch.setattr(fitting, "compiled", compiled)
    distmeta.meta_train(
        experiment(forms=Forms(pooling="selection", unroll=False), chunk=2), tmp_path / "a"
    )
    held = {(p.target.forms.pooling, p.target.forms.unroll, p.width) for p in timed}
    assert (held, "no tiling" in caplog.text) == ({("selection", False, 2)}, True)


@pytest.mark.optimised
def test_a_stopped_run_resumes_with_its_own_choice_to_the_same_bits(tmp_path, monkeypatch):
    def stop(step, meta):
        os.kill(os.getpid(), signal.SIGTERM)

    repeatable = {"forms": Forms(unroll=False, pooling="selection", repeatable=True), "chunk": 2}
    distmeta.meta_train(experiment(**repeatable), tmp_path / "whole")
    actions = [distmeta.Action(stop, distmeta.Every(steps=5))]
    with pytest.raises(distmeta.Preempted):
        distmeta.meta_train(experiment(**repeatable, actions=actions), tmp_path / "cut")
    monkeypatch.setenv("DISTMETA_CACHE", str(tmp_path / "another machine's"))
    monkeypatch.delattr(tuning, "seconds_a_step")
    distmeta.meta_train(experiment(**repeatable), tmp_path / "cut")
    assert topologies(tmp_path / "cut") == 2 * topologies(tmp_path / "whole")
    np.testing.assert_equal(*(samples.last_state(tmp_path / name) for name in ("cut", "whole")))


def test_chunks_narrow_until_their_activations_fit():
    learner = distmeta.maml(distmeta.MLP(1, (64, 64)))
    changes = {"learner": learner, "data": distmeta.sinusoid(1000, 1000), "target": "gpu"}

    def fitted(usable_bytes, **more):
        job = toys.experiment(**changes, tasks=32, **more)
        return fitting.first_that_fits(make_plan(job, jax.devices()[:1], usable_bytes))

    whole = fitted(10**12)
    narrow = fitted(whole.needed // 2)
    assert (whole.plan.width, narrow.fits, 1 < narrow.plan.width < 16) == (32, True, True)
    with pytest.raises(distmeta.InputError, match=r"Lower Experiment\.chunk"):
        raise fitting.too_large(fitted(whole.needed // 2, chunk=32))
