"""Plans a job as its workers would see it. Preflight runs this in the bundle's own environment.

Its argument is a JSON file of what `main` takes. It writes figures.json beside that.
"""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from distmeta.cli import startup, train
from distmeta.config import bindings, parsing, recipes
from distmeta.config.load import reset
from distmeta.config.sandbox import for_recipes
from distmeta.core.errors import DistmetaError, InputError, some
from distmeta.runtime import fitting
from distmeta.runtime.chips import Chips
from distmeta.runtime.forecast import forecast
from distmeta.runtime.mesh import use_cpu_devices
from distmeta.storage import run_directory
from distmeta.storage.files import resolve, storage_errors
from distmeta.training.attempts import check_fits
from distmeta.training.start import planned

_SYSTEM = "/usr", "/etc", "/lib", "/proc", "/sys", "/dev", "/run", sys.prefix, sys.base_prefix
_EVERYWHERE = Path("/"), Path("/tmp")


def main(arguments: list[str], accelerator: str, slices: int, shared: list[str]) -> dict[str, Any]:
    """`shared` are the folders that the workers will have too."""
    options, opened = train.parsed(arguments), list[object]()
    sys.addaudithook(lambda event, values: opened.extend(values[:1] if event == "open" else ()))
    sys.path.insert(0, os.getcwd())  # As `python -m` does.
    startup.start_alone()
    in_a_slice = Chips.named(accelerator, None)
    chips = in_a_slice._replace(devices=slices * in_a_slice.devices)
    use_cpu_devices(exactly=chips.devices)

    files, path = [recipes.find(x) for x in options.recipes], resolve(options.workdir)
    with for_recipes(files):
        # Before the data is read, which may take long.
        reset()
        parsing.parse(files, options.gin_param, lambda: None)
        _check_shipped(jax.tree.leaves(list(bindings.snapshot().values())), shared)
        with storage_errors(options.workdir):
            saved_step = run_directory.saved_step(path)
        experiment, recipe = train.loaded(files, options)
        if in_a_slice.devices % experiment.devices_per_task:
            raise InputError(
                f"DEVICES_PER_TASK is {experiment.devices_per_task}, which does not divide the "
                f"{in_a_slice.devices} devices of a slice."
            )
        plan = planned(experiment, path, options.continue_from, is_for_this_host=False).plan
        check_fits(path, plan, recipe)
        step, figures = forecast(plan.experiment, chips)
    _check_shipped(list(opened), shared)
    if not step.fits:
        raise fitting.too_large(step)
    slots = max(step.plan.slots.values(), key=lambda each: each.total / each.tasks)
    return figures | {
        "layout": str(slots),
        "tasks": slots.tasks,
        "slots": slots.total,
        "devices_per_task": experiment.devices_per_task,
        "steps": experiment.steps,
        "saved_step": saved_step,
        "precision": "default" if step.has_half_precision() else experiment.matmul_precision,
    }


def _check_shipped(values: Iterable[object], shared: list[str]) -> None:
    """Refuses any that names a path which only this machine has."""
    names = (os.fsdecode(x) for x in values if isinstance(x, str | bytes | os.PathLike))
    paths = {Path(name).resolve() for name in names if os.path.exists(name)}
    roots = [Path(root).resolve() for root in (*_SYSTEM, *shared)]
    local = [x for x in paths if not any(map(x.is_relative_to, roots)) and x not in _EVERYWHERE]
    if local:
        raise InputError(
            f"The job uses {some(sorted(local))}, which the workers will not have. Pass data as "
            "--data, or --ship a file below the current directory and name it by its relative "
            "path. If the workers do have it, say so with --on-workers."
        )


if __name__ == "__main__":
    settings = Path(sys.argv[1])
    try:
        found = main(**json.loads(settings.read_bytes()))
    except DistmetaError as error:
        found = {"error": error.message, "status": error.exit_status}
    settings.with_name("figures.json").write_text(json.dumps(found))
