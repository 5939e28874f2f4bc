"""Features that span a matrix's principal subspace, from its entries (Le Lan et al. 2023)."""

from collections.abc import Sequence
from typing import Annotated, Literal

import jax
import jax.numpy as jnp

from distmeta.core.checks import Count, Range, checked
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner, Objective, Outcome, Prediction, Transfer
from distmeta.core.meta import Meta
from distmeta.core.scoring import Metrics
from distmeta.core.source import WithResident
from distmeta.core.trees import PyTree
from distmeta.data.matrices.entries import Entries, States, Truth
from distmeta.gradients.solvers.lissa import lissa
from distmeta.gradients.solvers.ridge import solve
from distmeta.models.architectures.mlp import MLP

Estimate = Literal["lissa", "naive", "naive++", "oracle", "explicit"]


@checked
def subspace(
    estimator: Estimate = "lissa",
    hidden: Sequence[Count] | None = None,
    norm: Literal["exact", "sampled", "running"] = "exact",
    kappa: Annotated[float, Range(1e-6, 2)] = 1.9,
    norm_rate: Annotated[float, Range(0, 1)] = 0.01,
) -> Learner:
    """A column's least-squares weights are estimated twice, and held constant in the gradient.

    Args:
      hidden: The widths of an MLP on a state's coordinates. None gives a table.
      norm: LiSSA divides `kappa` by the largest squared norm of a feature: over all states, over
        its samples, or as a running average of that, which moves at `norm_rate`.
    """

    def init(key: jax.Array, task: WithResident) -> Meta:
        (size, rank), states = task.resident.basis.shape, task.resident.states
        key, other = jax.random.split(key)
        params: dict[str, PyTree]
        if hidden is None:
            params = {"features": {"table": jax.random.normal(key, (size, rank))}}
        elif estimator == "lissa":
            params = {"features": _whitened(key, MLP(rank, hidden), states)}
        else:
            params = {"features": MLP(rank, hidden).init(key, states.points[:1])["params"]}
        if estimator == "explicit":
            params["weights"] = jax.random.normal(other, (int(task.own.column_count), rank))
        running = estimator == "lissa" and norm == "running"
        return Meta(params, _largest(features(params["features"], states)) if running else ())

    def weights(meta: Meta, task: Entries, truth: Truth) -> tuple[jax.Array, PyTree]:
        """The two estimates, and the statistic of the running norm."""
        own = meta.params["features"]
        if estimator == "oracle":
            phi = features(own, truth.states)
            return jnp.stack([solve(phi.T @ phi, task.whole @ phi)] * 2), ()
        samples = features(own, task.covariance)
        b = (features(own, task.weight) * task.weight.values[..., None]).mean(1)
        if estimator != "lissa":
            found = jax.vmap(solve)(samples.mT @ samples / samples.shape[1], b)
            return found if estimator == "naive++" else jnp.stack([found[0]] * 2), ()
        sampled = jax.vmap(_largest)(samples)
        largest = {"sampled": sampled, "running": meta.shared}.get(norm)
        largest = _largest(features(own, truth.states)) if largest is None else largest
        found = jax.vmap(lissa)(samples, b, jnp.broadcast_to(kappa / largest, 2))
        return found, sampled.mean() if norm == "running" else ()

    def contribute(meta: Meta, carry: PyTree, task: WithResident, key: jax.Array) -> tuple:
        main, statistics = task.own.main, ()
        phi = features(meta.params["features"], main)
        if estimator == "explicit":
            errors = (phi * meta.params["weights"][task.own.column]).sum(1) - main.values
            surrogate = jnp.sum(errors**2) / 2
        else:
            (first, second), statistics = weights(jax.lax.stop_gradient(meta), *task)
            errors = jax.lax.stop_gradient((phi * first).sum(1) - main.values)
            surrogate = jnp.sum(errors[:, None] * second * phi)  # Only its gradient means anything.
        return surrogate, Outcome({"loss": jnp.mean(errors**2)}, statistics=statistics)

    def averaged(old: PyTree, new: PyTree) -> PyTree:
        return jax.tree.map(lambda a, b: a + norm_rate * (b - a), old, new)

    def evaluate(meta: Meta, task: WithResident, key: jax.Array) -> Metrics:
        return measured(features(meta.params["features"], task.resident.states), *task)

    def pca(meta: Meta, task: WithResident, key: jax.Array) -> Metrics:
        return measured(task.resident.basis, *task)

    def check(task: PyTree) -> None:
        if not isinstance(getattr(task, "resident", None), Truth):
            raise InputError("This learner needs a matrix as its data, such as npy_matrix.")
        if hidden is not None and task.resident.states.points is None:
            raise InputError("These states have no coordinates for a network. Set HIDDEN=None.")
        if not isinstance(task.own, Entries):
            return
        if estimator == "oracle" and task.own.whole is None:
            raise InputError("The oracle needs whole columns, but this matrix is read by entry.")
        count, rank = task.own.covariance.rows.shape[1], task.resident.basis.shape[1]
        if estimator.startswith("naive") and count < rank:
            raise InputError(
                f"{estimator} needs a BATCH of RANK ({rank}) or more, but has {count}."
            )

    return Learner(
        init=init,
        objectives={
            "train": Objective(contribute, returns_loss=True, update_shared=averaged, sparse=True)
        },
        evaluate=evaluate,
        baselines=lambda meta, score: {"pca": score(pca, meta), "random": score(evaluate, None)},
        check=check,
        protocol="a column each",
        transfer=Transfer(shared=lambda norm: norm),
        settings={"estimator": estimator, "hidden": hidden, "norm": (norm, kappa, norm_rate)},
        prediction=Prediction(kind="subspace"),
    )


def features(weights: PyTree, states: States) -> jax.Array:
    """`[..., rank]`, from a table or from an MLP."""
    if "table" in weights:
        return jnp.asarray(weights["table"]).at[states.rows].get(mode="promise_in_bounds")
    *hidden, rank = (len(weights[name]["bias"]) for name in _layers(len(weights)))
    points = states.points.reshape(-1, states.points.shape[-1])
    found = jnp.asarray(MLP(rank, hidden).apply({"params": weights}, points))
    return found.reshape(*states.points.shape[:-1], rank)


def measured(phi: jax.Array, column: jax.Array, truth: Truth) -> Metrics:
    """`loss` is the column's squared residual, so `frob_norm` is that of all columns on average."""
    (size, rank), (left, values, _) = phi.shape, jnp.linalg.svd(phi, full_matrices=False)
    basis = left * (values > 1e-5 * values[0])
    cosines = jnp.linalg.svdvals(basis.T @ truth.basis).clip(0, 1)
    loss = jnp.sum((column - basis @ (column @ basis)) ** 2)
    angles = {"grassmann_distance": jnp.linalg.norm(jnp.arccos(cosines.round(6)))}
    return (angles if rank > 1 else {"dot_product": cosines[0]}) | {
        "subspace_distance": 1 - jnp.mean(cosines**2),
        "cosine_similarity": jnp.linalg.norm(cosines),
        "feature_norm": jnp.linalg.norm(phi) / size,
        "frob_norm": loss * truth.column_count,
        "loss": loss,
    }


def _whitened(key: jax.Array, network: MLP, states: States) -> PyTree:
    """First weights, whose features start out uncorrelated and of one size.

    LiSSA's series stops before it reaches a direction in which they hardly vary, so that one would
    never be learned. A usual start has such directions, as all its ReLUs bend at the origin.
    """
    key, other = jax.random.split(key)
    points = jnp.asarray(states.points)
    weights = network.init(key, points[:1])["params"]
    first = weights[_layers(len(weights))[0]]
    first["kernel"] /= points.std(0)[:, None] + 1e-6
    bends = jax.random.choice(other, points, first["bias"].shape)
    first["bias"] = -jnp.sum(bends * first["kernel"].T, 1)
    phi = features(weights, states)
    values, vectors = jnp.linalg.eigh(phi.T @ phi / len(phi))
    whitening = vectors * jax.lax.rsqrt(jnp.maximum(values, 1e-6 * values[-1])) @ vectors.T
    return weights | {"head": jax.tree.map(lambda x: x @ whitening, weights["head"])}


def _layers(count: int) -> list[str]:
    return [*(f"dense_{i}" for i in range(count - 1)), "head"]


def _largest(phi: jax.Array) -> jax.Array:
    return jnp.sum(phi**2, -1).max(initial=1e-12)  # Dead ReLUs may leave all at zero.
