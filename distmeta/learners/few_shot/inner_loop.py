"""Adaptation by gradient steps on the support set."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from distmeta.core.checks import Count, InnerSteps, Positive, Rate, check, check_fields
from distmeta.core.episode import Examples, count, take
from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree, updated
from distmeta.gradients.unrolled import Mode, unroll
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe
from distmeta.optimizers.outer import Alias

# A user's own adaptation: `(weights, apply, loss, x, y) -> weights`, where `apply(weights, x)`
# gives outputs and `loss(outputs, y)` their mean loss.
Adaptation = Callable[[PyTree, Callable, Callable, PyTree, PyTree], PyTree]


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

    support = problem.support

    def apply(weights: PyTree, x: PyTree) -> PyTree:
        outputs, penalty = problem.run(weights, problem.part_of_support(x=x), problem.key_of(0))
        if penalty is not None:
            raise InputError(
                "The model adds a penalty to the loss, which an adaptation function would leave "
                "out. Use an InnerLoop."
            )
        return outputs

    def loss(outputs: PyTree, y: PyTree) -> jax.Array:
        return problem.mean_loss(outputs, problem.part_of_support(y=y))

    adapted = inner(weights, apply, loss, support.x, support.y)
    given, returned = (str(jax.tree.structure(tree)) for tree in (weights, adapted))
    if returned != given:
        raise InputError(
            f"An adaptation function must return weights like {given:.200}, but returned "
            f"{returned:.200}."
        )
    return Fit(adapted, observe(weights), observe(adapted))


def descend(
    inner: InnerLoop,
    problem: FewShotProblem,
    weights: PyTree,
    observe: Observe,
    *,
    optimizer: optax.GradientTransformation | None = None,
    state: PyTree | None = None,
    at_step: Callable[[PyTree, ArrayLike], PyTree] = lambda weights, step: weights,
) -> Fit:
    """The inner loop, from `weights`. It carries only those of them that adapt.

    Args:
      optimizer: Takes the place of `inner.at(inner.first_rate)`. It sees `problem.moving(weights)`.
      state: The optimizer's first state for all of `weights`, if not its usual one.
      at_step: Gives all that the model runs with at a step, if that has more than `weights`.
    """

    def whole(moving: PyTree, step: ArrayLike) -> PyTree:
        return at_step(updated(weights, moving), step)

    def loss(moving: PyTree, inputs: tuple[Examples, jax.Array]) -> jax.Array:
        examples, step = inputs
        return problem.support_loss(whole(moving, step), examples, step)

    steps = inner.steps if problem.training or inner.eval_steps is None else inner.eval_steps
    last, last_state, after = unroll(
        loss,
        problem.moving(weights),
        lambda moving, step: (minibatch(inner, problem, step), step),
        optimizer or inner.at(inner.first_rate),
        steps,
        state=problem.moving(state),
        mode=inner.mode if problem.training else "first_order",
        store_every=inner.store_every,
        observe=lambda moving, step: observe(whole(moving, step)),
        finite_at_zero=inner.optimizer is not None,
    )
    last_state = last_state if state is None else updated(state, last_state)
    return Fit(whole(last, max(steps - 1, 0)), observe(at_step(weights, 0)), after, last_state)


def minibatch(inner: InnerLoop, problem: FewShotProblem, step: ArrayLike) -> Examples:
    """The support examples of an inner step. Those left over at the end of an epoch are skipped."""
    support, size, total = problem.support, inner.batch_size, count(problem.support.y)
    if size is None or size >= total:
        return support
    real = problem.real(support)
    real = jnp.ones(total, bool) if real is None else real
    epoch, number = jnp.divmod(step, jnp.maximum(real.sum() // size, 1))
    key = jax.random.fold_in(problem.key_of(2**31), epoch)
    # An example draws by its place among the real ones, so that padding changes no draw.
    draws = jax.vmap(lambda place: jax.random.uniform(jax.random.fold_in(key, place)))(
        real.cumsum()
    )
    order = jnp.argsort(jnp.where(real, draws, 2))
    return take(support, jax.lax.dynamic_slice_in_dim(order, number * size, size))
