"""One task as a few-shot method sees it, with the model ready to run on it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from distmeta.core.episode import (
    UNPADDED,
    Episode,
    Examples,
    concatenate,
    count,
    is_mask,
    masked_mean,
    may_be_padded,
    queries_of,
    real_rows,
    scaled,
    support_of,
    take,
)
from distmeta.core.errors import InputError
from distmeta.core.scoring import Metrics
from distmeta.core.trees import Path, PyTree, map_by_path, only_marked, same_structure, updated
from distmeta.learners.few_shot import offsets
from distmeta.learners.few_shot.heads import ABSENT, WithHead
from distmeta.learners.supervised.network import Network
from distmeta.models.model import Conditions, Pass, State

Observe = Callable[[PyTree], PyTree]
_QUERIES = np.uint32(2**32 - 1)  # The number of their key. The low numbers are the inner steps'.


class Fit(NamedTuple):
    weights: PyTree
    # If there is an inner loop:
    before: PyTree = None  # What was observed of the first weights,
    after: PyTree = None  # and after each step, stacked.
    state: PyTree = None  # The inner optimizer's last.


class Answer(NamedTuple):
    outputs: PyTree
    penalty: jax.Array | None = None  # What the model adds to the loss.


def unobserved(weights: PyTree) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class FewShotProblem:
    """If the method embeds, the task's inputs are features.

    Attributes:
      task: Its padded rows hold copies of real inputs, and the label -1.
      has_labels: Its targets are classes, so a negative one marks padding.
      ways: The number of classes, if each example has one and the episode says how many.
      weights: The meta-learned ones that a fit starts from.
      still: The paths of those that must not adapt. Any run of the model takes them from `weights`.
      state: The model's. It stays the same throughout the task.
      answer: Takes the place of the network, as `(fitted, inputs, key) -> Answer`.
      share: Of the support set's mean error that corrects the outputs.
      body_penalty: What the model added to the loss while it made the features.
      whole: From weights like `weights` to all of the network's.
    """

    network: Network
    task: Episode
    has_labels: bool
    ways: int | None
    key: jax.Array
    training: bool
    weights: PyTree
    still: frozenset[Path]
    state: State
    answer: Callable[[PyTree, PyTree, jax.Array], Answer] | None = None
    share: jax.Array | None = None
    body_penalty: jax.Array | None = None
    whole: Callable[[PyTree], PyTree] = lambda weights: weights

    @property
    def support(self) -> Examples:
        return support_of(self.task)

    def real(self, examples: Examples) -> jax.Array | None:
        """`[examples]`, False for padding. It is None if there can be none."""
        if self.has_labels and may_be_padded(examples.mask):
            return real_rows(examples.y >= 0)
        return real_rows(examples.mask)

    def part_of_support(self, **part: PyTree) -> Examples:
        """Examples with the `x` or the `y` that a user's code gave, which may be fewer."""
        if count(part) == count(self.support.y):
            return self.support._replace(**part)
        if is_mask(self.support.mask):
            raise InputError(
                "With masks, an adaptation of your own must use the whole support set at once. For "
                "minibatches, use InnerLoop(batch_size=...)."
            )
        return Examples(
            part.get("x"), part.get("y"), self.support.mask if "y" in part else UNPADDED
        )

    def apply(self, weights: PyTree, x: PyTree, key: jax.Array | None = None, *_: Any) -> PyTree:
        """The outputs for the support set's inputs, with dropout on only if there is a key."""
        problem = dataclasses.replace(self, training=key is not None)
        return problem.run(weights, self.part_of_support(x=x), self.key if key is None else key)[0]

    def dropout_key(self, number: ArrayLike) -> jax.Array | None:
        return self.key_of(number) if self.training else None

    def key_of(self, number: ArrayLike) -> jax.Array:
        return jax.random.fold_in(self.key, number)

    def support_loss(self, weights: PyTree, examples: Examples, step: ArrayLike) -> jax.Array:
        """What an inner step descends on, for the support set or a minibatch of it."""
        outputs, penalty = self.run(weights, examples, self.key_of(step))
        loss = self.mean_loss(outputs, examples)
        return loss if penalty is None else loss + penalty

    def mean_loss(self, outputs: PyTree, examples: Examples) -> jax.Array:
        """The mean loss of outputs for some of the support set."""
        if self.share is not None:
            outputs += offsets.offset(self.share, outputs, examples.y, self.real(examples))
        return self.network.mean_loss(outputs, examples.y, examples.mask)

    def query_answer(self, weights: PyTree) -> Answer:
        key, support = self.key_of(_QUERIES), self.support
        outputs, penalty = self.run(weights, queries_of(self.task), key, support)
        if self.share is not None:
            fitted = self.run(weights, support, key).outputs
            outputs += offsets.offset(self.share, fitted, support.y, self.real(support))
        return Answer(outputs, self.body_penalty if penalty is None else penalty)

    def scores(self, weights: PyTree) -> Metrics:
        """The queries' metrics. The model's `penalty`, if it has one, is not part of the `loss`."""
        (outputs, penalty), task = self.query_answer(weights), self.task
        scores = self.network.scores(outputs, task.query_y, task.query_mask, task.units)
        return scores if penalty is None else scores | {"penalty": penalty}

    def run(
        self, weights: PyTree, examples: Examples, key: jax.Array, support: Examples | None = None
    ) -> Answer:
        """Runs the fitted model. With queries, pass the `support` for batch norm's statistics."""
        weights = self.held(weights)
        if self.answer is not None:
            outputs, penalty = self.answer(weights, examples.x, key)
        elif isinstance(weights, WithHead):
            features, penalty = self._through_network(weights.body, examples, key, support, True)
            outputs = weights.head(features)
        else:
            outputs, penalty = self._through_network(
                self.whole(weights), examples, key, support, False
            )
        task = self.task
        if (
            self.has_labels
            and may_be_padded(task.support_mask)
            and outputs.shape[1:] == (self.ways,)
        ):
            outputs = jnp.where(jnp.asarray(task.classes) >= 0, outputs, ABSENT)
        return Answer(outputs, penalty)

    def features(self, params: PyTree) -> PyTree:
        """The support set's features under these weights."""
        return self._through_network(params, self.support, self.key_of(0), None, True).outputs

    def _through_network(
        self,
        params: PyTree,
        examples: Examples,
        key: jax.Array,
        support: Examples | None,
        headless: bool,
    ) -> Answer:
        network, real = self.network, self.real(examples)
        if support is None or not (network.is_inductive and network.layout(examples.x).first.norms):
            conditions = Conditions(key, self.training, network.statistics(real=real))
            done = network.forward(params, self.state, examples.x, conditions, headless)
            return Answer(done.outputs, penalty_of(done, real))
        done = self._joint_pass(params, support, examples, key, headless, updating=False)
        own = slice(count(support.x), None)
        return Answer(take(done.outputs, own), penalty_of(done, real, own))

    def episode_pass(self, headless: bool) -> Pass:
        """One pass over the support and then the queries. In training, it updates the state."""
        examples = self.support, queries_of(self.task)
        return self._joint_pass(self.weights, *examples, self.key, headless, self.training)

    def _joint_pass(
        self,
        params: PyTree,
        support: Examples,
        queries: Examples,
        key: jax.Array,
        headless: bool,
        updating: bool,
    ) -> Pass:
        try:
            x = concatenate([scaled(support.x), scaled(queries.x)])
        except TypeError:
            raise InputError(
                "The support and the queries run as one batch here, so they must have one shape. "
                "Pad them, as `distmeta.Sequences` does."
            ) from None
        real = [self.real(each) for each in (support, queries)]
        statistics = self.network.statistics(
            count(support.x), joint(real, support, queries), updating
        )
        conditions = Conditions(key, self.training, statistics)
        return self.network.forward(params, self.state, x, conditions, headless)

    def marks(self, tree: PyTree) -> PyTree:
        """False for the weights that must not adapt, in any part of `tree` like `weights`."""

        def mark(part: PyTree) -> PyTree:
            if self._is_like_weights(part):
                return map_by_path(lambda path, _: path not in self.still, part)
            return True

        return jax.tree.map(mark, tree, is_leaf=self._is_like_weights)

    def moving(self, tree: PyTree) -> PyTree:
        """`tree` with None for those."""
        return only_marked(self.marks(tree), tree)

    def held(self, tree: PyTree) -> PyTree:
        """`tree` with the meta-learned values for those."""

        def hold(part: PyTree) -> PyTree:
            if not self._is_like_weights(part):
                return part
            return updated(self.weights, self.moving(part))

        return jax.tree.map(hold, tree, is_leaf=self._is_like_weights) if self.still else tree

    def _is_like_weights(self, tree: PyTree) -> bool:
        return same_structure(tree, self.weights)


def joint(masks: list[Any], *parts: Examples) -> Any:
    """One mask for the examples of all the parts in turn, or None if none has one."""
    given = [mask for mask in masks if is_mask(mask)]
    if not given:
        return None
    like = given[0].shape[1:]
    whole = (jnp.ones((count(part.x), *like), bool) for part in parts)
    return jnp.concatenate([m if is_mask(m) else w for m, w in zip(masks, whole, strict=True)])


def penalty_of(done: Pass, real: jax.Array | None, rows: slice = slice(None)) -> jax.Array | None:
    """The sum of a pass's penalties. One that has a value for each example counts by its mean."""
    terms = [masked_mean(x[rows], real) if jnp.ndim(x) else x for x in done.penalties]
    return jnp.float32(sum(terms)) if terms else None


def total_loss(scores: Metrics) -> jax.Array:
    """What training minimises."""
    return scores["loss"] + scores["penalty"] if "penalty" in scores else scores["loss"]
