"""A run's config without its data: to build its learner, or to go into an export."""

import dataclasses
import sys
from pathlib import Path

import gin
from etils import epath

from distmeta.config import bindings, gin_internals, load, modules, parsing
from distmeta.config.sandbox import EXPORTED_CODE, Sandbox
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner
from distmeta.storage.run_directory import CODE

_LEARNED = "distmeta.load_optimizer"
_PLACES = "DATA_PATH", "WARM_START", "LEARNED_OPTIMIZER"


def learner_of(config: epath.Path, backbone: str | None) -> Learner:
    """Builds nothing else, so the data need not exist. `backbone` is where that lies now."""
    sandbox = Sandbox(config)
    with sandbox.entered():
        learner = _built(config, backbone)
    parts = "adapt", "predict", "signature"
    wrapped = {name: sandbox.around(getattr(learner.prediction, name)) for name in parts}
    prediction = dataclasses.replace(learner.prediction, **wrapped)
    return dataclasses.replace(learner, init=sandbox.around(learner.init), prediction=prediction)


def _built(config: epath.Path, backbone: str | None) -> Learner:
    _parse(config)
    for scope, selector in list(gin_internals.table()):
        if selector == "distmeta.Backbone" and backbone:
            gin.bind_parameter((scope, selector, "name"), backbone)
            gin.bind_parameter((scope, selector, "as_plain"), True)  # As it was in training.
        if selector == _LEARNED and (copy := config.parent / _optimizer_folder(scope)).exists():
            gin.bind_parameter((scope, selector, "model"), str(copy))
        if selector == "distmeta.Network":  # In use, no answer may depend on the other queries.
            gin.bind_parameter((scope, selector, "transductive"), False)
    with parsing.explained("The learner cannot be built", (TypeError, ValueError, RuntimeError)):
        return bindings.built("learner")


def portable_config(config: epath.Path, folder: Path) -> str:
    """The config's text without this machine's paths. The user's modules go into `folder`."""
    with Sandbox(config).entered():
        loaded = set(sys.modules)
        _parse(config)
        code = modules.collector(gin_internals.imported_modules(), loaded)()
        for macro in _PLACES:
            if (macro, bindings.MACRO) in gin_internals.table():
                gin.bind_parameter(f"%{macro}", None)
        text = gin.config_str()
    if (config.parent / CODE).exists():  # That also has those which only a trace imports.
        code = modules.unzipped((config.parent / CODE).read_bytes())
    for name, content in code.items():
        if not (copy := folder / EXPORTED_CODE / name).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{config.parent / CODE} has an entry that points outside it: {name}.")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    return f"{parsing.IMPORT_PATH}{EXPORTED_CODE}\n" * bool(code) + text


def learned_optimizers(config: epath.Path) -> dict[str, str]:
    """Where those that the learner uses lie, by the folder that each gets in an export."""
    with Sandbox(config).entered():
        _parse(config)
        return _learned_optimizers(config)


def _learned_optimizers(config: epath.Path) -> dict[str, str]:
    uses = [
        use for use in bindings.uses([(bindings.ROOT, "optimizer")]) if use.selector == _LEARNED
    ]
    found = {}
    for use in uses:
        scope = next(
            key for key in use.origins()[::-1] if "model" in gin_internals.table().get(key, ())
        )[0]
        copy = config.parent / (name := _optimizer_folder(scope))
        found[name] = str(copy) if copy.exists() else bindings.expand(use.bindings()["model"])
    return found


def _optimizer_folder(scope: str) -> str:
    return "-".join(filter(None, ["optimizer", *scope.split("/")]))


def _parse(config: epath.Path) -> None:
    load.reset()
    parsing.parse([config], (), lambda: None)
