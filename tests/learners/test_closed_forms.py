"""Meta-gradients on linear regression, where the support loss is a quadratic with Hessian A."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import distmeta
from distmeta import InnerLoop, Meta, Network
from distmeta.gradients.implicit import implicit_gradient
from distmeta.learners.few_shot.maml_plus_plus import step_weights
from tests.learners.tasks import KEY, contribution, first_meta, gradient, values
from tests.toys import assert_close

TASK = values()
X, Y, QUERY_X, QUERY_Y = (array.astype(float) for array in TASK[:4])
A, OPTIMUM, EYE = 2 * X.T @ X / len(X), np.linalg.lstsq(X, Y)[0], np.eye(3)
THETA = np.array([[0.3], [-1.2], [0.7]])
LINEAR = nn.Dense(1, use_bias=False)
WEIGHTS = {"model": {"kernel": THETA.astype("f")}}


def contraction(steps, rate=0.1):
    return np.linalg.matrix_power(EYE - rate * A, steps)


def adapted(steps):
    return OPTIMUM + contraction(steps) @ (THETA - OPTIMUM)


def query_gradient(phi):
    return 2 * QUERY_X.T @ (QUERY_X @ phi - QUERY_Y) / len(QUERY_X)


def kernel_gradient(learner, shared=(), **others):
    return gradient(learner, Meta(WEIGHTS | others, shared), TASK)["model"]["kernel"]


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (0, {}),
        (1, {}),
        (4, {}),
        (4, {"mode": "reverse"}),
        (7, {"store_every": 3}),
        (6, {"store_every": 2, "mode": "reverse"}),
        (110, {}),
    ],
)
def test_maml(steps, options):
    found = kernel_gradient(
        distmeta.maml(LINEAR, InnerLoop(0.1 if steps < 99 else 0.002, steps, **options))
    )
    p = contraction(steps, 0.1 if steps < 99 else 0.002)
    assert_close(found, p @ query_gradient(OPTIMUM + p @ (THETA - OPTIMUM)))


def test_first_order_maml():
    found = kernel_gradient(distmeta.fomaml(LINEAR, InnerLoop(0.1, 4)))
    assert_close(found, query_gradient(adapted(4)))


def test_anil_with_the_whole_model_as_its_head_is_maml():
    found = kernel_gradient(distmeta.anil(Network(LINEAR, head=""), InnerLoop(0.1, 4)))
    assert_close(found, contraction(4) @ query_gradient(adapted(4)))


def test_meta_sgd_starts_as_maml_and_has_the_gradient_of_its_rates():
    learner = distmeta.meta_sgd(LINEAR, InnerLoop(0.1))
    found = gradient(learner, Meta(first_meta(learner, TASK).params | WEIGHTS), TASK)
    assert_close(found["model"]["kernel"], contraction(1) @ query_gradient(adapted(1)))
    assert_close(found["rates"]["kernel"], -A @ (THETA - OPTIMUM) * query_gradient(adapted(1)))


def test_reptile():
    learner = distmeta.reptile(LINEAR, InnerLoop(0.1, 4))
    found = kernel_gradient(learner, first_meta(learner, TASK).shared)
    assert_close(found, (EYE - contraction(4)) @ (THETA - OPTIMUM))


@pytest.mark.parametrize("keep", [True, False])
def test_reptile_starts_from_the_moments_that_earlier_tasks_left(keep):
    optimizer = optax.adam(0.1, b1=0, b2=0.9)
    learner = distmeta.reptile(LINEAR, InnerLoop(steps=2, optimizer=optimizer), keep_moments=keep)
    shared = first_meta(learner, TASK).shared
    _, outcome = contribution(learner, Meta(WEIGHTS, shared), TASK)
    averaged = jax.tree.map(lambda x: x.astype(float), outcome.statistics)
    shared = learner.objectives["train"].update_shared(shared, averaged)

    def adam(moment, done):
        phi = THETA
        for count in (done + 1, done + 2):
            g = A @ (phi - OPTIMUM)
            moment = 0.9 * moment + 0.1 * g**2
            phi = phi - 0.1 * g / np.sqrt(moment / (1 - 0.9**count))
        return phi, moment

    phi, moment = adam(0, 0)
    assert_close(kernel_gradient(learner, shared), THETA - (adam(moment, 2)[0] if keep else phi))


@pytest.mark.parametrize("damping", [0.0, 0.5])
def test_imaml(damping):
    learner = distmeta.imaml(LINEAR, InnerLoop(0.1, 150), strength=2.0, cg_steps=3, damping=damping)
    minimum = np.linalg.solve(A + 2 * EYE, A @ OPTIMUM + 2 * THETA)
    expected = np.linalg.solve((1 + damping) * EYE + A / 2, query_gradient(minimum))
    assert_close(kernel_gradient(learner), expected, 1e-4)


@pytest.mark.parametrize(
    ("diagonal", "steps", "expected"),
    [
        ((4, 1), 1, (0.4, 0.4)),  # One step of steepest descent.
        ((4, 1), 2, (0.25, 1)),
        ((5, -1), 9, (0.5, 0.5)),  # The second direction has negative curvature.
        ((1, -3), 9, (1, 1)),  # So has the first.
    ],
)
def test_conjugate_gradients_stop_where_curvature_is_not_positive(diagonal, steps, expected):
    def loss(x):
        return (jnp.array(diagonal) - 1) @ x**2 / 2

    found = implicit_gradient(loss, jnp.zeros(2), jnp.ones(2), 1.0, 0.0, steps)
    assert_close(found, np.array(expected))


def test_maml_plus_plus_in_each_phase():
    learner = distmeta.maml_plus_plus(
        LINEAR, InnerLoop(0.1, 3), multi_step_until=10, first_order_until=4
    )
    params = first_meta(learner, TASK).params | WEIGHTS
    contribute = jax.jit(learner.objectives["train"].contribute)
    first_order = [query_gradient(adapted(k)) for k in (1, 2, 3)]
    exact = [contraction(k) @ query_gradient(adapted(k)) for k in (1, 2, 3)]
    for step, terms, weights in (
        (0, first_order, (1 / 3, 1 / 3, 1 / 3)),
        (3, first_order, (0.7 / 3, 0.7 / 3, 1.6 / 3)),
        (4, exact, (0.2, 0.2, 0.6)),
        (10, exact, (0, 0, 1)),
    ):
        found, _ = contribute(Meta(params, np.int32(step)), (), TASK, KEY)
        assert_close(found["model"]["kernel"], np.tensordot(weights, terms, 1))
    by_rate = [
        -(A @ (adapted(k) - OPTIMUM)).T @ contraction(2 - k) @ first_order[2] for k in range(3)
    ]
    assert_close(found["rates"]["kernel"], np.ravel(by_rate))
    assert_close(step_weights(3, 0.99), np.array([0.01, 0.01, 0.98]))


def test_maml_plus_plus_reuses_its_last_rate_beyond_the_trained_steps():
    learner = distmeta.maml_plus_plus(LINEAR, InnerLoop(steps=2, eval_steps=4))
    meta = Meta({**WEIGHTS, "norms": {}, "rates": {"kernel": np.float32([0.2, 0.1])}})
    phi = OPTIMUM + contraction(3) @ contraction(1, 0.2) @ (THETA - OPTIMUM)
    assert_close(learner.predict(learner.adapt(meta, X, Y), QUERY_X), QUERY_X @ phi)


def test_finetune_regresses_on_all_examples_and_adapts_only_in_evaluation():
    learner = distmeta.finetune(LINEAR, InnerLoop(0.1, 4))
    pooled = (6 * A @ (THETA - OPTIMUM) + 4 * query_gradient(THETA)) / 10
    assert_close(kernel_gradient(learner), pooled)
    assert_close(learner.predict(learner.adapt(Meta(WEIGHTS), X, Y), QUERY_X), QUERY_X @ adapted(4))


def test_a_users_adaptation_function_is_differentiated_through():
    def newton_halfway(weights, apply, loss, x, y):
        def of_kernel(kernel):
            return loss(apply({"kernel": kernel}, x), y)

        kernel = weights["kernel"]
        hessian = jax.hessian(of_kernel)(kernel).reshape(3, 3)
        return {"kernel": kernel - jnp.linalg.solve(hessian, jax.grad(of_kernel)(kernel)) / 2}

    learner = distmeta.maml(LINEAR, newton_halfway)
    assert_close(kernel_gradient(learner), query_gradient((THETA + OPTIMUM) / 2) / 2)
    curve = jax.jit(learner.evaluate)(Meta(WEIGHTS), TASK, KEY)["mse"]
    errors = [np.mean((QUERY_X @ phi - QUERY_Y) ** 2) for phi in (THETA, (THETA + OPTIMUM) / 2)]
    assert_close(curve, np.array(errors))
