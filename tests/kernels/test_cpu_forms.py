"""The CPU's own forms against XLA's, to second order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from distmeta import Network
from distmeta.kernels import convolution, gathers, winograd
from distmeta.kernels.dense import product
from distmeta.kernels.pooling import max_pool
from distmeta.models.architectures.conv1d import Adaptor
from tests.kernels.derivatives import derivatives, normal, path, stock_convolve, stock_pool
from tests.toys import assert_close

pytestmark = pytest.mark.optimised

convolve = functools.partial(convolution.convolve, geometry=convolution.centred(3))


@pytest.fixture(autouse=True)
def cpu_path():
    with path("cpu"):
        yield


@pytest.mark.parametrize("side", [2, 3, 4, 5, 6])
def test_each_size_of_tile_matches_to_rounding(side, monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda *sizes: side)
    arrays = normal(2, 13, 7, 8), 0.1 * normal(3, 3, 8, 5)
    assert "mix" in str(jax.make_jaxpr(convolve)(*arrays))
    found = derivatives(convolve, *arrays)
    with jax.enable_x64():
        wide = [x.astype(float) for x in arrays]
        exact = derivatives(functools.partial(stock_convolve, stride=1), *wide)
        assert_close(derivatives(convolve, *wide), exact, 1e-11)
    for x, y in zip(jax.tree.leaves(found), map(np.array, jax.tree.leaves(exact)), strict=True):
        assert np.linalg.norm(x - y) < 2e-5 * np.linalg.norm(y)


@pytest.mark.parametrize(("channels", "tiled"), [(1, False), (16, True)])
def test_images_in_groups_give_the_same(channels, tiled, monkeypatch):
    def layer(x, kernel):
        pooled, squares = convolve(x, kernel, then=lambda y: (max_pool(y), (y**2).mean((1, 2))))
        return pooled * squares.mean(0)

    def stock(x, kernel):
        y = stock_convolve(x, kernel, 1)
        return stock_pool(y) * (y**2).mean((0, 1, 2))

    monkeypatch.setattr(gathers, "_GROUP_VALUES", 30_000 if tiled else 8_000)
    monkeypatch.setattr(winograd, "best_tile", lambda *sizes: 4 if tiled else None)
    arrays = normal(11, 12, 12, channels), 0.1 * normal(3, 3, channels, 16)
    program = str(jax.make_jaxpr(layer)(*arrays))
    assert ("scan" in program, program.count(" mix[")) == (True, 4 if tiled else 1)
    assert_close(derivatives(layer, *arrays), derivatives(stock, *arrays), 3e-4)


class Stock(nn.Module):
    conv: dict
    pool: tuple = ()

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, **self.conv)(x)
        return nn.max_pool(x, *self.pool) if self.pool else x


@pytest.mark.parametrize(
    ("size", "conv", "pool", "slow"),
    [
        ((12, 11), {"kernel_size": (3, 3)}, ((2, 2), (2, 2)), None),
        ((12, 12), {"kernel_size": (3, 3), "padding": "VALID"}, ((2, 2), (2, 2), "SAME"), None),
        ((11, 12), {"kernel_size": (3, 3), "padding": ((2, 0), (0, 3))}, (), None),
        ((6, 7), {"kernel_size": (3, 3), "strides": 2}, (), None),
        ((7, 6), {"kernel_size": (2, 4), "strides": (1, 3), "kernel_dilation": (2, 1)}, (), None),
        ((5, 5), {"kernel_size": (3, 3), "padding": "CIRCULAR"}, (), None),
        ((9,), {"kernel_size": 4, "padding": "CAUSAL", "kernel_dilation": 2}, (), None),
        ((3, 4, 5), {"kernel_size": (3, 1, 2)}, (), None),
        ((5, 5), {"kernel_size": (1, 1)}, ((2, 2), (2, 2), "SAME"), "reduce_window"),
        ((5, 5), {"kernel_size": (1, 1)}, ((2, 2),), "reduce_window"),
        ((5, 5), {"kernel_size": (3, 3), "feature_group_count": 2}, (), "conv_general"),
        ((5, 5), {"kernel_size": (3, 3), "input_dilation": 2, "padding": 1}, (), "conv_general"),
        ((5, 5), {"kernel_size": (3, 3), "padding": -1}, (), "conv_general"),
    ],
)
def test_flaxs_own_layers_get_the_fast_forms_where_those_apply(size, conv, pool, slow):
    module, x = Stock(conv, pool), normal(3, *size, 16)
    variables = module.init(jax.random.key(0), x)

    def intercepted(variables, x):
        return Network(module).run(variables.get("params", {}), x)

    program = str(jax.make_jaxpr(intercepted)(variables, x))
    assert {name for name in ("conv_general", "reduce_window") if name in program} == {slow} - {
        None
    }
    assert_close(
        derivatives(intercepted, variables, x), derivatives(module.apply, variables, x), 3e-4
    )
    assert "conv_general" in str(jax.make_jaxpr(module.apply)(variables, x))
    assert "select[" not in str(jax.make_jaxpr(module.apply)(variables, x))


@pytest.mark.parametrize("shape", [(2, 4, 4, 3), (1, 7, 5, 2), (3, 2, 3, 1)])
def test_pooling_matches_the_stock_one(shape):
    assert_close(derivatives(max_pool, normal(*shape)), derivatives(stock_pool, normal(*shape)))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("shapes", [[(3, 5), (5, 2)], [(20, 2), (2, 5)], [(20, 9), (9, 2)]])
def test_the_dense_product_matches_the_stock_one_through_an_inner_step(axes, shapes):
    def stepped(multiply, x, kernel):
        gradient = jax.grad(lambda kernel: jnp.sin(multiply(x, kernel)).sum())(kernel)
        return multiply(x, kernel - 0.1 * gradient)

    x, kernel = (
        0.5 * normal(*(4,) * (axis == 0), *shape) for axis, shape in zip(axes, shapes, strict=True)
    )
    fast, stock = (jax.vmap(functools.partial(stepped, f), axes) for f in (product, jnp.matmul))
    assert_close(derivatives(fast, x, kernel), derivatives(stock, x, kernel), 1e-4)


def test_pooling_hides_no_nan():
    x = np.where(np.eye(4), np.nan, np.arange(4.0)).reshape(4, 2, 2, 1)
    assert np.isnan(max_pool(x)).all()


def test_a_tie_sends_the_gradient_to_one_pixel():
    gradient = jax.grad(lambda x: max_pool(x).sum())(jnp.ones((1, 2, 2, 1)))
    assert gradient.ravel().tolist() == [1, 0, 0, 0]


def test_the_signal_adaptor_is_three_stock_convolutions():
    x = jax.random.normal(jax.random.key(0), (2, 21, 3))
    found, variables = Adaptor(4).init_with_output(jax.random.key(1), x, None)
    for i, size in enumerate((7, 5, 3)):
        layer = variables["params"][f"conv_{i}"]
        params = {**layer, "kernel": layer["kernel"].reshape(size, -1, 4 << i)}
        x = nn.elu(nn.max_pool(nn.Conv(4 << i, (size,)).apply({"params": params}, x), (2,), (2,)))
    np.testing.assert_allclose(found, x.mean(1), atol=1e-5)
