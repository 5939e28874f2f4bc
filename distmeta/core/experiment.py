"""Everything that defines a run."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
import optax

from distmeta.core.checks import Batch, Count, EpisodeCount, Rate, Seed, check_fields
from distmeta.core.episode_shapes import blank_episode
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.core.periodic import Action, Every, as_every
from distmeta.core.scoring import rank
from distmeta.core.source import Source
from distmeta.core.target import Forms, Platform
from distmeta.core.warm_start import WarmStart

Cadence = Count | Every | None  # A number is a count of outer steps, and None means never.

# The fields that may differ when a run is resumed. None of them changes what is learned.
MAY_CHANGE = frozenset(
    {
        "steps",
        "log_every",
        "checkpoint_every",
        "keep_checkpoints",
        "profile",
        "actions",
        "chunk",
        "target",
        "forms",
        "devices_per_task",
        "max_skipped_steps",
        "stall_seconds",
    }
)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A learner, its data and how to train it.

    Attributes:
      learner: The method.
      data: The source of training, validation and test tasks.
      optimizer: The outer optimizer, or one for each of the learner's objectives by name.
      steps: Outer steps.
      tasks: Tasks in an outer step over all hosts, or a count for each objective.
      seed: Fixes the initial weights and the training tasks.
      warm_start: Takes some of those weights from another run.
      eval_every: When to validate and so rank a checkpoint, besides at the last step.
      eval_episodes: Tasks in validation, and in the final test.
      rank_by: Which checkpoint is the best, as in "highest accuracy" or "lowest loss". By default
        the learner says.
      log_every: When to log training metrics, besides at the last step.
      checkpoint_every: When to save, besides at each validation.
      keep_checkpoints: How many of the latest to keep, beside the best.
      profile: When to record a profiler trace of the next few steps.
      actions: The user's own periodic actions.
      chunk: Tasks that a device works on at once. None leaves that to the run.
      target: The kind of device whose code path to take, if not the one at hand.
      forms: Pins choices that the run would otherwise make for speed.
      devices_per_task: Devices that share a task's examples and the meta-parameters.
      matmul_precision: Of float32 products. Only "highest" is true float32 on an accelerator.
      max_skipped_steps: Stop after this many non-finite meta-gradients in a row.
      stall_seconds: With several hosts, exit when the others have not been heard for this long.
        Starting up and testing, which compile and restore, may take ten times as long.
    """

    learner: Learner
    data: Source
    optimizer: optax.GradientTransformation | Mapping[str, optax.GradientTransformation]
    steps: Count
    tasks: Batch | Mapping[str, Batch]
    seed: Seed = 0
    warm_start: WarmStart = dataclasses.field(default_factory=WarmStart)
    eval_every: Cadence = 1000
    eval_episodes: EpisodeCount = 1000
    log_every: Cadence = 100
    checkpoint_every: Cadence = 1000
    keep_checkpoints: Count = 3
    profile: Cadence = None
    actions: Sequence[Action] = ()
    chunk: Count | None = None
    target: Platform | None = None
    forms: Forms = dataclasses.field(default_factory=Forms)
    devices_per_task: Count = 1
    matmul_precision: Literal["highest", "high", "default"] = "highest"
    max_skipped_steps: Count = 20
    stall_seconds: Rate = 900
    rank_by: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        objectives = sorted(self.learner.objectives)
        for field in ("optimizer", "tasks"):
            if (names := sorted(self.per_objective(field))) != objectives:
                raise InputError(
                    f"Experiment.{field} names {names}, but the objectives are {objectives}."
                )
        if self.learner.after_validation and as_every(self.eval_every).seconds is not None:
            raise InputError(
                "This learner acts on its validation scores, so EVAL_EVERY must count steps, "
                "not seconds."
            )

    def score(self, means: Mapping[str, float]) -> float:
        """The rank of a checkpoint with these validation metrics. Higher is better."""
        return rank(self.rank_by or self.learner.score, means)

    def per_objective(self, field: str) -> Mapping[str, Any]:
        value = getattr(self, field)
        return (
            value if isinstance(value, Mapping) else dict.fromkeys(self.learner.objectives, value)
        )

    def settings(self) -> dict[str, str]:
        """What must stay the same for a run to resume. An optimizer only counts if learned."""
        names = {field.name for field in dataclasses.fields(self)} - MAY_CHANGE - {"optimizer"}
        values = {name: getattr(self, name) for name in sorted(names)}
        data = self.data
        identity = {"name": data.name, "seed": data.seed, "digest": data.digest}
        values |= {"learner": self.learner.settings, "data": {**data.settings, **identity}}
        optimizers = self.per_objective("optimizer").items()
        values["optimizer"] = {name: x for name, x in optimizers if hasattr(x, "sha256")}
        return dict(pair for name, value in values.items() for pair in _flatten(name, value))


def digests(learner: Learner) -> dict[str, str]:
    """The digests of the learned optimizers that a learner has read from elsewhere."""
    return {k: x for k, x in _flatten("learner", learner.settings) if k.endswith(".sha256")}


def check_learner(record: Mapping[str, Any], learner: Learner, meta: Meta) -> None:
    """Refuses one whose weights have the run's shapes, but would mean something else."""
    if record.get("signature") and (signature := learner.prediction.signature):
        saved = np.array(record["signature"], float)
        now = np.asarray(jax.jit(lambda meta: signature(meta, blank_episode(record)))(meta))
        if (abs(now - saved) > 1e-3 * np.nan_to_num(abs(saved)).max()).any():
            raise InputError(
                "This model computes something other than the one that the run was trained with. "
                "Restore its code, its settings and any file that it reads."
            )
    for name, digest in digests(learner).items():
        if record["digests"].get(name, digest) != digest:
            raise InputError(
                f"{name.removesuffix('.sha256')} is not the learned optimizer that the run was "
                "trained with. Put that one back."
            )


def plain_repr(value: object) -> str:
    """`repr` without the memory addresses, which differ from one process to the next."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield name, type(value).__name__
        value = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
    if hasattr(value, "sha256"):
        yield f"{name}.sha256", value.sha256
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}", item)
    else:
        yield name, plain_repr(value)
