"""Adaptation by gradient steps on the support set."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from distmeta.checks import Count, InnerSteps, Positive, Rate, check, check_fields
from distmeta.errors import InputError
from distmeta.gradients.unrolled import Mode, unroll
from distmeta.learner import PyTree
from distmeta.learners.few_shot import FewShotProblem, Fit, Observe
from distmeta.learners.roles import either, sparing
from distmeta.optimizers.inner import differentiable
from distmeta.optimizers.outer import Alias

# A user's own adaptation: `(weights, apply, loss, x, y) -> weights`, where `apply(weights, x)`
# gives outputs and `loss(outputs, y)` their mean loss.
Adaptation = Callable[[PyTree, Callable, Callable, jax.Array, jax.Array], PyTree]


@dataclasses.dataclass(frozen=True)
class InnerLoop:
    """How a learner descends on the mean support loss.

    Attributes:
      rate: The step size. It is 0.01 if neither this nor the optimizer gives one.
      steps: In training.
      eval_steps: In evaluation and `adapt`, if they differ.
      optimizer: An optax alias that is called with `rate`, or a finished transformation. By
        default, plain gradient descent.
      batch_size: Support examples in a step, drawn in shuffled epochs. By default, all.
      clip_norm: The largest norm of a gradient, so that no task can make the loop diverge.
      store_every: Keep the weights of one step in so many for the backward pass, and recompute the
        rest. The default is 1 up to 100 steps, and the square root of the steps beyond.
      mode: "reverse" gives the gradient of "mixed" with no forward-mode derivative, but keeps every
        step's activations. "first_order" treats the inner gradients as constants.
    """

    rate: Rate | None = None
    steps: InnerSteps = 1
    eval_steps: InnerSteps | None = None
    optimizer: Alias | optax.GradientTransformation | None = None
    batch_size: Count | None = None
    store_every: Count | None = None
    mode: Mode = "mixed"
    clip_norm: Positive | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self._is_finished and self.rate is not None:
            raise InputError(
                f"INNER_RATE is {self.rate}, but INNER_OPTIMIZER already has a rate. Name the "
                "optimizer without calling it, as in @optax.adam, or set INNER_RATE=None."
            )
        check("What INNER_OPTIMIZER returns", self.at(1.0), optax.GradientTransformation)

    @property
    def first_rate(self) -> float:
        """The factor by which the optimizer's updates differ from those of `at(1)`."""
        return 1.0 if self._is_finished else 0.01 if self.rate is None else self.rate

    def at(self, rate: float) -> optax.GradientTransformation:
        optimizer = self.optimizer if self._is_finished else (self.optimizer or optax.sgd)(rate)
        if self.clip_norm is None:
            return optimizer
        return optax.chain(optax.clip_by_global_norm(self.clip_norm), optimizer)

    @property
    def _is_finished(self) -> bool:
        return isinstance(self.optimizer, optax.GradientTransformation)


ONE_STEP = InnerLoop()


def adapt(
    inner: InnerLoop | Adaptation, problem: FewShotProblem, weights: PyTree, observe: Observe
) -> Fit:
    """Runs the built-in loop, or the user's function as if it were one step."""
    if isinstance(inner, InnerLoop):
        return descend(inner, problem, weights, observe)

    def apply(weights: PyTree, x: jax.Array) -> jax.Array:
        return problem.apply(weights, x, problem.dropout_key(0), None)

    task = problem.task
    loss = functools.partial(problem.support_loss, share=problem.share)
    adapted = inner(weights, apply, loss, task.support_x, task.support_y)
    given, returned = (str(jax.tree.structure(tree)) for tree in (weights, adapted))
    if returned != given:
        raise InputError(
            f"An adaptation function must return weights like {given:.200}, but returned "
            f"{returned:.200}."
        )
    adapted = either(problem.still, weights, adapted)
    return Fit(adapted, observe(weights), observe(adapted))


def descend(
    inner: InnerLoop,
    problem: FewShotProblem,
    weights: PyTree,
    observe: Observe,
    *,
    optimizer: optax.GradientTransformation | None = None,
    state: PyTree | None = None,
    fixed: Callable[[jax.Array], PyTree] = lambda step: {},
) -> Fit:
    """The inner loop, from `weights`.

    Args:
      optimizer: Takes the place of `inner.at(inner.first_rate)`.
      state: The optimizer's first state, if not its usual one.
      fixed: The rest of the model's weights at each step. They do not adapt.
    """
    steps = inner.steps if problem.training or inner.eval_steps is None else inner.eval_steps
    mode = inner.mode if problem.training else "first_order"
    optimizer = optimizer or inner.at(inner.first_rate)
    if inner.optimizer is not None and mode != "first_order":
        optimizer = differentiable(optimizer)
    if problem.still:
        optimizer = sparing(problem.still, optimizer)

    def inputs(step: jax.Array) -> tuple:
        return (
            *minibatch(inner, problem, step),
            problem.dropout_key(step),
            fixed(step),
            problem.share,
        )

    def loss(weights: PyTree, inputs: tuple) -> jax.Array:
        x, y, key, rest, share = inputs
        return problem.support_loss(problem.apply(_merged(weights, rest), x, key, None), y, share)

    def whole(weights: PyTree, step: jax.typing.ArrayLike) -> PyTree:
        return _merged(weights, fixed(jnp.asarray(step)))

    last, state, after = unroll(
        loss,
        weights,
        inputs,
        optimizer,
        steps,
        state=state,
        mode=mode,
        store_every=inner.store_every,
        observe=lambda weights, step: observe(whole(weights, step)),
    )
    return Fit(whole(last, max(steps - 1, 0)), observe(whole(weights, 0)), after, state)


def minibatch(
    inner: InnerLoop, problem: FewShotProblem, step: jax.typing.ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The support examples of an inner step. Those left over at the end of an epoch are skipped."""
    x, y, size = problem.task.support_x, problem.task.support_y, inner.batch_size
    if size is None or size >= len(y):
        return x, y
    epoch, number = jnp.divmod(step, len(y) // size)
    key = jax.random.fold_in(jax.random.fold_in(problem.key, 2**31), epoch)
    order = jax.random.permutation(key, len(y))
    rows = jax.lax.dynamic_slice_in_dim(order, number * size, size)
    return jnp.asarray(x)[rows], jnp.asarray(y)[rows]


def _merged(weights: PyTree, rest: PyTree) -> PyTree:
    if not rest:
        return weights
    flat = traverse_util.flatten_dict
    return traverse_util.unflatten_dict(flat(weights) | flat(rest))
