"""Longer and longer episodes, for as long as they help (Chen et al. 2020)."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from distmeta.core.checks import Count, check_fields
from distmeta.core.errors import InputError
from distmeta.core.meta import Meta
from distmeta.core.scoring import Metrics
from distmeta.core.trees import PyTree

log = logging.getLogger(__name__)


class Standing(NamedTuple):
    stage: Any
    validations: Any  # In this stage.
    improved: Any  # In this stage.
    best_params: PyTree
    best_losses: Any  # Theirs at every length, so that a new stage need not measure them again.


@dataclasses.dataclass(frozen=True)
class Curriculum:
    """A stage trains at one length, and is judged by the validation loss at the next.

    Once it has had `patience` validations, one that brings no new best ends it. The next stage
    starts from the best weights. If there was no new best in the whole stage, training stops.
    """

    lengths: Sequence[Count] = (100, 200, 500, 1000, 1500, 2000, 2500, 3000)
    patience: Count = 3

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.lengths or list(self.lengths) != sorted(set(self.lengths)):
            raise InputError(f"Curriculum.lengths must rise, but are {self.lengths}.")

    def start(self, params: PyTree) -> Standing:
        worst = jnp.full(len(self.lengths), jnp.finfo(jnp.float32).max)
        return Standing(jnp.int32(0), jnp.int32(0), jnp.bool(False), params, worst)

    def length(self, standing: Standing) -> jax.Array:
        return jnp.array(self.lengths)[standing.stage]

    def measured(self, curve: jax.Array) -> Metrics:
        """Means over the last tenth of each length, as one minibatch's loss is mostly noise."""
        return {f"loss_at_{n}": curve[n - n // 10 : n + 1].mean() for n in self.lengths}

    def after_validation(
        self, meta: Meta, step: int, means: Mapping[str, float]
    ) -> tuple[Meta, bool]:
        standing = meta.shared._replace(validations=meta.shared.validations + 1)
        losses = np.array([means[f"loss_at_{length}"] for length in self.lengths], np.float32)
        following = min(standing.stage + 1, len(self.lengths) - 1)
        if losses[following] < standing.best_losses[following]:
            standing = standing._replace(improved=True, best_params=meta.params, best_losses=losses)
        elif standing.validations >= self.patience:
            if not standing.improved:
                log.info("Episodes of %d steps bring no gain.", self.lengths[standing.stage])
                return meta, True
            log.info("Going on with episodes of %d steps.", self.lengths[following])
            standing = standing._replace(stage=following, validations=0, improved=False)
            return Meta(standing.best_params, standing), False
        return Meta(meta.params, standing), False
