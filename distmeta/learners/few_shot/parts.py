"""The parts of a few-shot method that are its own, and how they meet a task."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax

from distmeta.core.episode import (
    Episode,
    count,
    queries_of,
    support_of,
    with_examples,
)
from distmeta.core.errors import InputError
from distmeta.core.meta import Meta
from distmeta.core.targets import has_ways, is_whole, kind_of
from distmeta.core.trees import PyTree
from distmeta.learners.few_shot import model_state, offsets, padding
from distmeta.learners.few_shot.embedding import on_features, on_the_head
from distmeta.learners.few_shot.problem import (
    Answer,
    FewShotProblem,
    Fit,
    Observe,
    unobserved,
)
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.model import Pass, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodParts:
    """The fields of a `Method`.

    Attributes:
      name: For messages, and to recognise the method when a run is resumed.
      network: A `Network`, or a bare model for the defaults. Its weights are
        `meta.params["model"]`.
      fit: `(meta, problem, observe) -> Fit`, from the support set of a `FewShotProblem`.
      apply: `(fitted weights, inputs, dropout key) -> outputs`, if those are not the model's.
      extend: `(meta, first pass, task) -> meta` adds the method's own meta-parameters.
      model_weights: `(meta) ->` all of the model's weights, if `extend` has moved some of them.
      embeds: The network's body runs once, and the method works on the features.
      own_head: The method builds a head for each task, so the network's is left out.
      regresses: It can fit values as well as classes.
      adapts_some: It can leave weights out of the inner loop, and still meta-train them.
      settings, learned: As `Learner`'s.
    """

    name: str
    network: Network
    fit: Callable[[Meta, FewShotProblem, Observe], Fit]
    apply: Callable[..., PyTree] | None = None
    extend: Callable[[Meta, Pass, Episode], Meta] = lambda meta, first_pass, task: meta
    model_weights: Callable[[Meta], PyTree] = lambda meta: meta.params["model"]
    embeds: bool = False
    own_head: bool = False
    regresses: bool = True
    adapts_some: bool = True
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    learned: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "network", as_network(self.network))

    def first_meta(self, key: jax.Array, task: Episode, learn_offset: bool) -> Meta:
        made = self.network.init(key, task.support_x, self.is_headless(task.support_y))
        if not jax.tree.leaves(made.params):
            raise InputError(f"{self.name} has nothing to learn: the model has no weights to use.")
        params = {"model": made.params}
        params |= offsets.first_params() if learn_offset and self.has_offset(task) else {}
        params, own = self.extend(Meta(params), made, task)
        return Meta(params, model_state.packed(self.network, own, made.state))

    def problem(
        self, meta: Meta, task: Episode, key: jax.Array, training: bool
    ) -> tuple[FewShotProblem, Callable[[], State]]:
        """The task as `fit` sees it, and a way to get the model's state after this task."""
        problem = self.problem_on_inputs(meta, task, key, training)
        fit_key, body_key = jax.random.split(key) if self.embeds else (key, key)
        whole = dataclasses.replace(problem, weights=self.model_weights(meta), key=body_key)
        headless = self.embeds or self.is_headless(task.support_y)
        body = functools.cache(lambda: whole.episode_pass(headless))
        if self.embeds:
            problem = dataclasses.replace(problem, key=fit_key)
            has_head = self.own_head or self.apply is not None
            problem = (on_features if has_head else on_the_head)(problem, body())
        if self.apply is not None:
            problem = _answering_by(self.apply, problem)
        if self.has_offset(task):
            real = problem.real(problem.support)
            rows = count(task.support_y) if real is None else real.sum()
            problem = dataclasses.replace(problem, share=offsets.share(meta.params, rows))
        return problem, lambda: body().state if whole.state else {}

    def problem_on_inputs(
        self, meta: Meta, task: Episode, key: jax.Array, training: bool
    ) -> FewShotProblem:
        network, has_labels = self.network, self.has_labels(task)
        task = padding.without_void(task, network.void_label)
        parts = (padding.harmless(part(task), has_labels) for part in (support_of, queries_of))
        task = with_examples(task, *parts)
        ways = len(task.classes) if has_ways(task.support_y) and task.classes is not None else None
        still, state = network.layout(task.support_x).roles.still, self.split(meta)[1]
        weights = meta.params["model"]
        return FewShotProblem(network, task, has_labels, ways, key, training, weights, still, state)

    def fitted(self, meta: Meta, problem: FewShotProblem, observe: Observe = unobserved) -> Fit:
        fit = self.fit(self.split(meta)[0], problem, observe)
        return fit._replace(weights=problem.held(fit.weights))

    def split(self, meta: Meta) -> tuple[Meta, State]:
        """The meta-parameters with the method's own shared state, and the model's state."""
        own, state = model_state.unpacked(self.network, meta.shared)
        return Meta(meta.params, own), state

    def is_headless(self, y: PyTree) -> bool:
        """Whether the model's own head is left out, for targets like `y`."""
        return self.own_head and (self.embeds or has_ways(y))

    def has_labels(self, task: Episode) -> bool:
        """Whether the targets are one array of classes, in which a negative one marks padding."""
        if self.is_headless(task.support_y):
            return has_ways(task.support_y)
        outputs = self.network.layout(task.support_x).first.outputs
        return kind_of(outputs, task.support_y) == "classes"

    def has_offset(self, task: Episode) -> bool:
        return self.network.task_offset and not is_whole(task.support_y)


def _answering_by(apply: Callable[..., PyTree], problem: FewShotProblem) -> FewShotProblem:
    def answer(fitted: PyTree, x: PyTree, key: jax.Array) -> Answer:
        return Answer(apply(fitted, x, key if problem.training else None))

    return dataclasses.replace(problem, answer=answer)
