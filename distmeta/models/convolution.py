"""A 2-D convolution whose gradients are fast on a CPU.

XLA hands an NHWC convolution to a vectorised library, but the layouts that autodiff picks for the
two gradients fall back to code that is up to 100 times slower. Here each gradient is restated as
an NHWC convolution or a matrix product.
"""

import functools

import jax
import jax.numpy as jnp

from distmeta.models.trilinear import Shape, trilinear

_nhwc = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))

# From this many outputs an image, the kernel gradient takes one image at a time to stay in cache.
_LARGE_IMAGE = 5_000


def convolve(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """Convolves `[n, h, w, c]` with an odd, square `[k, k, c, f]`, padding `k // 2` all round."""
    pad = len(kernel) // 2
    if jax.default_backend() != "cpu":
        return _nhwc(x, kernel, (stride, stride), [(pad, pad)] * 2)
    n, height, width, _ = x.shape
    output = (n, -(-height // stride), -(-width // stride), kernel.shape[3])
    return _convolution.bind(
        x, kernel, result=2, shapes=(x.shape, kernel.shape, output), stride=stride
    )


def _output(x: jax.Array, kernel: jax.Array, shape: Shape, stride: int) -> jax.Array:
    size, _, channels, filters = kernel.shape
    # The library is slow on two or three channels, so those are laid along the width instead.
    folded = channels if channels < 4 else 1
    x = x.reshape(*x.shape[:2], -1, channels // folded)
    kernel = kernel.reshape(size, -1, channels // folded, filters)
    pad = size // 2
    return _nhwc(x, kernel, (stride, stride * folded), [(pad, pad), (pad * folded,) * 2])


def _input_gradient(kernel: jax.Array, dy: jax.Array, shape: Shape, stride: int) -> jax.Array:
    if stride == 1:
        return _output(dy, kernel[::-1, ::-1].swapaxes(2, 3), shape, stride)
    size, _, channels, filters = kernel.shape
    patches = dy.reshape(-1, filters) @ kernel.reshape(-1, filters).T
    patches = patches.reshape(*dy.shape[:3], size, size, channels)
    rows = _overlap_add(jnp.unstack(patches, axis=4), 2, stride)
    return _overlap_add(jnp.unstack(rows, axis=3), 1, stride)[:, : shape[1], : shape[2]]


def _overlap_add(taps: tuple[jax.Array, ...], axis: int, stride: int) -> jax.Array:
    """Adds each kernel tap's values, along one axis, at the input positions that it read."""
    phases = [jnp.zeros_like(taps[0])] * stride
    for position, tap in enumerate(taps):
        shift, phase = divmod(position - len(taps) // 2, stride)
        padding = [(shift, -shift, 0) if i == axis else (0, 0, 0) for i in range(tap.ndim)]
        phases[phase] += jax.lax.pad(tap, jnp.zeros((), tap.dtype), padding)
    return jax.lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)


def _kernel_gradient(x: jax.Array, dy: jax.Array, shape: Shape, stride: int) -> jax.Array:
    n, height, width, channels = x.shape
    _, out_height, out_width, filters = dy.shape
    pad = shape[0] // 2

    def correlate(image: jax.Array, gradient: jax.Array) -> jax.Array:
        # With channels laid along the width and `gradient` as a dilated kernel, the result comes
        # out in the kernel's own layout, and nothing has to be transposed.
        below = (len(gradient) - 1) * stride + pad + 1 - len(image)
        right = (out_width - 1) * stride + pad + 1 - width
        return _nhwc(
            image.reshape(1, -1, width * channels, 1),
            gradient[:, :, None],
            (1, 1),
            [(pad, below), (pad * channels, right * channels)],
            rhs_dilation=(stride, stride * channels),
        ).reshape(shape)

    if out_height * out_width * filters >= _LARGE_IMAGE:
        zero = jnp.zeros(shape, x.dtype)
        return jax.lax.scan(lambda total, pair: (total + correlate(*pair), None), zero, (x, dy))[0]

    # Small images are stacked into one tall one, with zero rows between them as their padding.
    pitch = -(-(height + pad) // stride)

    def stack(images: jax.Array, rows: int) -> jax.Array:
        padding = ((0, 0), (0, rows - images.shape[1]), (0, 0), (0, 0))
        return jax.lax.collapse(jnp.pad(images, padding), 0, 2)

    return correlate(stack(x, pitch * stride), stack(dy, pitch)[: (n - 1) * pitch + out_height])


_convolution = trilinear("convolution", (_input_gradient, _kernel_gradient, _output))
