"""Loads a trained model, adapts it to a user's examples, and answers their queries."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import polars as pl
from etils import epath

from distmeta.backbone import Backbone
from distmeta.data.array_format import ArrayFormat, as_names
from distmeta.data.record import blank_episode, saved_format
from distmeta.data.source import Episode, Format, Rows
from distmeta.data.splits import plain
from distmeta.data.table_format import Column, TableFormat
from distmeta.data.tasks import numbered
from distmeta.errors import InputError
from distmeta.experiment import check_learner
from distmeta.independence import mixes_queries, one_query_at_a_time
from distmeta.learner import Learner, Meta
from distmeta.named_arrays import unflatten
from distmeta.serving import answers, stored
from distmeta.serving.features import RuleModel, SubspaceModel
from distmeta.serving.ranking import GraphModel

# By the key that each one's learner puts in its record.
_KINDS: dict[str, Any] = {
    "set_transformer": GraphModel,
    "subspace": SubspaceModel,
    "rule": RuleModel,
}

Answer = Callable[[np.ndarray, pl.Series | None], pl.DataFrame]  # From inputs and their tasks.


def load(
    path: epath.PathLike, learner: Learner | None = None
) -> "Model | GraphModel | SubspaceModel | RuleModel":
    """Opens an export, or a run directory's best checkpoint.

    Args:
      learner: Needed for a few-shot run that was started from Python, which has no config.
    """
    found = stored.read(path)
    if "optimizer" in found.record:
        raise InputError(
            f"{found.path} holds a learned optimizer, which labels nothing. Open it with "
            "distmeta.load_optimizer."
        )
    for key, kind in _KINDS.items():
        if key in found.record:
            return kind.of(found)
    backbone = backbone_of(found)
    if learner is None:
        if not (found.path / stored.CONFIG).exists():
            raise InputError(
                f"{found.path} was trained from Python, and holds no config. Open it with "
                "distmeta.load(path, learner)."
            )
        from distmeta.config.portable import learner_of

        learner = learner_of(found.path / stored.CONFIG, backbone.name if backbone else None)
    if not (learner.adapt and learner.predict and found.record["episode"]):
        raise InputError(f"The learner of {found.path} does not label new inputs.")
    if learner.protocol == "transductive":
        raise InputError("Give a learner with transductive=False, so that queries stay apart.")
    episode = blank_episode(found.record)
    like = jax.eval_shape(lambda key: learner.init(key, episode), jax.random.key(0))
    meta = jax.device_put(unflatten(found.arrays, like, "meta."))
    check_learner(found.record, learner, meta)
    by_content = found.record.get("class_order") == "content"
    return Model(learner, meta, saved_format(found.record), episode, backbone, by_content)


def backbone_of(found: stored.Stored) -> Backbone | None:
    """The pretrained backbone that the model was trained with, if any."""
    format = found.record["preprocessing"] or {}
    if not format.get("backbone"):
        return None
    is_export = (found.path / stored.MANIFEST).exists()
    name = str(found.path / stored.BACKBONE) if is_export else format["backbone"]
    backbone = Backbone(name, image_size=format["decoding"]["size"], as_plain=True)
    if backbone.format.backbone_sha256 != format["backbone_sha256"]:
        raise InputError(f"The backbone {name} is not the one that the model was trained with.")
    return backbone


@dataclasses.dataclass(frozen=True)
class Model:
    learner: Learner
    meta: Meta
    format: Format
    episode: Episode  # Has the shapes and types of training's.
    backbone: Backbone | None = None
    orders_by_content: bool = True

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
            name: self._for_one_task(x[i], y[i]) for name, i in _by_name(_plain(rows.tasks)).items()
        }

        def answer(queries: np.ndarray, tasks: pl.Series | None) -> pl.DataFrame:
            asked = _by_name(answers.with_support(tasks, list(own)))
            parts = pl.concat(own[name](queries[i], None) for name, i in asked.items())
            return parts[np.argsort(np.concatenate(list(asked.values())))]

        return Adapted(model, answer)

    def inputs(self, rows: Rows) -> np.ndarray:
        x, like = rows.inputs, self.episode.support_x
        if self.backbone and like.ndim == 2:
            x = self.backbone.encode(x)
        are_signals = isinstance(self.format, ArrayFormat) and self.format.mean
        if not are_signals:  # Those may have any length.
            _check_shape(x, like, "training's")
        if like.dtype.kind != "f" and x.dtype.kind == "f":
            raise InputError(f"The model takes {like.dtype} inputs, but these are {x.dtype}.")
        return x.astype(like.dtype, copy=False)

    def _apart(self, x: np.ndarray, y: np.ndarray, *ways: int | None) -> Learner:
        """The learner, in such a way that no answer depends on the other queries."""
        is_mixed = mixes_queries(self.learner, self.meta, x, y, *ways)
        return one_query_at_a_time(self.learner) if is_mixed else self.learner

    def _for_one_task(self, x: np.ndarray, y: np.ndarray) -> Answer:
        like, classes = self.episode.support_y, None
        if like.dtype.kind != "f":
            classes, y = np.unique(as_names(y), return_inverse=True)
            if len(classes) < 2:
                raise InputError(f"A support set needs two classes, but has only {classes[0]}.")
            if self.orders_by_content:
                classes, x, y = _in_order_of_content(classes, x, y)
        elif y.dtype.kind not in "biuf" or y[0].size != like[0].size or not np.isfinite(y).all():
            raise InputError(f"Each target must be finite numbers of shape {list(like.shape[1:])}.")
        y = y.astype(like.dtype).reshape(-1, *like.shape[1:])
        run = answers.one_task(self._apart(x, y), self.meta, x, y)

        def answer(queries: np.ndarray, tasks: pl.Series | None) -> pl.DataFrame:
            _check_shape(queries, x, "the support's")
            return _values(run(queries)) if classes is None else _labels(run(queries), classes)

        return answer

    def _for_table(self, target: Column, x: np.ndarray, y: np.ndarray, tasks: pl.Series) -> Answer:
        classes = np.array(target.categories)
        y, ways = target.encoded(y), len(classes) or None
        run = answers.by_task(self._apart(x[:32], y[:32], ways), self.meta, x, y, ways, tasks)

        def answer(queries: np.ndarray, tasks: pl.Series | None) -> pl.DataFrame:
            if len(classes):
                return _labels(run(queries, tasks), classes).rename({"label": "prediction"})
            return _values(target.mean + target.scale * run(queries, tasks).astype(float))

        return answer


@dataclasses.dataclass(frozen=True)
class Adapted:
    model: Model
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
    """For a column of the queries that has the name of an answer."""
    return _unused(f"query_{name}", columns) if name in columns else name


def _plain(tasks: pl.Series) -> pl.Series:
    """A task is the same however its name is typed."""
    return tasks.replace({name: plain(name) for name in tasks.unique()})


def _in_order_of_content(
    classes: np.ndarray, x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A fixed head's outputs differ from each other, so no class may get its own by its name."""
    rows = np.argsort([hashlib.sha256(row.tobytes()).hexdigest() for row in x], kind="stable")
    order = np.argsort(np.unique(y[rows], return_index=True)[1])
    return classes[order], x[rows], np.argsort(order)[y[rows]]


def _labels(logits: np.ndarray, classes: np.ndarray) -> pl.DataFrame:
    logits = logits[:, : len(classes)].astype(float)  # A fixed head may have outputs to spare.
    odds = np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    return pl.DataFrame({"label": pl.Series(classes)[logits.argmax(1)], "probability": 1 / odds})


def _values(outputs: np.ndarray) -> pl.DataFrame:
    values = outputs.astype(float).reshape(len(outputs), -1)
    numbers = [""] if values.shape[1] == 1 else [f"_{i}" for i in range(values.shape[1])]
    return pl.DataFrame(values, [f"prediction{number}" for number in numbers], orient="row")


def _by_name(tasks: pl.Series) -> dict[str, np.ndarray]:
    names, task_of = numbered(tasks)
    return {name: np.flatnonzero(task_of == i) for i, name in enumerate(names)}


def _check_shape(x: np.ndarray, like: np.ndarray, whose: str) -> None:
    if x.shape[1:] != like.shape[1:]:
        raise InputError(
            f"These inputs have shape {list(x.shape[1:])}, but {whose} have {list(like.shape[1:])}."
        )
