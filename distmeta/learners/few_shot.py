"""What all few-shot learners share: fit a support set, score the queries, label new inputs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

from distmeta.data.source import Episode
from distmeta.errors import InputError
from distmeta.learner import Learner, Meta, Metrics, Objective, Outcome, PyTree
from distmeta.learners import offsets, supervised
from distmeta.learners.nearest_neighbour import nearest_neighbour
from distmeta.learners.network import Network, as_network
from distmeta.learners.roles import below, marks
from distmeta.names import Path
from distmeta.patterns import pattern, patterned

# `(weights, x, dropout key, support_x) -> outputs`, as `Network.run`.
Apply = Callable[[PyTree, jax.Array, jax.Array | None, jax.Array | None], jax.Array]
Observe = Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class FewShotProblem:
    """One task as a method sees it. If the method embeds, the inputs are features."""

    network: Network
    apply: Apply
    task: Episode
    ways: int | None  # The number of classes, if the episode has any and says how many.
    key: jax.Array
    training: bool
    averages: PyTree = ()  # Batch norm's running averages, once this task is counted in.
    still: frozenset[Path] = frozenset()  # The weights that an inner loop must leave alone.
    share: jax.Array | None = None  # Of the support set's mean error that corrects the outputs.

    def dropout_key(self, number: ArrayLike) -> jax.Array | None:
        return jax.random.fold_in(self.key, number) if self.training else None

    def outputs(self, weights: PyTree) -> jax.Array:
        """For the queries."""
        key = self.dropout_key(np.uint32(2**32 - 1))  # The low numbers are the inner steps'.
        outputs = self.apply(weights, self.task.query_x, key, self.task.support_x)
        if self.share is None:
            return outputs
        fitted = self.apply(weights, self.task.support_x, key, None)
        return outputs + offsets.offset(self.share, fitted, self.task.support_y)

    def support_loss(self, outputs: jax.Array, y: jax.Array, share: jax.Array | None) -> jax.Array:
        """`share` is this problem's. It is an argument for the sake of mixed mode."""
        if share is not None:
            outputs += offsets.offset(share, outputs, y)
        return self.network.mean_loss(outputs, y)

    def scores(self, weights: PyTree) -> Metrics:
        return self.network.scores(self.outputs(weights), self.task.query_y, self.task.units)


class Fit(NamedTuple):
    weights: PyTree
    # If there is an inner loop:
    before: PyTree = None  # What was observed of the first weights,
    after: PyTree = None  # and after each step, stacked.
    state: PyTree = None  # The inner optimizer's last.


def unobserved(weights: PyTree) -> None:
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """The parts of a few-shot learner that are its own. `learner` adds the rest.

    Attributes:
      name: For messages, and to recognise the method when a run is resumed.
      network: The model, or a bare module for the defaults. Its weights are
        `meta.params["model"]`.
      fit: `(meta, problem, observe) -> Fit`, from the support set.
      apply: Takes the place of `Network.run`, if the fitted weights are not just the model's.
      extend: `(meta, pass, task) -> meta` adds the method's own meta-parameters to the first ones.
      embeds: The network's body runs once, and the method works on the features.
      own_head: The method builds a head for each task, so the network's is left out.
      regresses: It can fit values as well as classes.
      adapts_some: It can leave weights out of the inner loop, and still meta-train them.
      settings, learned: As `Learner`'s.
    """

    name: str
    network: Network
    fit: Callable[[Meta, FewShotProblem, Observe], Fit]
    apply: Callable[..., jax.Array] | None = None
    extend: Callable[[Meta, Any, Episode], Meta] = lambda meta, first_pass, task: meta
    embeds: bool = False
    own_head: bool = False
    regresses: bool = True
    adapts_some: bool = True
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    learned: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "network", as_network(self.network))

    def learner(self, objective: Objective | None = None, can_average: bool = False) -> Learner:
        """By default, training minimises the query loss after the fit.

        Args:
          objective: Another way to train.
          can_average: That objective keeps batch norm's running averages in `meta.shared`.
        """
        if self.network.running_statistics and not (self.embeds or can_average):
            raise InputError(
                f"{self.name} adapts the layers that batch norm follows, so running averages would "
                "not fit them. Set RUNNING_STATISTICS=False, or use anil, protonet, r2d2 or "
                "finetune."
            )
        if self.network.adapted is not None and (self.embeds or not self.adapts_some):
            raise InputError(
                f"{self.name} has no choice of what adapts. Set ADAPTED=None, or use maml, fomaml, "
                "meta_sgd, maml_plus_plus, proto_maml or finetune."
            )
        default = Objective(self._query_loss, returns_loss=True, update_shared=lambda _, new: new)
        return Learner(
            init=functools.partial(self._init, learn_offset=objective is None),
            frozen=self._frozen,
            check=self._check,
            objectives={"train": objective or default},
            evaluate=self._evaluate,
            untrained={"nearest_neighbour": functools.partial(nearest_neighbour, self.network)},
            adapt=self._adapt,
            predict=lambda adapted, x: self._predict(adapted, jnp.asarray(x)),
            protocol="transductive" if self.network.transductive else "inductive",
            independent=all(
                getattr(part, "__module__", "").startswith("distmeta.")
                for part in (self.fit, self.network.module)
            ),
            signature=self._signature,
            warm_shared=self.network.running_statistics,
            settings={"method": self.name, "network": self.network, **self.settings},
            learned=self.learned,
        )

    def problem(self, meta: Meta, task: Episode, key: jax.Array, training: bool) -> FewShotProblem:
        network, ways = self.network, None
        if supervised.is_class(task.support_y) and task.classes is not None:
            ways = len(task.classes)
        averages = meta.shared if network.running_statistics else ()
        apply: Apply = functools.partial(network.run, averages=averages)
        still = network.roles(task.support_x).still
        if self.embeds:
            key, body_key = jax.random.split(key)
            x = task.support_x, task.query_x
            body = network.run_episode(
                meta.params["model"], *x, body_key if training else None, averages
            )
            features = jnp.split(body.outputs, [len(task.support_x)])
            task = task._replace(support_x=features[0], query_x=features[1])
            averages = network.averages(body)
            if body.head is not None:
                apply, still = (
                    Network(body.head, dtype=network.dtype).run,
                    below(still, network.head_path),
                )
        if self.apply is not None:
            apply = functools.partial(self.apply, averages=averages)
        share = None
        if network.task_offset and not supervised.is_class(task.support_y):
            share = offsets.share(meta.params, len(task.support_y))
        return FewShotProblem(network, apply, task, ways, key, training, averages, still, share)

    def _headless(self, y: np.ndarray) -> bool:
        return self.own_head and (self.embeds or supervised.is_class(y))

    def _init(self, key: jax.Array, task: Episode, learn_offset: bool) -> Meta:
        made = self.network.init(key, task.support_x, self._headless(task.support_y))
        if "params" not in made.variables:
            raise InputError(f"{self.name} has nothing to learn: the model has no weights to use.")
        meta = Meta({"model": made.variables["params"]}, self.network.averages(made))
        if learn_offset and self.network.task_offset and not supervised.is_class(task.support_y):
            meta = meta._replace(params=meta.params | offsets.first_params())
        return self.extend(meta, made, task)

    def _signature(self, meta: Meta, task: Episode) -> jax.Array:
        """The model's outputs for made-up inputs, small and large."""
        network = Network(self.network.module, head=self.network.head)
        headless, like = self._headless(task.support_y), task.support_x
        x = pattern((8, *like.shape[1:]))
        if like.dtype.kind == "f":
            x = (x.T * jnp.array([1, 5]).repeat(4)).T.astype(like.dtype)
        else:
            x = (x > 0).astype(like.dtype) * (255 if like.dtype == np.uint8 else 1)
        made = jax.eval_shape(lambda: network.init(jax.random.key(0), x, headless).variables)
        # A method may keep some of the model's weights elsewhere.
        weights = flatten_dict(patterned(made["params"])) | flatten_dict(meta.params["model"])
        averages = jax.tree.map(jnp.ones_like, made.get("batch_stats"))
        with jax.default_matmul_precision("highest"):
            outputs = network.run(unflatten_dict(weights), x, averages=averages, headless=headless)
        outputs = outputs.reshape(len(x), -1)
        return jnp.concatenate([outputs[:, 0], abs(outputs).mean(1)])

    def _frozen(self, params: PyTree, task: Episode) -> PyTree:
        """What a method keeps for each weight, such as its rate, is frozen with it."""
        frozen = self.network.roles(task.support_x).frozen
        return {part: marks(frozen, tree) for part, tree in params.items()}

    def _output_shape(self, x: ArrayLike) -> tuple[int, ...]:
        return jax.eval_shape(lambda x: self.network.init(jax.random.key(0), x).outputs, x).shape

    def _check_targets(self, y: np.ndarray) -> None:
        if not (self.regresses or supervised.is_class(y)):
            raise InputError(
                f"{self.name} needs classes, but the targets are values of type {y.dtype}. For "
                "regression use r2d2, maml, fomaml, anil, meta_sgd, maml_plus_plus, reptile, imaml "
                "or finetune."
            )
        if self.own_head and supervised.is_class(y) and (y.ndim != 1 or y.min() < 0):
            raise InputError(
                f"{self.name} needs one label from 0 up for each example, but the labels have "
                f"shape {list(y.shape)} and start at {y.min()}."
            )

    def _check(self, task: Episode) -> None:
        self._check_targets(task.support_y)
        self.network.check_layout(task.support_x)
        if self.own_head and supervised.is_class(task.support_y):
            supervised.check_labels(self.name, task)
        if not self._headless(task.support_y):
            own_loss = self.network.loss is not None
            supervised.check_outputs(self._output_shape(task.support_x), task, own_loss)

    def _query_loss(self, meta: Meta, carry: PyTree, task: Episode, key: jax.Array) -> tuple:
        problem = self.problem(meta, task, key, training=True)
        metrics = problem.scores(self.fit(meta, problem, unobserved).weights)
        return metrics["loss"], Outcome(metrics, statistics=problem.averages)

    def _evaluate(self, meta: Meta, task: Episode, key: jax.Array) -> Metrics:
        problem = self.problem(meta, task, key, training=False)
        fit = self.fit(meta, problem, problem.scores)
        if fit.before is None:
            return problem.scores(fit.weights)
        return jax.tree.map(lambda first, rest: jnp.append(first, rest), fit.before, fit.after)

    def _adapt(self, meta: Meta, x: Any, y: Any, ways: int | None = None) -> "Adapted":
        if isinstance(y, jax.core.Tracer):  # Many tasks at once, whose values cannot be checked.
            return self._fitted(
                meta, Episode(x, y, x[:0], y[:0], np.arange(ways) if ways else None)
            )
        x, y = jnp.asarray(x), np.asarray(y)
        if x.shape[:1] != y.shape[:1] or not y.size:
            raise InputError(
                f"Give one target for each example, and one example at least. The inputs have "
                f"shape {list(x.shape)} and the targets {list(y.shape)}."
            )
        self._check_targets(y)
        if not self._headless(y):
            supervised.check_support(self._output_shape(x), y, self.network.loss is not None)
        classes = np.arange(ways or y.max() + 1) if supervised.is_class(y) else None
        return self._fitted(meta, Episode(x, y, x[:0], y[:0], classes))

    @functools.cached_property
    def _fitted(self) -> Callable[[Meta, Episode], "Adapted"]:
        def fitted(meta: Meta, task: Episode) -> Adapted:
            problem = self.problem(meta, task, jax.random.key(0), training=False)
            return Adapted(meta, task, self.fit(meta, problem, unobserved).weights)

        return jax.jit(fitted)

    @functools.cached_property
    def _predict(self) -> Callable[["Adapted", jax.Array], jax.Array]:
        def predict(adapted: Adapted, x: jax.Array) -> jax.Array:
            meta, task, weights = adapted
            problem = self.problem(meta, task._replace(query_x=x), jax.random.key(0), False)
            if self.embeds and self.network.transductive:  # The queries change the support's too.
                weights = self.fit(meta, problem, unobserved).weights
            return problem.outputs(weights)

        return jax.jit(predict)


class Adapted(NamedTuple):
    meta: Meta
    task: Episode  # The support set, which batch norm goes on using.
    weights: PyTree
