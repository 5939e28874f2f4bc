"""A flax module, with all that a supervised learner must know to run and score it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.checks import check_fields
from distmeta.data.source import scaled
from distmeta.errors import InputError
from distmeta.learner import Metrics, PyTree
from distmeta.learners import supervised
from distmeta.learners.roles import Roles, assign, either
from distmeta.learners.supervised import Measure
from distmeta.models.conv_block import Running, Statistics
from distmeta.models.forward import Pass, forward


@dataclasses.dataclass(frozen=True)
class Network:
    """Every learner takes one of these, or a bare module for the defaults.

    Attributes:
      module: Maps a batch of inputs to logits or values.
      transductive: Let batch norm use the queries' statistics, as the MAML paper does, so that they
        inform one another. By default the support set gives the statistics.
      running_statistics: Let batch norm use the whole episode in training, and running averages
        afterwards. This is for learners that do not adapt the normalised layers in training.
      head: The name of the module's last layer, with "/" between nested names.
      dtype: What the module computes in. The weights and the loss stay in float32.
      loss: `(outputs, targets) -> loss`. By default cross-entropy for whole-number targets, and
        squared error for others.
      metrics: More such functions to report, in a list or by name.
      frozen: Patterns of the weights that never change, such as "block_0" or "*/bias".
      fine_tune_from: Also freezes all that runs before the first layer that matches this.
      adapted: Patterns of the weights that the inner loop moves. By default, all but the frozen.
      task_offset: In regression, give each task an offset of its own, from its support set's mean
        error. Before any training, a head of zeros then predicts the support mean.
    """

    module: nn.Module
    transductive: bool = False
    running_statistics: bool = False
    head: str = "head"
    dtype: Literal["float32", "bfloat16"] = "float32"
    loss: Measure | None = None
    metrics: Sequence[Measure] | Mapping[str, Measure] = ()
    frozen: Sequence[str] = ()
    fine_tune_from: str | None = None
    adapted: Sequence[str] | None = None
    task_offset: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        supervised.named(self.metrics)
        if self.transductive and self.running_statistics:
            raise InputError(
                "TRANSDUCTIVE and RUNNING_STATISTICS are two sources of batch statistics. Set one "
                "of them to False."
            )

    @property
    def head_path(self) -> tuple[str, ...]:
        return tuple(filter(None, self.head.split("/")))

    def init(self, key: jax.Array, x: jax.Array, headless: bool = False) -> Pass:
        """A first pass over inputs like `x`, which makes the variables."""
        made = self._run(None, x, key, Statistics(running=self._running("read")), headless)
        if self.head != Network.head:
            self.check_head(made)
        return made

    def check_head(self, made: Pass) -> None:
        if self.head_path not in made.layers:
            layers = ", ".join(dict.fromkeys(map("/".join, made.layers[:0:-1])))
            raise InputError(
                f"The model has no layer called {self.head!r}. Set Network.head to its last layer. "
                f"From the last, they are: {layers:.200}"
            )

    def roles(self, x: jax.Array) -> Roles:
        """Which weights are frozen and which do not adapt, when the inputs are like `x`."""
        if not (self.frozen or self.fine_tune_from or self.adapted is not None or self._backbones):
            return Roles()
        return self._roles(x.shape[1:], x.dtype)

    @functools.cached_property
    def _roles(self) -> Callable[..., Roles]:
        @functools.cache
        def roles(shape: tuple[int, ...], dtype: jnp.dtype) -> Roles:
            passes = []
            x = jax.ShapeDtypeStruct((2, *shape), dtype)
            jax.eval_shape(lambda x: passes.append(self.init(jax.random.key(0), x)), x)
            frozen, start = list(self.frozen), self.fine_tune_from
            for backbone in self._backbones if start is None else ():
                start = start or backbone.fine_tune_from
                is_run = any("backbone" in layer for layer in passes[0].layers)
                frozen += ["backbone"] * (start is None and is_run)
            return assign(passes[0], frozen, start, self.adapted)

        return roles

    @functools.cached_property
    def _backbones(self) -> list[Any]:
        """The pretrained ones among the module's fields. Each says how much of it is frozen."""

        def within(module: nn.Module) -> Iterator[Any]:
            for value in vars(module).values():
                if hasattr(type(value), "fine_tune_from"):
                    yield value
                elif isinstance(value, nn.Module) and value is not module.parent:
                    yield from within(value)

        return list(within(self.module))

    def check_layout(self, x: jax.Array) -> None:
        """Refuses batch norm whose rows are not the examples, which would let queries mix."""
        if not (self.transductive or self.running_statistics):
            # No other axis is likely to be a multiple of this prime.
            batch = jax.ShapeDtypeStruct((1009, *x.shape[1:]), x.dtype)
            jax.eval_shape(
                lambda x: self._run(None, x, jax.random.key(0), Statistics(1), False).outputs, batch
            )

    def run(
        self,
        params: PyTree,
        x: jax.Array,
        key: jax.Array | None = None,
        support_x: jax.Array | None = None,
        *,
        averages: PyTree = None,
        headless: bool = False,
    ) -> jax.Array:
        """The outputs for `x`, with dropout on only if there is a key for it.

        If `x` are queries, pass `support_x`: batch norm then takes its statistics from that, run
        through the same weights, unless the network is transductive or has running `averages`.
        """
        variables = {"params": params, "batch_stats": averages or {}}
        is_inductive = not (support_x is None or self.transductive or self.running_statistics)
        if is_inductive and support_x is not None and support_x.shape[1:] == x.shape[1:]:
            statistics = Statistics(len(support_x))
            both = self._run(variables, _joined(support_x, x), key, statistics, headless)
            if both.norms:  # Without batch norm the support is not needed, and XLA drops this pass.
                return both.outputs[len(support_x) :]
        alone = self._run(variables, x, key, Statistics(running=self._running("read")), headless)
        if is_inductive and alone.norms:
            raise InputError("With batch norm, the support and the queries must have one shape.")
        return alone.outputs

    def run_episode(
        self,
        params: PyTree,
        support_x: jax.Array,
        query_x: jax.Array,
        key: jax.Array | None,
        averages: PyTree,
        headless: bool = True,
    ) -> Pass:
        """One pass over the support and then the queries. With a key, it updates `averages`."""
        rows = None if self.transductive or self.running_statistics else len(support_x)
        statistics = Statistics(rows, self._running("read" if key is None else "update"))
        variables = {"params": params, "batch_stats": averages or {}}
        return self._run(variables, _joined(support_x, query_x), key, statistics, headless)

    def averages(self, made: Pass) -> PyTree:
        """The running averages after a pass, if this network keeps any."""
        return made.variables.get("batch_stats", {}) if self.running_statistics else ()

    def mean_loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return supervised.mean_of(self.loss or supervised.default_loss, outputs, y)

    def scores(self, outputs: jax.Array, y: jax.Array, units: jax.Array | None = None) -> Metrics:
        """The mean `loss`, `accuracy` or `mse` where they apply, and the user's metrics.

        All but the loss are in the targets' own `units`, as `Episode` has them.
        """

        def means(measures: Mapping[str, Measure], *arrays: jax.Array) -> Metrics:
            return {name: supervised.mean_of(each, *arrays) for name, each in measures.items()}

        scores = means(supervised.default_metrics(outputs, y), outputs, y)
        scores["loss"] = self.mean_loss(outputs, y)
        if units is not None and "mse" in scores:
            scores["mse"] *= units[1] ** 2  # A large offset would drown the errors in rounding.
            outputs, y = (units[0] + units[1] * values for values in (outputs, y))
        return scores | means(supervised.named(self.metrics), outputs, y)

    def _running(self, use: Running) -> Running:
        return use if self.running_statistics else "ignore"

    def _run(
        self,
        variables: PyTree | None,
        x: jax.Array,
        key: jax.Array | None,
        statistics: Statistics,
        headless: bool,
    ) -> Pass:
        if variables is not None and (frozen := self.roles(x).frozen):
            # No gradient, of any order, then runs back through the layers that are frozen.
            held = jax.lax.stop_gradient(variables["params"])
            variables = {**variables, "params": either(frozen, held, variables["params"])}
        x = scaled(jnp.asarray(x))
        if self.dtype == "bfloat16" and variables is not None:
            params, x = jax.tree.map(_narrowed, (variables["params"], x))
            variables = {**variables, "params": params}
        without = self.head_path if headless else None
        done = forward(self.module, variables, x, key, statistics, without)
        done.outputs = done.outputs.astype(jnp.promote_types(done.outputs.dtype, jnp.float32))
        return done


def as_network(model: nn.Module | Network) -> Network:
    return model if isinstance(model, Network) else Network(model)


def _joined(support_x: jax.Array, query_x: jax.Array) -> jax.Array:
    return jnp.concatenate([scaled(jnp.asarray(x)) for x in (support_x, query_x)])


def _narrowed(x: jax.Array) -> jax.Array:
    return x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x
