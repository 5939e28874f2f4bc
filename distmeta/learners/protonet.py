"""Prototypical networks (Snell, Swersky and Zemel 2017)."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.checks import checked
from distmeta.learner import Learner, Meta
from distmeta.learners.few_shot import FewShotProblem, Fit, Method, Observe
from distmeta.learners.heads import Head, flat, nearest_prototype
from distmeta.learners.network import Network, as_network


@checked
def protonet(model: nn.Module | Network) -> Learner:
    """A query's logits are minus its squared distances to the mean features of each class.

    The features are the input of the model's head, or its output if it has no such layer.
    """

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        assert problem.ways is not None
        # Distances are expanded into products, which would cancel far from the origin.
        features = problem.task.support_x
        origin = jax.lax.stop_gradient(features.mean(0))
        head = nearest_prototype(features - origin, problem.task.support_y, problem.ways)
        return Fit((head, origin))

    def apply(
        fitted: tuple[Head, jax.Array], features: jax.Array, *_: object, **__: object
    ) -> jax.Array:
        head, origin = fitted
        features = features - origin
        return head(features) - jnp.square(flat(features)).sum(1, keepdims=True)

    return Method(
        name="protonet",
        network=as_network(model),
        fit=fit,
        apply=apply,
        embeds=True,
        own_head=True,
        regresses=False,
    ).learner()
