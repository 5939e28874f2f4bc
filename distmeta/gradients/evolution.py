"""Meta-gradients from antithetic perturbations: those of a loss smoothed by Gaussian noise.

A task slot is one pair. Both of its signs see the same problem, minibatches and keys.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from distmeta.core.checks import Count, Positive, check_fields
from distmeta.core.trees import PyTree
from distmeta.gradients.truncated import Advanced, Unroll


@dataclasses.dataclass(frozen=True)
class TruncatedES:
    """Both signs start each window from one state, and the episode goes on from the positive."""

    window: Count | None = 20
    sigma: Positive = 0.01

    def __post_init__(self) -> None:
        check_fields(self)

    def keep(self, params: PyTree, live: PyTree) -> PyTree:
        return live

    def estimate(
        self, unroll: Unroll, params: PyTree, kept: PyTree, key: jax.Array
    ) -> tuple[PyTree, Advanced]:
        noise = _noise(params, self.sigma, key)
        slope, advanced = _both_signs(unroll, params, noise, _twice(kept), self.sigma)
        live = jax.tree.map(lambda x: x[0], advanced.live)
        return optax.tree.scale(slope, noise), advanced._replace(live=live)


@dataclasses.dataclass(frozen=True)
class FullES(TruncatedES):
    """The window is the whole episode, so the estimate has no bias."""

    window: ClassVar[None] = None  # type: ignore[misc]


class Pair(NamedTuple):
    live: PyTree  # [2, ...]
    noise: PyTree  # The sum of the episode's perturbations so far.


@dataclasses.dataclass(frozen=True)
class PES:
    """Persistent ES (Vicol, Metz and Sohl-Dickstein 2021), which has no bias over an episode.

    Each sign keeps its own state, and a window's loss is credited to all the noise that led to it.
    """

    window: Count = 10
    sigma: Positive = 0.01

    def __post_init__(self) -> None:
        check_fields(self)

    def keep(self, params: PyTree, live: PyTree) -> Pair:
        return Pair(_twice(live), optax.tree.zeros_like(params))

    def estimate(
        self, unroll: Unroll, params: PyTree, kept: Pair, key: jax.Array
    ) -> tuple[PyTree, Advanced]:
        noise, total = self._perturbed(kept.noise, _noise(params, self.sigma, key))
        slope, advanced = _both_signs(unroll, params, noise, kept.live, self.sigma)
        return optax.tree.scale(slope, total), advanced._replace(live=Pair(advanced.live, total))

    def _perturbed(self, so_far: PyTree, new: PyTree) -> tuple[PyTree, PyTree]:
        """This window's noise, and all that its loss is credited to."""
        return new, optax.tree.add(so_far, new)


@dataclasses.dataclass(frozen=True)
class NoiseReuseES(PES):
    """Draws its noise once for an episode (Li et al. 2023), so long ones add far less variance."""

    def _perturbed(self, so_far: PyTree, new: PyTree) -> tuple[PyTree, PyTree]:
        noise = optax.tree.where(optax.tree.norm(so_far) > 0, so_far, new)
        return noise, noise


def _noise(params: PyTree, sigma: float, key: jax.Array) -> PyTree:
    flat, unravel = ravel_pytree(params)
    return unravel(sigma * jax.random.normal(key, flat.shape, flat.dtype))


def _both_signs(
    unroll: Unroll, params: PyTree, noise: PyTree, pair: PyTree, sigma: float
) -> tuple[jax.Array, Advanced]:
    """The factor that turns noise into a gradient, and what became of the pair."""
    perturbed = jax.tree.map(lambda x, e: jnp.stack([x + e, x - e]), params, noise)
    losses, (pair, metrics, diverged) = jax.vmap(unroll)(perturbed, pair)
    advanced = Advanced(pair, jax.tree.map(jnp.mean, metrics), diverged.any())
    return (losses[0] - losses[1]) / (2 * sigma**2), advanced


def _twice(live: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.stack([x, x]), live)
