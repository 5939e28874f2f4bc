"""Episodes are the same whether a host builds them, or a device from examples or row numbers."""

import contextlib
import time

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import distmeta
from distmeta import Augmentation, Forms, Sampling
from distmeta.core.addresses import grid
from distmeta.runtime.plan import make_plan
from tests import toys


def on_images(augmentation, channels=3, rotate=False, **changes):
    images = np.random.default_rng(0).integers(256, size=(200, 6, 6, channels), dtype=np.uint8)
    sampling = Sampling(3, 1, 2, augmentation=augmentation)
    data = distmeta.from_arrays(images, np.arange(200) % 25, sampling, rotate=rotate)
    return toys.experiment(learner=distmeta.maml(distmeta.MLP(3, (4,))), data=data, **changes)


@settings(max_examples=5)
@given(st.integers(0, 2), st.booleans(), st.floats(0, 0.9), st.sampled_from([1, 3]), st.booleans())
@example(2, True, 0.9, 3, True)
def test_gathered_and_streamed_episodes_are_the_hosts(shift, flip, jitter, channels, rotate):
    for kept in (False, True):
        pins = {"target": "gpu", "forms": Forms(data_on_device=kept)}
        experiment = on_images(Augmentation(shift, flip, jitter), channels, rotate, **pins)
        plan = make_plan(experiment, jax.devices()[:1])
        block = plan.block(2, steps=3)
        sent = jax.tree.map(lambda x: x[1], block.tasks["train"])
        assert {x.dtype.name for x in sent.rows} == {"int32" if kept else "uint8"}
        found = jax.device_get(jax.jit(plan.feed.build)(sent, block.resident))
        expected = experiment.data.sample(grid(0, "train", np.array([7]), np.arange(5), True))
        jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_only_a_set_that_leaves_room_stays_on_an_accelerator():
    def kept(target, usable_bytes):
        plan = make_plan(on_images(Augmentation(), target=target), jax.devices()[:1], usable_bytes)
        return plan.block(0).resident.examples is not None

    assert [kept("gpu", 10**5), kept("gpu", 5 * 10**4), kept("cpu", 10**9)] == [True, False, False]


@pytest.mark.parametrize("thread_safe", [False, True])
def test_blocks_come_in_order_and_only_a_safe_source_is_shared(thread_safe, monkeypatch):
    inside, crowds = [], []

    def sample(at):
        inside.append(at)
        time.sleep(0.01)
        crowds.append(len(inside))
        inside.pop()
        return toys.vectors().sample(at)

    monkeypatch.setattr("distmeta.runtime.plan.usable_cores", lambda: 4)
    data = distmeta.Source(name="vectors", sample=sample, thread_safe=thread_safe)
    changes = {"learner": toys.two_objectives(), "data": data, "steps": 9000, "target": "gpu"}
    plan = make_plan(toys.experiment(**changes), jax.devices()[:1])
    expected = [plan.block(number).tasks for number in range(3, 9000 // plan.block_steps + 1)]
    with contextlib.closing(plan.blocks(3)) as blocks:
        jax.tree.map(np.testing.assert_array_equal, [block.tasks for block in blocks], expected)
    assert (max(crowds) > 1) == thread_safe
