import jax
import jax.numpy as jnp
import numpy as np
import optax

from distmeta.gradients.mixed_mode import _has_custom_derivative
from distmeta.gradients.unrolled import unroll
from tests.toys import assert_close


def test_gradients_reach_the_inputs_and_the_rate_through_an_optimizer_with_state():
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=3), rng.normal(size=(5, 3)), 0.1

    def loss(params, inputs):
        features, labels = inputs
        return jnp.mean((jnp.tanh(features @ params) - labels) ** 2)

    def outer(arguments, mode):
        params, features, rate = arguments
        inputs, optimizer = (features, jnp.arange(5)), optax.sgd(rate, momentum=0.5)
        return unroll(loss, params, inputs, optimizer, 3, mode=mode)[0].sum()

    assert_close(jax.grad(outer)(arguments, "mixed"), jax.grad(outer)(arguments, "reverse"))


def test_jaxs_own_rules_keep_forward_mode():
    def loss(x):
        return (jax.nn.relu(x) + jax.nn.softplus(x) + jax.nn.elu(x) + jax.nn.logsumexp(x)).sum()

    assert not _has_custom_derivative(jax.make_jaxpr(loss)(jnp.ones(2)).jaxpr)
