import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distmeta
from distmeta.core.addresses import grid
from distmeta.runtime.mesh import make_mesh
from distmeta.runtime.plan import make_plan
from distmeta.runtime.slots import Slots
from distmeta.runtime.step import lower_steps
from tests import toys
from tests.toys import assert_close


def conv_experiment(**changes):
    rng = np.random.default_rng(0)
    data = distmeta.from_arrays(
        rng.random((75, 16, 16, 1)), np.arange(75) % 25, distmeta.Sampling(queries=2)
    )
    return toys.experiment(
        learner=distmeta.maml(distmeta.Conv4(5, 4), distmeta.InnerLoop(0.1)), data=data, **changes
    )


def compiled(experiment, devices):
    return lower_steps(make_plan(experiment, toys.first_devices(devices))).compile()


@given(st.integers(1, 8), st.integers(1, 100), st.integers(1, 20))
def test_every_task_gets_a_slot_and_padding_stays_small(devices, tasks, width):
    slots = Slots.fit(make_mesh(jax.devices()[:devices], 1), tasks, width)
    assert slots.indices()[:tasks].tolist() == list(range(tasks))
    assert slots.width <= width
    assert slots.total < tasks + devices * slots.chunks


@pytest.fixture(scope="module")
def task_by_task():
    """The mean loss and gradient of step 0, in a Python loop. `optax.trace` stores the gradient."""
    experiment = conv_experiment(optimizer=optax.trace(0))
    params = make_plan(experiment, jax.devices()[:1]).initial_state().meta.params
    contribute = experiment.learner.objectives["train"].contribute
    one = jax.jit(
        jax.value_and_grad(lambda p, t: contribute(distmeta.Meta(p), (), t, jax.random.key(0))[0])
    )
    tasks = experiment.data.sample(grid(0, "train", np.zeros(1, int), np.arange(5)))
    each = [one(params, distmeta.Episode(*task)) for task in zip(*tasks[:4], strict=True)]
    return jax.tree.map(lambda *x: np.mean(x, 0), *each)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "chunk", "per_task"),
    [(1, 2, 1), (2, 1, 1), (3, 1, 1), (8, 1, 1), (4, 1, 2), (2, 3, 2)],
)
def test_loss_and_gradient_do_not_depend_on_the_mesh(task_by_task, devices, chunk, per_task):
    experiment = conv_experiment(optimizer=optax.trace(0), chunk=chunk, devices_per_task=per_task)
    state, tallies = toys.take_steps(experiment, [1], devices)
    found = tallies["train"].sums["loss"], state.optimizers["train"].trace
    assert_close(found, task_by_task, 2e-4)


def test_memory_does_not_grow_with_the_batch():
    def temporary(tasks):
        learner = distmeta.maml(distmeta.MLP(1, (300, 300)))
        program = compiled(toys.experiment(learner=learner, tasks=tasks, chunk=1), devices=1)
        return program.memory_analysis().temp_size_in_bytes

    assert temporary(64) < 1.05 * temporary(4)


@pytest.mark.slow
def test_memory_falls_as_more_devices_share_a_task():
    def per_device(count):
        experiment = toys.experiment(
            learner=distmeta.maml(distmeta.MLP(1, (1024,) * 3)), tasks=2, devices_per_task=count
        )
        memory = compiled(experiment, devices=2 * count).memory_analysis()
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes

    one, two, four = map(per_device, (1, 2, 4))
    assert two < 0.85 * one
    assert four < 0.85 * two


@pytest.mark.slow
def test_a_step_holds_one_collective():
    text = compiled(conv_experiment(), devices=4).as_text()
    collectives = re.findall(r" (all-\w+|all-to-all|reduce-scatter|collective-\w+)\(", text)
    assert collectives == ["all-reduce"]


def test_objectives_follow_their_choice_stream_count_and_optimizer():
    learner = toys.two_objectives(choose=lambda key, step: step % 2)
    optimizers = {"train": optax.sgd(0.0), "side": optax.sgd(0.1)}
    experiment = toys.experiment(
        learner=learner, data=toys.vectors(), optimizer=optimizers, tasks={"train": 5, "side": 3}
    )
    start, _ = toys.take_steps(experiment, [0], devices=2)
    state, _ = toys.take_steps(experiment, [2], devices=2)

    first = toys.vectors().sample(grid(0, "train", np.array([0]), np.arange(5)))
    second = toys.vectors().sample(grid(0, "side", np.array([1]), np.arange(3)))
    a = start.meta.params["a"]
    b = 1 - 0.1 * np.mean(2 * (second - a) * second, 0)
    assert_close(state.meta, distmeta.Meta({"a": a, "b": b}, first.mean(0)))
    assert len(np.unique(state.carries["train"], axis=0)) == 5


def test_a_non_finite_gradient_changes_nothing_but_the_counters():
    def contribute(meta, carry, task, key):
        return jnp.log(task - 0.1), distmeta.Outcome({"loss": jnp.log(task - 0.1).sum()})

    learner = distmeta.Learner(
        init=lambda key, task: distmeta.Meta(jnp.zeros(2)),
        objectives={"train": distmeta.Objective(contribute)},
        evaluate=None,
    )
    experiment = toys.experiment(
        learner=learner, data=toys.vectors(), optimizer=optax.sgd(1), tasks=3
    )
    state, tallies = toys.take_steps(experiment, [20], devices=2)

    tasks = toys.vectors().sample(grid(0, "train", np.arange(20), np.arange(3))).reshape(20, 3, 2)
    good = tasks[(tasks > 0.1).all((1, 2))]
    assert 0 < state.skipped == 20 - len(good) == 20 - tallies["train"].updates
    assert_close(state.meta.params, -np.log(good - 0.1).mean(1).sum(0))
    assert np.isfinite(tallies["train"].sums["loss"])
