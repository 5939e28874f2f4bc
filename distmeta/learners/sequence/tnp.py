"""The Transformer Neural Process TNP-D (Nguyen and Grover 2022), which learns in context."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from distmeta.core.checks import Count, checked
from distmeta.core.episode import Episode, Examples, masked_mean, real_rows, where
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner, Objective, Outcome, Prediction
from distmeta.core.meta import Meta
from distmeta.core.scoring import Metrics
from distmeta.core.trees import PyTree


class Transformer(nn.Module):
    """Every token attends to the support's tokens, and to no others."""

    outputs: int
    width: int
    depth: int
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, is_support: jax.Array) -> jax.Array:
        def perceptron(x: jax.Array, *widths: int) -> jax.Array:
            for i, width in enumerate(widths):
                x = nn.Dense(width)(nn.relu(x) if i else x)
            return x

        x = perceptron(x, *[self.width] * 4)
        for _ in range(self.depth):
            projected = nn.Dense(3 * self.width)(x).reshape(len(x), 3, self.heads, -1)
            query, key, value = projected.transpose(1, 2, 0, 3)
            scores = query / query.shape[-1] ** 0.5 @ key.mT + jnp.where(is_support, 0, -1e9)
            attended = (nn.softmax(scores) @ value).swapaxes(0, 1).reshape(x.shape)
            x = nn.LayerNorm()(x + nn.Dense(self.width)(attended))
            x = nn.LayerNorm()(x + perceptron(x, 2 * self.width, self.width))
        return perceptron(x, 2 * self.width, self.outputs)


@checked
def tnp(
    width: Count = 64, depth: Count = 6, heads: Count = 4, points: Count | None = None
) -> Learner:
    """Reads the support set in one pass, and gives each query's value a normal distribution.

    Args:
      points: Training reads only so many of an episode's real examples, the support's first, so
        that padding costs less time. Evaluation reads all.
    """
    if width % heads:
        raise InputError(f"tnp.heads ({heads}) must divide tnp.width ({width}).")

    def network(task: Episode) -> Transformer:
        return Transformer(2 * task.support_y[0].size, width, depth, heads)

    def tokens(task: Episode) -> tuple[Examples, jax.Array]:
        """The support's tokens are (x, y) and the queries' (x, 0). The second array tells which."""
        x, y = (jnp.concatenate([_flat(a), _flat(b)]) for a, b in (task[:3:2], task[1:4:2]))
        masks = (task.support_mask, task.support_x), (task.query_mask, task.query_x)
        real = [
            jnp.ones(len(a), bool) if (rows := real_rows(m)) is None else rows for m, a in masks
        ]
        mask = jnp.concatenate(real)
        is_support = mask & (jnp.arange(len(x)) < len(task.support_x))
        x, y = where(mask, x, 0), where(mask, y, 0)
        return Examples(jnp.hstack([x, where(is_support, y, 0)]), y, mask), is_support

    def normal(meta: Meta, task: Episode, x: jax.Array, is_support: jax.Array) -> list[jax.Array]:
        outputs = jnp.asarray(network(task).apply({"params": meta.params}, x, is_support))
        mean, log_deviation = jnp.split(outputs, 2, 1)
        return [mean, jnp.exp(log_deviation)]

    def scores(meta: Meta, task: Episode, most: int | None) -> Metrics:
        (x, y, real), is_support = tokens(task)
        rows = jnp.argsort(~real, stable=True)[:most]
        mean, deviation = normal(meta, task, x[rows], is_support[rows])
        density = jax.scipy.stats.norm.logpdf(y[rows], mean, deviation).sum(1)
        return {"log_likelihood": masked_mean(density, (real & ~is_support)[rows])}

    def contribute(meta: Meta, carry: PyTree, task: Episode, key: jax.Array) -> tuple:
        metrics = scores(meta, task, points)
        return -metrics["log_likelihood"], Outcome(metrics)

    def init(key: jax.Array, task: Episode) -> Meta:
        examples, is_support = tokens(task)
        return Meta(network(task).init(key, examples.x, is_support)["params"])

    def adapt(
        meta: Meta, x: jax.Array, y: jax.Array, ways: None = None, mask: PyTree = None
    ) -> tuple:
        return meta, Episode(x, y, None, None, support_mask=mask)

    @jax.jit
    def predict(adapted: tuple[Meta, Episode], x: jax.Array) -> dict[str, jax.Array]:
        meta, task = adapted
        task = task._replace(query_x=x, query_y=jnp.zeros((len(x), *task.support_y.shape[1:])))
        examples, is_support = tokens(task)
        mean, deviation = (a[-len(x) :] for a in normal(meta, task, examples.x, is_support))
        return {"mean": mean, "deviation": deviation}

    return Learner(
        init=init,
        objectives={"train": Objective(contribute, returns_loss=True, sparse=True)},
        evaluate=lambda meta, task, key: scores(meta, task, None),
        check=functools.partial(_check, points),
        score="highest log_likelihood",
        prediction=Prediction(adapt=adapt, predict=predict, independent=True),
        settings={"width": width, "depth": depth, "heads": heads, "points": points},
    )


def _flat(x: jax.Array) -> jax.Array:
    return jnp.reshape(x, (len(x), -1))


def _check(points: int | None, task: PyTree) -> None:
    arrays = task[:4] if isinstance(task, Episode) else [None]
    if not all(isinstance(x, np.ndarray) and x.dtype.kind == "f" for x in arrays):
        raise InputError(
            "tnp needs episodes whose inputs and targets are each one array of floats."
        )
    if any(getattr(mask, "ndim", 1) > 1 for mask in (task.support_mask, task.query_mask)):
        raise InputError("tnp needs masks of whole examples, with the shape [examples].")
    if points is not None and points <= len(task.support_x):
        raise InputError(
            f"tnp.points is {points}, which leaves no room for queries beside a support set of "
            f"{len(task.support_x)} rows. Raise it, or set it to None."
        )
