"""Meta-trains the rule so that ridge regression on the network's output classifies well."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from distmeta.core.checks import Count, checked
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner, Prediction
from distmeta.core.meta import Meta
from distmeta.core.scoring import Metrics, Scorer, Scores, Variant
from distmeta.core.source import WithResident
from distmeta.core.trees import PyTree
from distmeta.data.problem_data import Labelled
from distmeta.gradients.solvers.ridge import unbatched
from distmeta.gradients.truncated import Advanced, Backprop, Estimator, Lifecycle, Window, truncated
from distmeta.learners.representations.unsupervised import probes
from distmeta.learners.representations.unsupervised.base import Layer, new_network, represented
from distmeta.learners.representations.unsupervised.rule import UnsupervisedRule
from distmeta.learners.representations.unsupervised.tasks import (
    GaussianMixture,
    Task,
    Trainee,
    check_images,
    images,
)

_RULE, _MIXTURE, _BACKPROP = UnsupervisedRule(), GaussianMixture(), Backprop(5)
_PCA_EXAMPLES = 2**15


@checked
def unsupervised_rule(
    rule: UnsupervisedRule = _RULE,
    widths: Sequence[Count] = (128, 128, 128, 128),
    batch: Count = 128,
    estimator: Estimator = _BACKPROP,
    steps: Count = 50,
    eval_steps: Count | None = None,
    probe_every: Count = 10,
    shots: Count = 10,
    mixture: GaussianMixture = _MIXTURE,
    image_classes: Count = 10,
    others: Sequence[Trainee] = (),
) -> Learner:
    """Learns the rule on the data's labelled images or, if it has none, on the `mixture`.

    Args:
      widths: Of the hidden layers of the network that the rule trains.
      batch: Unlabelled examples in a step of the rule.
      steps: Of the rule, before a slot gets a new task.
      eval_steps: On a held-out task, whose network is probed every `probe_every` of them.
      shots: Of each class, in each of a probe's two batches.
      others: Each slot trains these networks too, so that the rule suits more than one kind.
    """
    eval_steps = eval_steps or steps
    if eval_steps % probe_every:
        raise InputError(
            f"PROBE_EVERY ({probe_every}) must divide the {eval_steps} steps of a test."
        )

    def task_of(task: WithResident, key: jax.Array) -> Task:
        key, data = jax.random.fold_in(key, 0), task.resident
        return images(key, data, image_classes) if isinstance(data, Labelled) else mixture(key)

    def trainees(task: WithResident, key: jax.Array) -> list[tuple[Task, Sequence[int]]]:
        keys = jax.random.split(jax.random.fold_in(key, 4), len(others))
        more = [(other.tasks(keys[i]), other.widths) for i, other in enumerate(others)]
        return [(task_of(task, key), widths), *more]

    def new(own: Task, widths: Sequence[int], key: jax.Array) -> list[Layer]:
        inputs = own.unlabelled(key, 1).shape[1]
        return new_network(jax.random.fold_in(key, 1), [inputs, *widths, rule.outputs])

    def begin(task: WithResident, key: jax.Array) -> list[Layer]:
        """The layers of all the networks, one after another."""
        return [layer for each in trainees(task, key) for layer in new(*each, key)]

    def updated(weights: PyTree, network: list[Layer], own: Task, key: jax.Array) -> PyTree:
        return rule.apply({"params": weights}, network, own.unlabelled(key, batch))

    def trained(weights: PyTree, network: list[Layer], own: Task, keys: jax.Array) -> tuple:
        def step(network: list[Layer], key: jax.Array) -> tuple[list[Layer], Metrics]:
            key, other = jax.random.split(key)
            network = updated(weights, network, own, key)
            return network, probes.by_ridge(_features(network, own.labelled(other, shots)))

        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), network, keys)

    def unroll(weights: PyTree, layers: list[Layer], window: Window) -> tuple[jax.Array, Advanced]:
        after: list[Layer] = []
        found = []
        for own, hidden in trainees(window.task, window.episode):
            before = layers[len(after) :][: len(hidden) + 1]
            network, scores = trained(weights, before, own, window.keys)
            after += network
            found.append({name: x.mean(where=window.active) for name, x in scores.items()})
        metrics = jax.tree.map(lambda *each: sum(each) / len(each), *found)
        return metrics["loss"], Advanced(after, metrics, jnp.bool(False))

    def evaluate(
        widths: Sequence[int], count: int, meta: Meta, task: WithResident, key: jax.Array
    ) -> Metrics:
        network = new(own := task_of(task, key), widths, key)
        labelled = own.labelled(jax.random.fold_in(key, 2), shots)

        def stretch(network: list[Layer], keys: jax.Array) -> tuple[list[Layer], jax.Array]:
            network, _ = jax.lax.scan(
                lambda n, k: (updated(meta.params, n, own, k), None), network, keys
            )
            return network, _features(network, labelled)

        features = _features(network, labelled)[None]
        if count:
            keys = jax.random.split(jax.random.fold_in(key, 3), (count // probe_every, probe_every))
            features = jnp.concatenate([features, jax.lax.scan(stretch, network, keys)[1]])
        found = jax.lax.map(probes.by_both, features)
        return found if count else jax.tree.map(lambda x: x[0], found)

    def pca(meta: Meta, task: WithResident, key: jax.Array) -> Metrics:
        """Scores PCA on as many examples as the rule sees, if they fit, with as many outputs."""
        own = task_of(task, key)
        x = own.unlabelled(jax.random.fold_in(key, 3), min(batch * eval_steps, _PCA_EXAMPLES))
        axes = unbatched(lambda c: jnp.linalg.eigh(c)[1])(jnp.cov(x.T))[:, -rule.outputs :]
        return probes.by_both(own.labelled(jax.random.fold_in(key, 2), shots) @ axes)

    def test(widths: Sequence[int]) -> Variant:
        after, before = (functools.partial(evaluate, widths, count) for count in (eval_steps, 0))

        def baselines(meta: Meta, score: Scorer) -> dict[str, Scores]:
            found = {"initial_network": score(before, meta), "untrained_rule": score(after, None)}
            return found | {"pca": score(pca, meta)}

        return Variant(after, baselines)

    def init(key: jax.Array, task: WithResident) -> Meta:
        network = new_network(key, [2, rule.outputs])
        return Meta(rule.init(key, network, jnp.zeros((2, 2)))["params"])

    def check(task: PyTree) -> None:
        if not isinstance(task, WithResident):
            raise InputError(
                "The unsupervised rule needs problem_data, mnist or glyphs as its data."
            )
        if isinstance(task.resident, Labelled):
            check_images(task.resident.y, image_classes, shots)

    episodes = Lifecycle(
        begin, unroll, lambda meta, key: steps, steps, steps, lambda task: task.own
    )
    sizes = {name: x for name, x in vars(rule).items() if name in UnsupervisedRule.__annotations__}
    sizes = {name: x for name, x in sizes.items() if name not in ("parent", "name")}
    use = {"widths": widths, "batch": batch, "steps": eval_steps}
    as_trained = test(widths)
    return Learner(
        init=init,
        objectives={"train": truncated(episodes, estimator)},
        evaluate=as_trained.evaluate,
        baselines=as_trained.baselines,
        variants={"wider": test([2 * width for width in widths])},
        check=check,
        curve_every=probe_every,
        protocol=f"{eval_steps:,} steps without labels",
        settings={
            "rule": sizes,
            "sizes": (widths, batch, steps, eval_steps, shots, image_classes),
            "estimator": estimator,
            "mixture": mixture,
            "others": others,
        },
        prediction=Prediction(kind="rule", record={"rule": sizes, "rule_use": use}),
    )


def _features(network: list[Layer], labelled: jax.Array) -> jax.Array:
    """Both batches go through together, so that they share their statistics."""
    return represented(network, jax.lax.collapse(labelled, 0, 3)).reshape(*labelled.shape[:3], -1)
