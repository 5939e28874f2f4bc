"""A run's config without its data: to build its learner, or to go into an export."""

import re
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import gin
from etils import epath

from distmeta.config import bindings, load, parsing
from distmeta.learner import Learner

_CODE = "code"
_LEARNED = "distmeta.load_optimizer"


def learner_of(config: epath.Path, backbone: str | None) -> Learner:
    """Builds nothing else, so the data need not exist. `backbone` is where that lies now."""
    _parse(config)
    for scope, selector in list(bindings.table()):
        if selector == "distmeta.Backbone" and backbone:
            gin.bind_parameter((scope, selector, "name"), backbone)
        if selector == _LEARNED and (copy := config.parent / _optimizer_folder(scope)).exists():
            gin.bind_parameter((scope, selector, "model"), str(copy))
        if selector == "distmeta.Network":  # In use, no answer may depend on the other queries.
            gin.bind_parameter((scope, selector, "transductive"), False)
    with parsing.explained("The learner cannot be built", (TypeError, ValueError, RuntimeError)):
        return bindings.built("learner")


def portable_config(config: epath.Path, folder: Path) -> str:
    """Its text without this machine's paths. The user's modules are copied into `folder`."""
    _parse(config)
    text = config.read_bytes().decode()
    for place in re.findall(f"(?m)^{parsing.IMPORT_PATH}(.+)$", text):
        for name in {module.partition(".")[0] for module in sys.modules} - {"distmeta", "gin"}:
            spec = PathFinder.find_spec(name, [str(config.parent / place)])
            if spec and spec.origin == getattr(sys.modules[name], "__file__", None):
                source = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
                for file in source.rglob("*.py") if source.is_dir() else [source]:
                    copy = folder / _CODE / file.relative_to(source.parent)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, copy)
    text = re.sub(f"(?m)^{parsing.IMPORT_PATH}.+\n", "", text)
    text = re.sub(
        r"(?m)^(DATA_PATH|WARM_START|LEARNED_OPTIMIZER) = (.*\\\n)?.*(\n +.*)*", r"\1 = None", text
    )
    return f"{parsing.IMPORT_PATH}{_CODE}\n" * (folder / _CODE).exists() + text


def learned_optimizers(config: epath.Path) -> dict[str, str]:
    """Where those that the learner uses lie, by the folder that each gets in an export."""
    _parse(config)
    uses = [
        use for use in bindings.uses([(bindings.ROOT, "optimizer")]) if use.selector == _LEARNED
    ]
    found = {}
    for use in uses:
        scope = next(
            key for key in use.origins()[::-1] if "model" in bindings.table().get(key, ())
        )[0]
        copy = config.parent / (name := _optimizer_folder(scope))
        found[name] = str(copy) if copy.exists() else bindings.expand(use.bindings()["model"])
    return found


def _optimizer_folder(scope: str) -> str:
    return "-".join(filter(None, ["optimizer", *scope.split("/")]))


def _parse(config: epath.Path) -> None:
    load.reset()
    parsing.parse([config], (), lambda: None)
