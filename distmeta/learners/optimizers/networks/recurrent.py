"""Optimizers that run one small LSTM on every coordinate, each with a state of its own."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from distmeta.core import target
from distmeta.core.checks import Count, Positive
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree, by_path
from distmeta.learners.optimizers.networks import lstm_layers
from distmeta.learners.optimizers.networks.network import OptimizerNetwork, Seen, dense, new_layer

# So many coordinates' activations stay in a core's cache. It is a part of the state's shape.
_BLOCK = 400
_DECAY = 0.95  # Of RNNprop's moments.


def log_sign(gradient: jax.Array, k: float) -> jax.Array:
    """The size of large values and the sign of all, stacked: `[n, ...]` gives `[2 n, ...]`."""
    size = jnp.log(abs(gradient) + jnp.finfo(jnp.float32).eps) / k
    return jnp.concatenate([jnp.maximum(size, -1), jnp.clip(math.exp(k) * gradient, -1, 1)])


@dataclasses.dataclass(frozen=True)
class LSTM(OptimizerNetwork):
    """The optimizer of Andrychowicz et al. (2016).

    Attributes:
      scale: Multiplies its output.
      log_sign: The k of the log-sign input. None feeds it the raw gradient.
      kernel: The height and width of convolution kernels. It then takes only those, and steps all
        the taps from one channel to another together.
    """

    hidden: Sequence[Count] = (20, 20)
    scale: Positive = 0.1
    log_sign: Positive | None = 5.0
    kernel: Sequence[Count] = ()

    def init(self, key: jax.Array) -> PyTree:
        taps = math.prod(self.kernel)
        inputs = taps * (2 if self.log_sign else 1)
        return _quiet(lstm_layers.new_layers(key, inputs, self.hidden, taps))

    def start(self, params: PyTree) -> PyTree:
        kernel = tuple(self.kernel)
        for path, x in by_path(params).items():
            if kernel and x.shape[:-2] != kernel:
                raise InputError(
                    f"LSTM.kernel is {kernel}, but {'/'.join(path)} is {list(x.shape)}. Use Groups "
                    "to give this network the convolution kernels alone."
                )
        blocks, width = _layout(params, math.prod(kernel))
        return lstm_layers.blank(self.hidden, width, blocks)

    def update(self, weights: PyTree, state: PyTree, seen: Seen) -> tuple[PyTree, PyTree]:
        matrices = lstm_layers.fused(weights, len(self.hidden))

        def block(gradient: jax.Array, memories: PyTree) -> tuple[jax.Array, PyTree]:
            x = log_sign(gradient, self.log_sign) if self.log_sign else gradient
            x, memories = lstm_layers.step(matrices, x, memories)
            return self.scale * dense(weights["head"], x), memories

        return _by_blocks(block, seen.gradient, state, math.prod(self.kernel))


@dataclasses.dataclass(frozen=True)
class RNNprop(OptimizerNetwork):
    """The optimizer of Lv, Jiang and Li (2017). It cannot tell a loss from a multiple of it.

    Attributes:
      scale: The largest step.
    """

    hidden: Sequence[Count] = (20, 20)
    scale: Positive = 0.1
    embedding: Count = 20

    def init(self, key: jax.Array) -> PyTree:
        first, rest = jax.random.split(key)
        layers = _quiet(lstm_layers.new_layers(rest, self.embedding, self.hidden, 1))
        return layers | {"embedding": new_layer(first, 2, self.embedding)}

    def start(self, params: PyTree) -> PyTree:
        blocks, width = _layout(params, 1)
        return jnp.zeros((blocks, 2, width)), lstm_layers.blank(self.hidden, width, blocks)

    def update(self, weights: PyTree, state: PyTree, seen: Seen) -> tuple[PyTree, PyTree]:
        matrices = lstm_layers.fused(weights, len(self.hidden))

        def block(gradient: jax.Array, state: PyTree) -> tuple[jax.Array, PyTree]:
            x, moments = normalised(gradient, state[0], seen.step)
            x = jax.nn.elu(dense(weights["embedding"], x))
            x, memories = lstm_layers.step(matrices, x, state[1])
            return -self.scale * jnp.tanh(dense(weights["head"], x)), (moments, memories)

        return _by_blocks(block, seen.gradient, state, 1)


def normalised(
    gradient: jax.Array, moments: jax.Array, step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """RMSProp's and Adam's directions for a `[1, n]` gradient, and the next moments: `[2, n]`."""
    moments = _DECAY * moments + (1 - _DECAY) * jnp.concatenate([gradient, gradient**2])
    mean, square = jnp.split(moments / (1 - _DECAY ** (step + 1)), 2)
    # With epsilon inside the root, the derivative is finite at zero.
    return jnp.concatenate([gradient, mean]) * jax.lax.rsqrt(square + 1e-16), moments


def _quiet(layers: PyTree) -> PyTree:
    """Shrinks the head. A full-sized one moves all coordinates the same way, which can saturate
    a network so that no meta-gradient is left."""
    return layers | {"head": jax.tree.map(lambda w: 0.01 * w, layers["head"])}


def _layout(params: PyTree, taps: int) -> tuple[int, int]:
    """The number of blocks, and their width."""
    count = sum(jnp.size(x) for x in jax.tree.leaves(params)) // taps
    blocks = max(1, -(-count // _BLOCK))
    return blocks, count if blocks == 1 else 8 * math.ceil(count / blocks / 8)


def _by_blocks(
    block: Callable, gradient: PyTree, state: PyTree, taps: int
) -> tuple[PyTree, PyTree]:
    """Applies `block([taps, width] gradient, state)` to all coordinates."""
    rows = jax.vmap(lambda tree: ravel_pytree(tree)[0])
    by_tap = jax.tree.map(lambda g: jnp.reshape(g, (taps, jnp.size(g) // taps)), gradient)
    _, unravel = ravel_pytree(jax.tree.map(lambda g: g[0].astype(float), by_tap))
    flat, (blocks, width) = rows(by_tap).astype(float), _layout(gradient, taps)
    count = flat.shape[1]
    flat = jnp.pad(flat, ((0, 0), (0, blocks * width - count)))
    inputs = flat.reshape(taps, blocks, width).swapaxes(0, 1), state
    # The backward pass recomputes a block in the cache, which beats reading it from memory.
    recomputed = jax.checkpoint(lambda pair: block(*pair), prevent_cse=False)
    if target.is_cpu():
        updates, state = jax.lax.map(recomputed, inputs)
    else:
        updates, state = jax.vmap(recomputed)(inputs)
    updates = jax.vmap(unravel)(updates.swapaxes(0, 1).reshape(taps, blocks * width)[:, :count])
    return jax.tree.map(lambda u, g: u.reshape(jnp.shape(g)), updates, gradient), state
