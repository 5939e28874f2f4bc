"""The public inner loop, in programs that use nothing else of distmeta."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import distmeta
from tests.toys import assert_close

X = jnp.asarray(np.random.default_rng(0).normal(size=(7, 3)), jnp.float32)


@pytest.mark.parametrize("options", [{}, {"store_every": 3}, {"mode": "reverse"}], ids=str)
def test_the_gradient_reaches_the_start_the_rate_and_all_that_is_closed_over(options):
    def outer(by_hand, start, rate, decay, push, row):
        def loss(w, x):
            return jnp.tanh(x @ w + X[row, 0]) ** 2 + decay * w @ w

        def inputs(w, step):  # As an adversary's, they follow the weights.
            return X[step] + push * jnp.sin(w)

        if not by_hand:
            return distmeta.unroll(loss, start, inputs, optax.sgd(rate), 7, **options).params.sum()
        for step in range(7):
            start -= rate * jax.grad(loss)(start, inputs(start, step))
        return start.sum()

    def gradients(by_hand):
        each = jax.grad(lambda *x: outer(by_hand, *x), range(4))
        return jax.jit(jax.vmap(each, (None,) * 4 + (0,)))(X[0], 0.1, 0.2, 0.5, jnp.arange(2))

    assert_close(gradients(False), gradients(True), 1e-4)


def test_a_thousand_steps_match_the_closed_form_and_keep_few_of_their_weights():
    def last(start):
        run = distmeta.unroll(
            lambda w, x: jnp.sum((w - x) ** 2) / 2, start, 1.0, optax.sgd(1e-3), 1000
        )
        return jnp.sum(run.params**2) / 2

    start, kept = jnp.full(1000, 3.0), 0.999**1000
    compiled = jax.jit(jax.grad(last)).lower(start).compile()
    assert_close(compiled(start), np.full(1000, (1 + 2 * kept) * kept), 1e-4)
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * start.nbytes


@pytest.mark.parametrize(
    ("start", "steps", "message"),
    [(1j, 2, "is complex"), (1.0, -1, "steps must be"), (X[0], 2, "must return one number")],
)
def test_what_would_go_wrong_is_refused(start, steps, message):
    with pytest.raises(distmeta.InputError, match=message):
        distmeta.unroll(lambda w, _: abs(w), start, None, optax.sgd(0.1), steps)
