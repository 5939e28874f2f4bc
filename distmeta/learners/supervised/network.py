"""A user's model, with all that a supervised learner must know to run and score it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.core.checks import check_fields
from distmeta.core.episode import UNPADDED, count, scaled
from distmeta.core.errors import InputError
from distmeta.core.scoring import Metrics
from distmeta.core.targets import kind_of
from distmeta.core.trees import Path, PyTree, assembled, map_by_path, selected
from distmeta.learners.supervised import measures
from distmeta.learners.supervised.measures import Measure
from distmeta.learners.supervised.roles import Roles, assign
from distmeta.models.adapters import Module, as_model
from distmeta.models.functions import Functions
from distmeta.models.model import Conditions, Model, Pass, State, Statistics

# No other axis of a model is likely to be a multiple of this prime, so it shows where examples lie.
_ROWS = 1009


class Layout(NamedTuple):
    """What a network is for inputs of some shape."""

    first: Pass  # Of shapes, without values.
    roles: Roles


@dataclasses.dataclass(frozen=True)
class Network:
    """Every few-shot learner takes one of these, or a bare model for the defaults.

    Attributes:
      module: Maps a batch of inputs to logits or values. It is a linen module, an NNX module, or
        functions `(init, apply)` or `(init, apply, features)`.
      transductive: Let batch norm use the queries' statistics, as the MAML paper does, so that they
        inform one another. By default the support set gives the statistics.
      running_statistics: Let batch norm use the whole episode in training, and running averages
        afterwards. This is for learners that do not adapt the normalised layers in training.
      head: The name of the model's last layer, with "/" between nested names. With None, the
        model's outputs serve as its features.
      dtype: What the model computes in. The weights and the loss stay in float32.
      loss: `(outputs, targets) -> loss`. By default cross-entropy for whole-number targets, and
        squared error for others. Checkpoints are ranked by your own loss.
      metrics: More such functions to report, in a list or by name.
      frozen: Patterns of the weights that never change, such as "block_0" or "*/bias".
      fine_tune_from: Also freezes all that runs before the first layer that matches this.
      adapted: Patterns of the weights that the inner loop moves. By default, all but the frozen.
      task_offset: In regression, give each task an offset of its own, from its support set's mean
        error. Before any training, a head of zeros then predicts the support mean.
      void_label: A label that is not to be scored, such as 255 in a segmentation or a padding
        token. Negative labels never are.
    """

    module: Module
    transductive: bool = False
    running_statistics: bool = False
    head: str | None = "head"
    dtype: Literal["float32", "bfloat16"] = "float32"
    loss: Measure | None = None
    metrics: Sequence[Measure] | Mapping[str, Measure] = ()
    frozen: Sequence[str] = ()
    fine_tune_from: str | None = None
    adapted: Sequence[str] | None = None
    task_offset: bool = False
    void_label: int | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        measures.named(self.metrics)
        if isinstance(self.model, Functions) and self.fine_tune_from:
            raise InputError(
                "Plain functions do not tell in which order their layers run, so FINE_TUNE_FROM "
                "cannot apply. List the layers in FROZEN."
            )
        if self.transductive and self.running_statistics:
            raise InputError(
                "TRANSDUCTIVE and RUNNING_STATISTICS are two sources of batch statistics. Set one "
                "of them to False."
            )

    @functools.cached_property
    def model(self) -> Model:
        return as_model(self.module)

    @property
    def head_path(self) -> Path | None:
        return None if self.head is None else tuple(filter(None, self.head.split("/")))

    @property
    def is_inductive(self) -> bool:
        """Whether batch norm takes its statistics from the support set alone."""
        return not (self.transductive or self.running_statistics)

    def statistics(
        self, rows: int | None = None, real: Any = None, updating: bool = False
    ) -> Statistics:
        """Batch norm's statistics for a batch that begins with so many support rows."""
        if self.running_statistics:
            return Statistics(None, "update" if updating else "read", real)
        return Statistics(None if self.transductive else rows, "ignore", real)

    def init(self, key: jax.Array, x: PyTree, headless: bool = False) -> Pass:
        """Makes the weights for inputs like `x`; if `headless`, only those before the head."""
        self.layout(x)
        made = self._first_pass(key, x, self.statistics())
        return self._kept(made, headless)

    def forward(
        self,
        params: PyTree,
        state: State,
        x: PyTree,
        conditions: Conditions,
        headless: bool = False,
    ) -> Pass:
        """One pass. `headless`, its outputs are the features, and the head needs no weights."""
        first, roles = self.layout(x)
        if headless:
            # The compiler drops whatever these zeros feed.
            params = assembled(first.params, params)
            state = assembled(self._kept_state(first, []), state)
            conditions = conditions._replace(head=self.head_path)
        if roles.frozen:  # No gradient, of any order, then runs back through the frozen layers.
            hold = jax.lax.stop_gradient
            params = map_by_path(lambda path, x: hold(x) if path in roles.frozen else x, params)
        x = scaled(jax.tree.map(jnp.asarray, x))
        if self.dtype == "bfloat16":
            params, x = jax.tree.map(_narrowed, (params, x))
        return self._kept(self.model.run(params, state, x, conditions), headless)

    def run(self, params: PyTree, x: PyTree, key: jax.Array | None = None) -> PyTree:
        """The outputs of a model without state, with dropout on only if there is a key for it."""
        conditions = Conditions(jax.random.key(0) if key is None else key, key is not None)
        return self.forward(params, {}, x, conditions).outputs

    def layout(self, x: PyTree) -> Layout:
        """The layout for inputs like `x`. It refuses a model whose needs cannot be met."""
        leaves, structure = jax.tree.flatten(x)
        shapes = structure, tuple((leaf.shape[1:], jnp.result_type(leaf)) for leaf in leaves)
        if shapes not in self._layouts:
            rows = _ROWS if self.is_inductive else max(count(x), 2)
            like = [jax.ShapeDtypeStruct((rows, *shape), dtype) for shape, dtype in shapes[1]]
            self._layouts[shapes] = self._layout(jax.tree.unflatten(structure, like))
        return self._layouts[shapes]

    def check_head(self, layers: Sequence[Path]) -> None:
        if self.head_path not in layers:
            names = ", ".join(dict.fromkeys(map("/".join, layers[:0:-1])))
            raise InputError(
                f"The model has no layer called {self.head!r}. Set Network.head to its last layer. "
                f"From the last, they are: {names:.200}"
            )

    def mean_loss(self, outputs: PyTree, y: PyTree, mask: Any = UNPADDED) -> jax.Array:
        if self.loss is None:
            return measures.default_scores(outputs, y, mask)["loss"]
        return measures.mean_of(self.loss, outputs, y, mask)

    def scores(
        self, outputs: PyTree, y: PyTree, mask: Any = UNPADDED, units: jax.Array | None = None
    ) -> Metrics:
        """The mean `loss`, `accuracy` or `mse` where they apply, and the user's metrics.

        All but the loss are in the targets' own `units`, as `Episode` has them.
        """
        scores = measures.default_scores(outputs, y, mask)
        if self.loss is not None:
            # What one output means for a whole number is then up to that loss, as in a hinge.
            scores = {} if kind_of(outputs, y) == "binary" else scores
            scores["loss"] = self.mean_loss(outputs, y, mask)
        if units is not None and "mse" in scores:
            scores["mse"] *= units[1] ** 2  # A large offset would drown the errors in rounding.
            outputs, y = (units[0] + units[1] * values for values in (outputs, y))
        own = measures.named(self.metrics).items()
        return scores | {name: measures.mean_of(metric, outputs, y, mask) for name, metric in own}

    @functools.cached_property
    def _layouts(self) -> dict[tuple, Layout]:
        return {}

    def _layout(self, x: PyTree) -> Layout:
        passes = []

        def arrays(x: PyTree) -> dict[str, PyTree]:
            passes.append(self._first_pass(jax.random.key(0), x, self.statistics(rows=1)))
            names = "outputs", "params", "state", "penalties", "features"
            return {name: getattr(passes[0], name) for name in names}

        shapes = jax.eval_shape(arrays, x)
        first = dataclasses.replace(passes[0], head=None, **shapes)
        if self.head not in (None, Network.head):
            self.check_head(first.layers)
        if odd := [each.shape for each in first.penalties if each.shape not in ((), (count(x),))]:
            raise InputError(
                f"A penalty must be one number, or one for each example, but for {count(x):,} "
                f"examples one has shape {list(odd[0])}. Sum it over its other axes."
            )
        frozen, start = list(self.frozen), self.fine_tune_from
        for backbone in self._backbones if start is None else ():
            start = start or backbone.fine_tune_from
            is_run = any("backbone" in layer for layer in first.layers)
            frozen += ["backbone"] * (start is None and is_run)
        return Layout(first, assign(first, frozen, start, self.adapted))

    def _first_pass(self, key: jax.Array, x: PyTree, statistics: Statistics) -> Pass:
        x = scaled(jax.tree.map(jnp.asarray, x))
        return self.model.init(x, Conditions(key, False, statistics, self.head_path))

    def _kept(self, done: Pass, headless: bool) -> Pass:
        """Without the weights and the state that are not in use, and with outputs in float32."""
        unused: list[Path] = []
        outputs, params = done.outputs, done.params
        if headless and (self.head_path in done.layers or done.features is not None):
            self._check_features(done)
            before = done.layers[: [*done.layers, self.head_path].index(self.head_path)]
            outputs, unused = done.features, [x for x in done.layers if x not in before]
            params = selected(params, lambda path: not _is_within(path, unused))
        outputs, state = jax.tree.map(_widened, outputs), self._kept_state(done, unused)
        return dataclasses.replace(done, outputs=outputs, params=params, state=state)

    def _kept_state(self, done: Pass, unused: list[Path]) -> State:
        averages = [] if self.running_statistics else done.norms
        return selected(done.state, lambda path: not _is_within(path[1:], unused + averages))

    def _check_features(self, done: Pass) -> None:
        if done.features is None or done.calls_of(self.head_path) > 1 + (done.params is not None):
            raise InputError(
                f"This learner works on the input of the layer {self.head!r}, so the model must "
                "call that once, and outside any scan. Plain functions must come as (init, apply, "
                "features). Or set Network.head=None, to work on the model's outputs."
            )

    @functools.cached_property
    def _backbones(self) -> list[Any]:
        """The pretrained ones among the module's fields. Each says how much of it is frozen."""

        def within(module: nn.Module) -> Iterator[Any]:
            for value in vars(module).values():
                if hasattr(type(value), "fine_tune_from"):
                    yield value
                elif isinstance(value, nn.Module) and value is not module.parent:
                    yield from within(value)

        return list(within(self.module)) if isinstance(self.module, nn.Module) else []


def as_network(model: Module | Network) -> Network:
    return model if isinstance(model, Network) else Network(model)


def _is_within(path: Path, layers: Sequence[Path]) -> bool:
    return any(path[: len(layer)] == layer for layer in layers)


def _narrowed(x: jax.Array) -> jax.Array:
    return x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _widened(x: jax.Array) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if is_float else x
