"""How well features serve to classify from a few labels. They are `[2, classes, shots, d]`."""

import jax
import jax.numpy as jnp

from distmeta.core.scoring import Metrics
from distmeta.gradients.solvers.logistic import logistic
from distmeta.gradients.solvers.ridge import ridge

_PENALTY = 0.1


def by_ridge(features: jax.Array) -> Metrics:
    """`loss` is the meta-objective: about twice the cosine distance of predictions and targets."""
    (fitted, scored), labels = _batches(features)
    targets = jax.nn.one_hot(labels, features.shape[1])
    targets -= targets.mean()
    targets *= jax.lax.rsqrt(jnp.sum(targets**2, 1).mean())
    # Centring leaves the intercept without a penalty.
    weights = ridge(fitted - fitted.mean(0), targets - targets.mean(0), _PENALTY)
    guesses = (scored - fitted.mean(0)) @ weights + targets.mean(0)
    guesses *= jax.lax.rsqrt(jnp.sum(guesses**2, 1, keepdims=True) + 1e-8)
    loss = (jnp.sum((guesses - targets) ** 2) + _PENALTY * jnp.sum(weights**2)) / len(labels)
    return {"loss": loss, "accuracy": jnp.mean(guesses.argmax(1) == labels)}


def by_both(features: jax.Array) -> Metrics:
    (fitted, scored), labels = _batches(features)
    guesses = logistic(fitted, labels, scored, features.shape[1]).argmax(1)
    return by_ridge(features) | {"logistic_accuracy": jnp.mean(guesses == labels)}


def _batches(features: jax.Array) -> tuple[jax.Array, jax.Array]:
    _, classes, shots, _ = features.shape
    return jax.lax.collapse(features, 1, 3), jnp.arange(classes).repeat(shots)
