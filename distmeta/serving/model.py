"""Loads a trained model, adapts it to a user's examples, and answers their queries."""

import dataclasses
from typing import Any

import jax
import numpy as np
import polars as pl
from etils import epath

from distmeta.backbone import Backbone
from distmeta.data.array_format import as_names
from distmeta.data.files import some
from distmeta.data.record import blank_episode, saved_format
from distmeta.data.source import Episode, Format, Rows
from distmeta.errors import InputError
from distmeta.learner import Learner, Meta
from distmeta.runtime.arrays import unflatten
from distmeta.serving import answers, stored


def load(path: epath.PathLike, learner: Learner | None = None) -> "Model":
    """Opens an export, or a run directory's best checkpoint.

    Args:
      learner: Needed for a run that was started from Python, which has no config.
    """
    found = stored.read(path)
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
    return Model(learner, meta, saved_format(found.record), episode, backbone)


def backbone_of(found: stored.Stored) -> Backbone | None:
    """The pretrained backbone that the model was trained with, if any."""
    format = found.record["preprocessing"] or {}
    if not format.get("backbone"):
        return None
    is_export = (found.path / stored.MANIFEST).exists()
    name = str(found.path / stored.BACKBONE) if is_export else format["backbone"]
    backbone = Backbone(name, image_size=format["decoding"]["size"])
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

    def adapt(self, support: Any, targets: Any = None) -> "Adapted":
        """Takes labelled examples, as `distmeta predict --support` does or as objects.

        Args:
          support: A path. Or a data frame for a table, a list of images, or an array of inputs.
          targets: For a list or an array, each example's class name or value.
        """
        rows = self.format.support(support, targets)
        x, classes = self.inputs(rows), None
        assert rows.targets is not None
        if self.episode.support_y.dtype.kind == "f":
            y = self._values(rows.targets)
        else:
            classes, y = self._classes(as_names(rows.targets))
        ways = None if classes is None else len(classes)
        if rows.tasks is None:
            return Adapted(self, classes, answers.one_task(self.learner, self.meta, x, y, ways))
        answer = answers.by_task(self.learner, self.meta, x, y, ways, rows.tasks)
        return Adapted(self, classes, answer)

    def inputs(self, rows: Rows) -> np.ndarray:
        x, like = rows.inputs, self.episode.support_x
        if self.backbone and like.ndim == 2:
            x = self.backbone.encode(x)
        any_length = bool(getattr(self.format, "mean", ()))  # Signals.
        if x.shape[1:] != like.shape[1:] and not any_length:
            raise InputError(
                f"The model takes inputs of shape {list(like.shape[1:])}, but these have "
                f"{list(x.shape[1:])}."
            )
        if like.dtype.kind != "f" and x.dtype.kind == "f":
            raise InputError(f"The model takes {like.dtype} inputs, but these are {x.dtype}.")
        return x.astype(like.dtype, copy=False)

    @property
    def units(self) -> tuple[float, float]:
        target = getattr(self.format, "target", None)
        return (target.mean, target.scale) if target else (0.0, 1.0)

    def _values(self, targets: np.ndarray) -> np.ndarray:
        shape = self.episode.support_y.shape[1:]
        fits = targets.dtype.kind in "biuf" and targets[0].size == np.prod(shape)
        if not (fits and np.isfinite(targets).all()):
            raise InputError(f"Each target must be finite numbers of shape {list(shape)}.")
        return ((targets - self.units[0]) / self.units[1]).astype(np.float32).reshape(-1, *shape)

    def _classes(self, names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The classes in the order of the outputs, and each example's number."""
        if target := getattr(self.format, "target", None):
            classes = np.array(target.categories)
            if unknown := np.setdiff1d(names, classes).tolist():
                raise InputError(
                    f"The support has the classes {some(unknown)}, but the model was trained "
                    f"with {some(target.categories, 10)}."
                )
        elif len(classes := np.unique(names)) < 2:
            raise InputError(f"The support needs two classes or more, but has only {classes[0]}.")
        return classes, np.searchsorted(classes, names).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Adapted:
    model: Model
    classes: np.ndarray | None  # Their names.
    answer: answers.Answer

    def predict(self, queries: Any) -> pl.DataFrame:
        """A row for each query, as `distmeta predict` writes them. Takes what `adapt` does."""
        return pl.concat(map(self._answered, self.model.format.queries(queries)))

    def _answered(self, rows: Rows) -> pl.DataFrame:
        outputs = self.answer(self.model.inputs(rows), rows.tasks).astype(float)
        if not np.isfinite(outputs).all():
            raise InputError(
                "Adaptation diverged, so these examples must be far from those of training. Check "
                "their units."
            )
        is_table = hasattr(self.model.format, "target")
        if self.classes is None:
            values = self.model.units[0] + self.model.units[1] * outputs.reshape(len(outputs), -1)
            numbers = [""] if values.shape[1] == 1 else [f"_{i}" for i in range(values.shape[1])]
            new = pl.DataFrame(values, [f"prediction{n}" for n in numbers], orient="row")
        else:
            outputs = outputs[:, : len(self.classes)]  # A fixed head may have outputs to spare.
            odds = np.exp(outputs - outputs.max(1, keepdims=True)).sum(1)
            label = "prediction" if is_table else "label"
            new = pl.DataFrame({label: self.classes[outputs.argmax(1)], "probability": 1 / odds})
        if taken := [name for name in new.columns if name in rows.columns.columns]:
            raise InputError(f"The queries have a column {taken[0]!r} already. Rename it.")
        readable = ~pl.int_range(pl.len()).is_in(list(rows.faults))
        return rows.columns.hstack(new.select(pl.when(readable).then(pl.all()).name.keep()))
