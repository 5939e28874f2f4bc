import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from distmeta.gradients.solvers.ridge import ridge


@pytest.mark.parametrize("rows", [3, 9])
def test_vectorised_ridge_and_its_gradient_need_no_batched_lapack_call(rows):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4, rows, 5)), rng.normal(size=(4, rows, 2))

    def gradient(fit):
        return jax.jit(jax.grad(lambda x: jnp.sin(jax.vmap(fit)(x, y)).sum()))

    ours = gradient(lambda x, y: ridge(x, y, 0.5))
    plain = gradient(lambda x, y: jnp.linalg.inv(x.T @ x + 0.5 * jnp.eye(5)) @ x.T @ y)
    np.testing.assert_allclose(ours(x), plain(x), atol=1e-4)
    if jax.default_backend() == "cpu":  # With a device on every core, such a call would hang.
        calls = re.findall(r"@lapack.* -> \(?tensor<([0-9x]+)xf32", ours.lower(x).as_text())
        assert calls
        assert {shape.count("x") for shape in calls} == {1}
