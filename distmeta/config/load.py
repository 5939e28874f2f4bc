"""From recipes and overrides to an experiment."""

import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any

import gin
import optax
from etils import epath

import distmeta
from distmeta.config import bindings, parsing, validation
from distmeta.config.bindings import MACRO, ROOT
from distmeta.errors import InputError
from distmeta.experiment import Experiment, plain_repr
from distmeta.runtime.run_directory import Recipe

# The public names that a recipe has no use for.
_PYTHON_ONLY = {
    "Addresses", "Episode", "Fit", "InputError", "Labelled", "Learner", "Meta", "Method",
    "Objective", "OptimizerNetwork", "Outcome", "Preempted", "Source", "evaluate", "export",
    "from_arrays", "load", "meta_train", "minimise",
}  # fmt: skip


def load(
    files: Sequence[epath.PathLike],
    overrides: Sequence[str] = (),
    data: str | None = None,
    first_steps: int | None = None,
    evaluating: bool = False,
) -> tuple[Experiment, Recipe]:
    """Parses, checks and builds a config. Later files override earlier ones.

    Args:
      files: Paths of gin files.
      overrides: Gin bindings, applied last.
      data: A value for the macro DATA_PATH.
      first_steps: The run's STEPS at its first launch, which its schedules keep.
      evaluating: Refuse overrides that only training would use.
    """
    reset()
    needed = sorted(
        parsing.parse(files, overrides, _keep_training_sizes if evaluating else lambda: None)
    )
    validation.check_used(needed)
    if evaluating:
        validation.check_used_in_evaluation(needed)
    if data is not None:
        if ("DATA_PATH", MACRO) not in bindings.live_keys():
            raise InputError("This recipe reads no files, so it takes no --data.")
        gin.bind_parameter("%DATA_PATH", os.path.abspath(os.path.expanduser(data)))
    validation.check_values()
    if first_steps is not None:
        _keep_schedule_lengths(first_steps)
    with parsing.explained("The config cannot be built", (TypeError, ValueError, RuntimeError)):
        experiment = _experiment()
    return experiment, _recipe()


def reset() -> None:
    _register()
    gin.clear_config()


def _experiment() -> Experiment:
    if "data" not in bindings.table()["", ROOT]:
        raise InputError("The config names no data. Name a shipped recipe first.")
    data = bindings.built("data")
    if getattr(data, "outputs", None):  # Only the data knows how many classes a table has.
        gin.bind_parameter("%OUTPUTS", data.outputs)
    # Gin would build the data again, even though it is given.
    reference = bindings.table()["", ROOT].pop("data")
    experiment = gin.get_configurable(ROOT)(data=data)
    bindings.table()["", ROOT]["data"] = reference
    return experiment


@functools.cache
def _register() -> None:
    for name in sorted(set(distmeta.__all__) - _PYTHON_ONLY):
        gin.external_configurable(getattr(distmeta, name), name, module="distmeta")
    for module in (optax, optax.contrib):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            returns = str(inspect.signature(function).return_annotation)
            is_schedule = function.__module__.startswith("optax.schedules")
            if ("GradientTransformation" in returns or is_schedule) and name != "chain":
                gin.external_configurable(function, name, module=module.__name__)


def _keep_schedule_lengths(first_steps: int) -> None:
    """Writes the first launch's value in place of %STEPS, except as the length of the run."""
    steps = bindings.table()["", ROOT].get("steps")
    if bindings.macro_name(steps) != "STEPS" or bindings.expand(steps) == first_steps:
        return
    for (key, parameter), value in bindings.snapshot().items():
        if (key[1], parameter) != (ROOT, "steps"):
            bindings.table()[key][parameter] = bindings.substitute(
                value, lambda ref: first_steps if bindings.macro_name(ref) == "STEPS" else ref
            )


def _keep_training_sizes() -> None:
    """Stops TRAIN_WAYS and its like from following WAYS, which is about to mean evaluation's."""
    for key, values in bindings.table().items():
        if key[1] == MACRO and key[0].startswith("TRAIN_"):
            values["value"] = bindings.expand(values["value"])


def _recipe() -> Recipe:
    fixed, macros = {}, {}
    for use in bindings.uses():
        if use.selector.startswith("gin."):
            continue
        defaults = {name: parameter.default for name, parameter in use.parameters().items()}
        for parameter, value in (defaults | use.bindings()).items():
            if use.is_fixed(parameter):
                name = bindings.name_of(use.origins()[-1], parameter)
                fixed[name] = plain_repr(bindings.substitute(bindings.expand(value), _spelled))
                if macro := bindings.macro_name(value):
                    macros[name] = macro
    return Recipe(parsing.import_path_header() + bindings.operative_text(), fixed, macros)


def _spelled(reference: Any) -> str:
    """One spelling for a reference, however the user abbreviated it."""
    return "@" + "/".join(filter(None, reference.config_key)) + "()" * reference.evaluate
