"""A trained few-shot model, which adapts to a user's examples and answers their queries."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import polars as pl

from distmeta.core.episode import Episode, Sequences, take
from distmeta.core.errors import InputError
from distmeta.core.independence import mixes_queries, one_query_at_a_time
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.core.source import Format, Rows
from distmeta.core.targets import has_ways
from distmeta.core.trees import PyTree, by_path
from distmeta.data.episodes.array_format import ArrayFormat
from distmeta.data.episodes.tasks import numbered
from distmeta.data.files.spelling import plain
from distmeta.data.tables.format import Column, TableFormat
from distmeta.models.pretrained.backbone import Backbone
from distmeta.serving import answers, labels
from distmeta.serving.columns import class_columns, target_columns

Answer = Callable[[PyTree, pl.Series | None], pl.DataFrame]  # From inputs and their tasks.


@dataclasses.dataclass(frozen=True)
class Predictor:
    learner: Learner
    meta: Meta
    format: Format
    episode: Episode  # Has the shapes and types of training's.
    backbone: Backbone | None = None
    orders_by_content: bool = True  # False for a model that was saved to go by names alone.

    def adapt(self, support: Any, targets: Any = None) -> "Adapted":
        """Takes labelled examples, as `distmeta predict --support` does or as objects.

        Args:
          support: A path. Or a data frame for a table, a list of images, or an array of inputs.
          targets: For a list or an array, each example's class name or value.
        """
        rows = self.format.support(support, targets)
        x, y = self.inputs(rows), rows.targets
        assert y is not None
        model = dataclasses.replace(self, format=rows.format) if rows.format else self
        if isinstance(self.format, TableFormat):
            return Adapted(model, self._for_table(self.format.target, x, y, _plain(rows.tasks)))
        if rows.tasks is None:
            return Adapted(model, self._for_one_task(x, y))
        # Each task may have classes of its own.
        own = {
            name: self._for_one_task(*take((x, y), i))
            for name, i in _by_name(_plain(rows.tasks)).items()
        }

        def answer(queries: np.ndarray, tasks: pl.Series | None) -> pl.DataFrame:
            asked = _by_name(answers.with_support(tasks, list(own)))
            parts = pl.concat(own[name](take(queries, i), None) for name, i in asked.items())
            return parts[np.argsort(np.concatenate(list(asked.values())))]

        return Adapted(model, answer)

    def inputs(self, rows: Rows) -> PyTree:
        x, like = rows.inputs, self.episode.support_x
        if self.backbone and like.ndim == 2:
            x = self.backbone.encode(x)
        if isinstance(like, Sequences) and isinstance(x, np.ndarray):
            x = Sequences(x, np.ones(x.shape[:2], bool))
        if isinstance(self.format, ArrayFormat) and self.format.mean:  # Signals have any length.
            return x
        _check_shape(x, like, "training's")
        for new, old in zip(*map(jax.tree.leaves, (x, like)), strict=True):
            if old.dtype.kind != "f" and new.dtype.kind == "f":
                raise InputError(f"The model takes {old.dtype} inputs, but these are {new.dtype}.")
        return _in_types_of(like, x)

    def _independent(self, x: PyTree, y: PyTree, *more: Any) -> Learner:
        """The learner, in such a way that no answer depends on the other queries."""
        is_mixed = mixes_queries(self.learner, self.meta, x, y, *more)
        return one_query_at_a_time(self.learner) if is_mixed else self.learner

    def _for_one_task(self, x: PyTree, y: PyTree) -> Answer:
        episode, own_loss, classes = self.episode, self.learner.prediction.own_loss, None
        more: tuple = ()
        # One output for a whole number may be a count, unless the episodes say that it is a class.
        may_count = own_loss and episode.classes is None
        if has_ways(episode.support_y) and not (may_count and self._width == 1):
            x, y, classes = self._labelled(x, y)
            if self.orders_by_content and len(classes) < np.size(episode.classes):
                more = (len(classes),)
        else:
            y, mask = labels.without_gaps(y, episode)
            more = () if mask is None else (None, mask)
        y = labels.as_targets(y, episode.support_y)
        run = answers.one_task(self._independent(x, y, *more), self.meta, x, y, *more)

        def answer(queries: PyTree, tasks: pl.Series | None) -> pl.DataFrame:
            _check_shape(queries, x, "the support's")
            if classes is None:
                return target_columns(run(queries), y, own_loss)
            return class_columns(run(queries), classes)

        return answer

    def _labelled(self, x: PyTree, y: np.ndarray) -> labels.Labelled:
        x, y = labels.without_void(x, y, self.learner.prediction.void_label)
        width = self._width if self.episode.classes is None else 0
        if width and (found := labels.as_numbered(x, y, max(width, 2))):
            return found
        labels.check_not_padding(y, self.episode)
        found = labels.as_named(x, y)
        return labels.in_order_of_content(found) if self.orders_by_content else found

    @functools.cached_property
    def _width(self) -> int:
        """How many outputs an example has, or 0 if labels go by their names alone."""

        def outputs(x: PyTree, y: np.ndarray) -> PyTree:
            return self.learner.predict(self.learner.adapt(self.meta, x, y), x)

        found: Any = jax.eval_shape(outputs, *self.episode[:2]) if self.orders_by_content else None
        return found.size // len(found) if hasattr(found, "size") else 0

    def _for_table(self, target: Column, x: np.ndarray, y: np.ndarray, tasks: pl.Series) -> Answer:
        classes = np.array(target.categories)
        y, ways = target.encoded(y), len(classes) or None
        run = answers.by_task(self._independent(x[:32], y[:32], ways), self.meta, x, y, ways, tasks)

        def answer(queries: np.ndarray, tasks: pl.Series | None) -> pl.DataFrame:
            if len(classes):
                return class_columns(run(queries, tasks), classes).rename({"label": "prediction"})
            return target_columns(target.mean + target.scale * run(queries, tasks).astype(float))

        return answer


@dataclasses.dataclass(frozen=True)
class Adapted:
    model: Predictor
    answer: Answer

    def predict(self, queries: Any) -> pl.DataFrame:
        """A row for each query, as `distmeta predict` writes them. Takes what `adapt` does."""
        if queries is None:
            raise InputError("This model needs --query. Only a graph's has its own nodes to rank.")
        if not (parts := list(map(self._answered, self.model.format.queries(queries)))):
            raise InputError("There are no queries.")
        return pl.concat(parts)

    def _answered(self, rows: Rows) -> pl.DataFrame:
        new = self.answer(
            self.model.inputs(rows), None if rows.tasks is None else _plain(rows.tasks)
        )
        if not np.isfinite(new.select(pl.col(pl.Float64)).to_numpy()).all():
            raise InputError(
                "Adaptation diverged, so these examples must be far from those of training. Check "
                "their units."
            )
        columns = rows.columns.clone()
        for name in (name for name in new.columns if name in columns):
            columns.columns = [
                _unused(name, columns.columns) if x == name else x for x in columns.columns
            ]
        readable = ~pl.int_range(pl.len()).is_in(list(rows.faults))
        return columns.hstack(new.select(pl.when(readable).then(pl.all()).name.keep()))


def _unused(name: str, columns: list[str]) -> str:
    """A new name for a column of the queries that has the name of an answer."""
    return _unused(f"query_{name}", columns) if name in columns else name


def _plain(tasks: pl.Series) -> pl.Series:
    """A task is the same however its name is typed."""
    return tasks.replace({name: plain(name) for name in tasks.unique()})


def _by_name(tasks: pl.Series) -> dict[str, np.ndarray]:
    names, task_of = numbered(tasks)
    return {name: np.flatnonzero(task_of == i) for i, name in enumerate(names)}


def _in_types_of(like: PyTree, x: PyTree) -> PyTree:
    leaves = zip(*map(jax.tree.leaves, (x, like)), strict=True)
    return jax.tree.unflatten(
        jax.tree.structure(x), [a.astype(b.dtype, copy=False) for a, b in leaves]
    )


def _check_shape(x: PyTree, like: PyTree, whose: str) -> None:
    def shapes(tree: PyTree) -> Any:
        if isinstance(x, Sequences) or isinstance(like, Sequences):  # Their lengths may differ.
            return list(jax.tree.leaves(tree)[0].shape[2:])
        found = {"/".join(path): list(a.shape[1:]) for path, a in by_path(tree).items()}
        return found["params"] if hasattr(tree, "shape") else found

    if shapes(x) != shapes(like):
        raise InputError(f"These inputs have shape {shapes(x)}, but {whose} have {shapes(like)}.")
