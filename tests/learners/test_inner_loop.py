import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.flatten_util import ravel_pytree

import distmeta
from distmeta import MLP, Conv4, InnerLoop, InputError, Network
from distmeta.gradients.differentiable import differentiable
from distmeta.gradients.unrolled import unroll
from distmeta.learners.few_shot.inner_loop import minibatch
from distmeta.learners.few_shot.problem import FewShotProblem
from tests.learners import tasks
from tests.learners.tasks import KEY, gradient, loss_of, random_meta
from tests.toys import assert_close


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam,
        lambda rate: optax.rmsprop(rate, eps_in_sqrt=False),
        lambda rate: optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(rate, 0.9)),
    ],
    ids=["adam", "rmsprop", "clipped momentum"],
)
def test_any_optimizer_is_differentiated_through_even_behind_a_dead_relu(optimizer):
    with jax.enable_x64():
        learner, task = (
            distmeta.maml(MLP(3, (4,)), InnerLoop(0.05, 3, optimizer=optimizer)),
            tasks.vectors(),
        )
        params = random_meta(learner, task, np.float64).params
        params["model"]["dense_0"]["bias"][0] = -100
        flat, unravel = ravel_pytree(params)
        both = jax.jit(jax.value_and_grad(lambda flat: loss_of(learner, task)(unravel(flat))))
        for direction in np.random.default_rng(2).normal(size=(3, flat.size)):
            above, below = both(flat + 1e-7 * direction)[0], both(flat - 1e-7 * direction)[0]
            assert_close(both(flat)[1] @ direction, (above - below) / 2e-7)


@pytest.mark.parametrize("alias", [optax.adam, optax.adafactor, optax.lion])
def test_making_an_optimizer_differentiable_changes_no_update(alias):
    def last(optimizer, start):
        def loss(x, _):
            return jnp.sum((x * np.arange(2)) ** 2)

        return unroll(loss, start, (), optimizer, 3, finite_at_zero=False).params

    start, optimizer = jnp.array([-1.0, 2.0]), alias(0.1)
    assert_close(last(differentiable(optimizer), start), last(optimizer, start), 1e-7)
    assert np.isfinite(jax.jacrev(last, 1)(differentiable(optimizer), start)).all()
    if alias is optax.adam:
        assert np.isnan(jax.jacrev(last, 1)(optimizer, start)).any()


def test_minibatches_cover_the_support_set_in_shuffled_epochs():
    task = distmeta.Episode(np.arange(12.0), np.arange(12), None, None)
    problem = FewShotProblem(None, task, True, 12, KEY, False, None, frozenset(), {})
    x, y, _ = jax.vmap(lambda i: minibatch(InnerLoop(batch_size=4), problem, i))(np.arange(6))
    np.testing.assert_array_equal(x, y)
    first, second = y.reshape(2, 12).tolist()
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


def test_a_step_sees_only_its_minibatch():
    x, y = np.eye(4, dtype="f"), np.ones((4, 1), "f")
    learner = distmeta.maml(nn.Dense(1, use_bias=False), InnerLoop(0.5, 3, batch_size=1))
    meta = distmeta.Meta({"model": {"kernel": 0 * y}})
    assert sorted(learner.predict(learner.adapt(meta, x, y), x).ravel()) == [0, 1, 1, 1]


@pytest.mark.parametrize(("target", "moved"), [(10.0, 0.25), (0.5, 0.125), (0.0, 0.0)])
def test_only_a_gradient_above_clip_norm_is_shortened(target, moved):
    """Each of the four weights has the gradient `-target / 2`, so the norm is `target`."""
    x, y = np.eye(4, dtype="f"), np.full((4, 1), target, "f")
    learner = distmeta.maml(nn.Dense(1, use_bias=False), InnerLoop(0.5, 1, clip_norm=1.0))
    meta = distmeta.Meta({"model": {"kernel": 0 * y}})
    assert_close(learner.predict(learner.adapt(meta, x, y), x), np.full((4, 1), moved))
    found = gradient(learner, meta, distmeta.Episode(x, y, x, y))
    assert np.isfinite(found["model"]["kernel"]).all()


def temporary_bytes(make, inner, model, task):
    learner = make(Network(model, transductive=True), inner)
    function = loss_of(learner, task)
    function = jax.grad(function) if learner.objectives["train"].returns_loss else function
    compiled = jax.jit(function).lower(random_meta(learner, task).params).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="cuDNN adds workspace of its own")
def test_long_unrolls_fit_in_little_memory():
    task = tasks.images(28, ways=5, queries=5)
    assert temporary_bytes(distmeta.maml, InnerLoop(steps=1000), Conv4(5), task) < 150e6


def test_mixed_mode_keeps_no_activations_and_imaml_no_steps():
    small = {"model": MLP(5, (8, 8)), "task": tasks.vectors(ways=5, shots=20)}
    mixed, reverse = (
        temporary_bytes(distmeta.maml, InnerLoop(steps=100, mode=mode), **small)
        for mode in ("mixed", "reverse")
    )
    fixed = temporary_bytes(distmeta.maml, InnerLoop(steps=1), **small)  # A GPU's scratch space.
    assert mixed - fixed < (reverse - fixed) / 10
    short, long = (temporary_bytes(distmeta.imaml, InnerLoop(steps=n), **small) for n in (5, 1000))
    assert long < short + 8 * 1000  # Each step's number.


def test_recomputing_gives_every_steps_observation():
    def run(store_every):
        def loss(x, target):
            return (x - target) ** 2

        options = {"store_every": store_every, "observe": lambda x, step: (x, step)}
        return unroll(loss, 1.0, lambda x, step: 1.0 * step, optax.sgd(0.1), 8, **options).seen

    assert_close(run(3), run(1))


def test_a_finished_optimizer_brings_its_own_rate():
    task = tasks.values()
    named, finished = InnerLoop(0.1, optimizer=optax.adam), InnerLoop(optimizer=optax.adam(0.1))
    learners = [distmeta.maml(MLP(1, ()), inner) for inner in (named, finished)]
    assert_close(*(gradient(learner, random_meta(learner, task), task) for learner in learners))
    with pytest.raises(InputError, match="already has a rate"):
        InnerLoop(0.1, optimizer=optax.adam(0.1))
