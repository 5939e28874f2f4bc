"""Optimizers that apply one small MLP to hand-made features of every parameter."""

import abc
import dataclasses
import itertools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.checks import Count, Positive
from distmeta.core.trees import Path, PyTree
from distmeta.learners.optimizers.networks.features import (
    Features,
    averaged,
    factored_inverse,
    first_layer,
)
from distmeta.learners.optimizers.networks.network import (
    OptimizerNetwork,
    Seen,
    by_leaf,
    dense,
    new_layer,
)

_TIME_SCALES = np.array([1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5])


@dataclasses.dataclass(frozen=True)
class _PerParameter(OptimizerNetwork):
    """The MLP gives (d, a), and the step is `-step_scale * d * exp(exp_scale * a)`."""

    hidden: Sequence[Count] = ()
    step_scale: Positive = 1e-3
    exp_scale: Positive = 1e-3

    _COUNT: ClassVar[int]  # Of the features, without those of time.

    @abc.abstractmethod
    def _blank(self, shape: tuple[int, ...]) -> PyTree: ...

    @abc.abstractmethod
    def _features(
        self, weights: PyTree, state: PyTree, gradient: jax.Array, x: jax.Array
    ) -> tuple[Features, PyTree]:
        """And the next state. The gradient and the parameter `x` are `[1, *shape]`."""

    def init(self, key: jax.Array) -> PyTree:
        sizes = list(itertools.pairwise([self._COUNT + len(_TIME_SCALES), *self.hidden, 2]))
        keys = jax.random.split(key, len(sizes))
        return {f"dense_{i}": new_layer(keys[i], *size) for i, size in enumerate(sizes)}

    def start(self, params: PyTree) -> PyTree:
        return jax.tree.map(lambda x: self._blank(tuple(sorted(jnp.shape(x)))), params)

    def update(self, weights: PyTree, state: PyTree, seen: Seen) -> tuple[PyTree, PyTree]:
        kernel, of_time = jnp.split(weights["dense_0"]["kernel"], [self._COUNT])
        bias = weights["dense_0"]["bias"] + jnp.tanh(seen.step / _TIME_SCALES - 1) @ of_time

        def one(path: Path, gradient: jax.Array, x: jax.Array, state: PyTree) -> tuple:
            if not jnp.size(x):
                return gradient, state
            # The longest axis goes last, where it is vectorised.
            order = np.argsort(jnp.shape(x), kind="stable").tolist()
            gradient, x = (jnp.transpose(a, order)[None] for a in (gradient, x))
            features, state = self._features(weights, state, gradient, x)
            h = first_layer(kernel, bias, features, 1e-5).reshape(len(bias), -1)
            for i in range(len(self.hidden)):
                h = dense(weights[f"dense_{i + 1}"], jax.nn.relu(h))
            update = -self.step_scale * h[0] * jnp.exp(self.exp_scale * h[1])
            return update.reshape(x.shape[1:]).transpose(np.argsort(order)), state

        return by_leaf(one, seen, state)


@dataclasses.dataclass(frozen=True)
class PerParameterMLP(_PerParameter):
    """An optimizer that sees the gradient, the parameter and six momenta (Metz et al. 2019)."""

    hidden: Sequence[Count] = (32, 32)

    _COUNT = 8
    _DECAYS = (0.1, 0.5, 0.9, 0.99, 0.999, 0.9999)

    def _blank(self, shape: tuple[int, ...]) -> PyTree:
        return jnp.zeros((len(self._DECAYS), *shape))

    def _features(
        self, weights: PyTree, state: PyTree, gradient: jax.Array, x: jax.Array
    ) -> tuple[Features, PyTree]:
        momenta = averaged(state, gradient, 1 - np.array(self._DECAYS))
        return [gradient, x, momenta], momenta


@dataclasses.dataclass(frozen=True)
class SmallFC(_PerParameter):
    """small_fc_lopt (Metz et al. 2022): the features of Adam and Adafactor, with learned decays."""

    hidden: Sequence[Count] = (4, 4)

    _COUNT = 28
    _DECAYS = (0.9, 0.99, 0.999, 0.999, 0.9, 0.99, 0.999)  # Momenta, square, factors.

    def init(self, key: jax.Array) -> PyTree:
        return super().init(key) | {"decays": jnp.zeros(len(self._DECAYS))}

    def _blank(self, shape: tuple[int, ...]) -> PyTree:
        rows, columns = (shape, shape)
        if len(shape) > 1:
            rows, columns = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
        sizes = {"momenta": (3, *shape), "square": (1, *shape)}
        sizes |= {"rows": (3, *rows), "columns": (3, *columns)}
        return {name: jnp.zeros(size) for name, size in sizes.items()}

    def _features(
        self, weights: PyTree, state: PyTree, gradient: jax.Array, x: jax.Array
    ) -> tuple[Features, PyTree]:
        rsqrt, is_matrix = jax.lax.rsqrt, gradient.ndim > 2
        rates = jnp.minimum((1 - np.array(self._DECAYS)) * jnp.exp(10 * weights["decays"]), 1)
        momenta = averaged(state["momenta"], gradient, rates[:3])
        square = averaged(state["square"], gradient**2, rates[3:4])
        rows, columns = (
            averaged(
                state[name],
                jnp.mean(gradient**2 + 1e-30, axis if is_matrix else (), keepdims=True),
                rates[4:],
            )
            for name, axis in (("rows", -1), ("columns", -2))
        )
        if is_matrix:
            for_gradient = for_momenta = factored_inverse(rows, columns)
        else:
            for_gradient, for_momenta = rsqrt(rows + 1e-9), rsqrt(rows + 1e-6)
        inverse = rsqrt(square + 1e-6)
        features = [gradient, x, momenta, square, momenta * inverse, inverse]
        features += [gradient * for_gradient, rows, columns, rsqrt(rows + 1e-8)]
        features += [rsqrt(columns + 1e-8), momenta * for_momenta]
        return features, {"momenta": momenta, "square": square, "rows": rows, "columns": columns}
