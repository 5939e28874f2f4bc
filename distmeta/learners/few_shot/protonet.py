"""Prototypical networks (Snell, Swersky and Zemel 2017)."""

import jax
import jax.numpy as jnp

from distmeta.core.checks import checked
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.core.trees import PyTree
from distmeta.learners.few_shot.heads import Head, flat, nearest_prototype
from distmeta.learners.few_shot.method import Method
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.adapters import Module


@checked
def protonet(model: Module | Network) -> Learner:
    """A query's logits are minus its squared distances to the mean features of each class.

    The features are the input of the model's head, or its output if it has no such layer.
    """

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        assert problem.ways is not None
        # Distances are expanded into products, which would cancel far from the origin.
        features = flat(problem.task.support_x)
        origin = jax.lax.stop_gradient(features.mean(0))
        head = nearest_prototype(features - origin, problem.task.support_y, problem.ways)
        return Fit((head, origin))

    def apply(fitted: tuple[Head, jax.Array], features: PyTree, key: object) -> jax.Array:
        head, origin = fitted
        features = flat(features) - origin
        return head(features) - jnp.square(features).sum(1, keepdims=True)

    return Method(
        name="protonet",
        network=as_network(model),
        fit=fit,
        apply=apply,
        embeds=True,
        own_head=True,
        regresses=False,
    ).learner()
