"""From recipes and overrides to an experiment."""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gin
import optax
from etils import epath

import distmeta
from distmeta.config import bindings, gin_internals, modules, parsing, stretching, validation
from distmeta.config.bindings import MACRO, ROOT
from distmeta.core.errors import InputError
from distmeta.core.experiment import Experiment, plain_repr
from distmeta.storage.files import is_remote
from distmeta.storage.run_directory import Recipe

# The public names that a recipe has no use for.
_PYTHON_ONLY = {
    "Addresses", "Episode", "Fit", "HeldOut", "InputError", "Labelled", "Learner", "Meta",
    "Method", "Objective", "OptimizerNetwork", "Outcome", "Preempted", "Source", "evaluate",
    "export", "from_arrays", "load", "meta_train", "minimise", "Prediction", "Sequences",
    "Penalty", "Transfer", "unroll",
}  # fmt: skip


def load(
    files: Sequence[epath.PathLike],
    overrides: Sequence[str] = (),
    data: str | None = None,
    attempts: Sequence[Mapping[str, Any]] = (),
    saved_step: int = 0,
    evaluating: bool = False,
) -> tuple[Experiment, Recipe]:
    """Parses, checks and builds a config. Later files override earlier ones.

    Args:
      files: Paths of gin files.
      overrides: Gin bindings, applied last.
      data: A value for the macro DATA_PATH.
      attempts: The run's earlier ones.
      saved_step: The step that it goes on from.
      evaluating: Refuse overrides that only training would use.
    """
    reset()
    loaded = set(sys.modules)
    settings = parsing.parse(files, overrides, _keep_training_sizes if evaluating else lambda: None)
    code = modules.collector(gin_internals.imported_modules(), loaded)
    needed = sorted(settings - {stretching.PHASES})
    validation.check_used(needed)
    if evaluating:
        validation.check_used_in_evaluation(needed)
    if data is not None:
        if ("DATA_PATH", MACRO) not in bindings.live_keys():
            raise InputError("This recipe reads no files, so it takes no --data.")
        path = data if is_remote(data) else os.path.abspath(os.path.expanduser(data))
        gin.bind_parameter("%DATA_PATH", path)
    validation.check_values()
    steps = stretching.Steps(attempts, saved_step)
    with (
        _unordered_like(attempts),
        parsing.explained("The config cannot be built", (TypeError, ValueError, RuntimeError)),
    ):
        experiment = _experiment()
    with steps.as_first_launched():
        fixed, macros = _fixed_bindings()
    with steps.as_written():
        text = parsing.import_path_header() + bindings.operative_text()
    return experiment, Recipe(text, fixed, macros, lambda: modules.zipped(code()), steps.phases)


def reset() -> None:
    _register()
    gin.clear_config()


def _experiment() -> Experiment:
    if "data" not in gin_internals.table()["", ROOT]:
        raise InputError("The config names no data. Name a shipped recipe first.")
    data = bindings.built("data")
    if getattr(data, "outputs", None):  # Only the data knows how many classes a table has.
        gin.bind_parameter("%OUTPUTS", data.outputs)
    # Gin would build the data again, even though it is given.
    reference = gin_internals.table()["", ROOT].pop("data")
    experiment = gin.get_configurable(ROOT)(data=data)
    gin_internals.table()["", ROOT]["data"] = reference
    return experiment


def _register() -> None:
    if gin_internals.is_registered(ROOT):
        return
    for name in sorted(set(dir(distmeta)) - _PYTHON_ONLY):
        gin.external_configurable(getattr(distmeta, name), name, module="distmeta")
    for module in (optax, optax.contrib):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            returns = str(inspect.signature(function).return_annotation)
            is_schedule = function.__module__.startswith("optax.schedules")
            if ("GradientTransformation" in returns or is_schedule) and name != "chain":
                gin.external_configurable(function, name, module=module.__name__)


@contextlib.contextmanager
def _unordered_like(attempts: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    """A run that draws rows at random, as the first release did, is not asked for dates."""
    macro = gin_internals.table().get(("TIME_COLUMN", MACRO), {})
    written = dict(macro)
    if attempts and attempts[-1]["settings"].get("data.time_column") == "None":
        macro |= {name: False for name, value in macro.items() if value is None}
    yield
    macro |= written


def _keep_training_sizes() -> None:
    """Stops TRAIN_WAYS and its like from following WAYS, which is about to mean evaluation's."""
    for key, values in gin_internals.table().items():
        if key[1] == MACRO and key[0].startswith("TRAIN_"):
            values["value"] = bindings.expand(values["value"])


def _fixed_bindings() -> tuple[dict[str, str], dict[str, str]]:
    """As `Recipe` has them, and their macros."""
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
    return fixed, macros


def _spelled(reference: Any) -> str:
    """One spelling for a reference, however the user abbreviated it."""
    return "@" + "/".join(filter(None, reference.config_key)) + "()" * reference.evaluate
