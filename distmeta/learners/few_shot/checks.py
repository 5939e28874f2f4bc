"""Refuses, before training, the tasks that a few-shot method would get wrong."""

import functools
from typing import Any

import jax

from distmeta.core.episode import (
    Episode,
    Examples,
    is_mask,
    queries_of,
    support_of,
)
from distmeta.core.errors import InputError
from distmeta.core.meta import Meta
from distmeta.core.scoring import Evaluate, Metrics
from distmeta.core.targets import has_ways, is_whole
from distmeta.core.trees import by_path, described_shapes
from distmeta.learners.few_shot import model_state, padding
from distmeta.learners.few_shot.parts import MethodParts
from distmeta.learners.supervised import target_checks


def is_shipped(*parts: object) -> bool:
    """Whether none of them is a user's own code."""
    homes = (getattr(part, "__module__", "") for part in parts if part is not None)
    return all(home.startswith("distmeta.") for home in homes)


def own_code(method: MethodParts) -> tuple:
    """The parts that a user may have written, and that padding might reach."""
    return method.fit, method.settings.get("inner"), method.network.module, method.network.loss


def check_task(method: MethodParts, evaluate: Evaluate, task: Episode) -> None:
    if not isinstance(task, Episode):
        raise InputError(f"{method.name} needs a source of episodes, with a support and queries.")
    network, has_labels, is_padded = method.network, method.has_labels(task), False
    task = padding.without_void(task, network.void_label)
    for part in (support_of(task), queries_of(task)):
        check_examples(method, part, task.classes)
        real = padding.real_targets(part, has_labels)
        is_padded |= is_mask(part.mask) or not real.all()
        if network.loss and not real.all() and not method.is_headless(part.y):
            _, y, mask = padding.harmless(part, has_labels)
            loss = functools.partial(network.mean_loss, y=y, mask=mask)
            target_checks.check_skips_void(loss, network.layout(part.x).first.outputs, ~real)
    if is_padded and (network.metrics or not is_shipped(*own_code(method))):
        meta = jax.jit(lambda: method.first_meta(jax.random.key(0), task, learn_offset=True))()
        tolerance = 2e-3 if network.dtype == "float32" else 5e-2
        effects = functools.partial(_scores_and_state, method, evaluate)
        padding.check_ignores_padding(effects, meta, task, has_labels, tolerance)


def _scores_and_state(
    method: MethodParts, evaluate: Evaluate, meta: Meta, task: Episode, key: jax.Array
) -> Metrics:
    """A task's scores, and how far it would move each part of the model's state."""
    problem, new_state = method.problem(meta, task, key, training=True)
    moves = by_path(model_state.change(problem.state, new_state()))
    sizes = {f"change to {'/'.join(path)}": abs(x).mean() for path, x in moves.items()}
    return evaluate(meta, task, key) | sizes


def check_examples(method: MethodParts, examples: Examples, classes: Any) -> None:
    network, y = method.network, examples.y
    is_values = hasattr(y, "dtype") and not is_whole(y)
    if not has_ways(y) and not method.regresses:
        raise InputError(
            f"{method.name} needs classes, one for each example, but the targets are "
            f"{described_shapes(y)}. For regression use r2d2, maml, fomaml, anil, meta_sgd, "
            "maml_plus_plus, reptile, imaml or finetune. All but r2d2 take other targets too."
        )
    is_by_example = getattr(examples.mask, "ndim", 1) == 1
    if (method.is_headless(y) or network.task_offset) and not (
        has_ways(y) or (is_values and is_by_example)
    ):
        raise InputError(
            f"{method.name} needs one class, or one array of floats with none missing, for each "
            f"example here, but the targets are {described_shapes(y)}. Use maml or anil, "
            "without task_offset."
        )
    if not method.is_headless(y):
        outputs = network.layout(examples.x).first.outputs
        target_checks.check_targets(outputs, examples, classes, network.loss is not None)
    elif has_ways(y):
        target_checks.check_ways(
            method.name, y[examples.mask if is_mask(examples.mask) else ...], classes
        )
