"""Every form of every target against XLA's own operations, to second order and in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from hypothesis import given, settings
from hypothesis import strategies as st

from distmeta import Network
from distmeta.gradients.unrolled import unroll
from distmeta.kernels import gathers
from distmeta.kernels.convolution import centred, convolve
from distmeta.kernels.geometry import Geometry
from distmeta.kernels.pooling import max_pool
from distmeta.models.architectures.conv_block import ConvBlock, Statistics
from tests.kernels.derivatives import derivatives, normal, path, stock_convolve
from tests.toys import assert_close

pytestmark = pytest.mark.optimised

FORMS = [("cpu", "products"), ("gpu", "products"), ("gpu", "per_task"), ("tpu", "native")]
wide = functools.partial(normal, dtype=np.float64)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def corner_pool(x):
    """JAX has no second derivative of its own max-pool in float64."""
    x = x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2]
    corners = jnp.stack([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)])
    # The gradient of `max` looks for equal values, which optimised code may round differently.
    return jnp.take_along_axis(corners, corners.argmax(0)[None], 0)[0]


@st.composite
def layers(draw):
    def each(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(axes))

    axes = draw(st.integers(1, 3))
    window, dilation = each(1, 8 // axes + 1), each(1, 2)
    padding = tuple(zip(each(0, 2), each(0, 2), strict=True))
    size = np.maximum(1, (np.array(window) - 1) * dilation + 1 - np.sum(padding, 1)) + each(0, 5)
    channels, filters = draw(st.sampled_from([(1, 3), (2, 1), (7, 2), (16, 16)]))
    shapes = (2, *map(int, size), channels), (*window, channels, filters)
    return shapes, Geometry(each(1, 3), padding, dilation)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@settings(max_examples=10)
@given(layer=layers())
@pytest.mark.slow
def test_products_match_the_native_convolution(platform, layer):
    (x, kernel), geometry = layer
    arrays = wide(*x), 0.1 * wide(*kernel)
    with path(platform):
        found = derivatives(functools.partial(convolve, geometry=geometry), *arrays)
    assert_close(found, derivatives(geometry.native, *arrays), 1e-10)


@pytest.mark.parametrize(
    ("size", "window", "filters", "stride", "is_native"),
    [
        ((50,), (33,), 3, 1, False),
        ((3, 61), (2, 41), 2, 2, False),
        ((6, 7), (5, 5), 32, 2, True),
        ((20,), (17,), 40, 1, True),
    ],
)
@pytest.mark.slow
def test_long_windows_match_on_a_cpu(size, window, filters, stride, is_native, monkeypatch):
    monkeypatch.setattr(gathers, "_GROUP_VALUES", 500)
    axes = len(size)
    geometry = Geometry((stride,) * axes, ((2, 5),) * axes, (1,) * axes)
    layer = functools.partial(convolve, geometry=geometry)
    x, kernel = wide(2, 3, *size, 2), 0.1 * wide(2, *window, 2, filters)
    with path("cpu"):
        text = jax.jit(layer).lower(x[0], kernel[0]).as_text()
        assert ("stablehlo.convolution" in text) == is_native
        found = derivatives(layer, x[0], kernel[0]), derivatives(jax.vmap(layer), x, kernel)
    native = geometry.native
    expected = derivatives(native, x[0], kernel[0]), derivatives(jax.vmap(native), x, kernel)
    assert_close(found, expected, 1e-10)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("pool", ["max", "stride"])
@pytest.mark.parametrize("filters", [4, 27])  # With 27, the statistics come from the patches.
def test_a_block_is_a_convolution_then_batch_norm_then_pooling(platform, pool, filters):
    def block(x, kernel, scale, bias):
        params = {"kernel": kernel, "scale": scale, "bias": bias}
        return ConvBlock(filters, pool).apply({"params": params}, x, Statistics(rows=2))

    def stock(x, kernel, scale, bias):
        y = stock_convolve(x, kernel, 1 if pool == "max" else 2)
        y = (y - y[:2].mean((0, 1, 2))) / jnp.sqrt(y[:2].var((0, 1, 2)) + 1e-5) * scale + bias
        return corner_pool(y) if pool == "max" else y

    arrays = 3 + wide(3, 6, 7, 1), wide(3, 3, 1, filters), *wide(2, filters)
    with path(platform):
        assert_close(derivatives(block, *arrays), derivatives(stock, *arrays), 1e-10)


@pytest.mark.parametrize(("platform", "form"), FORMS)
@pytest.mark.parametrize(("axes", "stride"), [((0, 0), 2), ((0, None), 1), ((None, 4), 1)])
@pytest.mark.slow
def test_vectorised_tasks_may_share_the_images_the_kernel_or_neither(platform, form, axes, stride):
    def stepped(layer, x, kernel):
        gradient = jax.grad(lambda kernel: jnp.sin(layer(x, kernel)).mean())(kernel)
        return layer(x, kernel - 0.1 * gradient)

    def fast(x, kernel):
        return max_pool(convolve(x, kernel, centred(3, stride)))

    def stock(x, kernel):
        return corner_pool(stock_convolve(x, kernel, stride))

    x = wide(*(3,) * (axes[0] == 0), 2, 7, 9, 4)
    kernel = 0.2 * wide(*{0: (3, 3, 3, 4, 2), None: (3, 3, 4, 2), 4: (3, 3, 4, 2, 3)}[axes[1]])
    with path(platform, convolution=form):
        found = derivatives(jax.vmap(functools.partial(stepped, fast), axes), x, kernel)
    expected = derivatives(jax.vmap(functools.partial(stepped, stock), axes), x, kernel)
    assert_close(found, expected, 1e-10)


@pytest.mark.parametrize("steps", [1, 3, 12])
@pytest.mark.parametrize(
    ("platform", "written_out"), [("gpu", False), ("gpu", True), ("cpu", True)]
)
@pytest.mark.slow
def test_an_inner_loop_is_the_same_however_it_is_written(steps, platform, written_out):
    def loss(w, x):
        return jnp.cos(x @ w).sum()

    def adapted(w, x):
        end = unroll(
            loss, w, lambda w, i: x + i, optax.sgd(0.01), steps, observe=lambda w, i: w * i
        )
        return end.params + end.seen.sum(0)

    def by_hand(w, x):
        seen = 0
        for i in range(steps):
            w -= 0.01 * jax.grad(loss)(w, x + i)
            seen += w * i
        return w + seen

    arrays = wide(3), 0.1 * wide(2, 3)
    with path(platform, unroll=written_out):
        assert ("scan" in str(jax.make_jaxpr(adapted)(*arrays))) == (steps > (1, 10)[written_out])
        assert_close(derivatives(adapted, *arrays), derivatives(by_hand, *arrays), 1e-10)


def test_a_users_own_layers_have_no_grouped_convolution_and_no_scatter_on_an_accelerator():
    module = nn.Sequential([nn.Conv(4, (3, 3)), lambda x: nn.max_pool(x, (2, 2), (2, 2))])
    x = normal(3, 2, 8, 8, 1)
    variables = jax.vmap(module.init)(jax.random.split(jax.random.key(0), 3), x)

    @jax.vmap
    @jax.grad
    def gradient(variables, x):
        return Network(module).run(variables.get("params", {}), x).sum()

    def slow_operations(**forms):
        with path("gpu", **forms):
            text = jax.jit(gradient).lower(variables, x).as_text()
        return [f"stablehlo.{name}" in text for name in ("convolution", "select_and_scatter")]

    assert slow_operations() == [False, False]
    assert slow_operations(convolution="native", pooling="native") == [True, True]
