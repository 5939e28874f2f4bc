"""Plans a job as its workers would see it. Preflight runs this in the bundle's own environment.

Its argument is a JSON file of what `main` takes. It writes figures.json beside that.
"""

import glob
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from distmeta.cli import startup, train
from distmeta.config import bindings, parsing, recipes
from distmeta.config.load import reset
from distmeta.config.modules import unzipped
from distmeta.config.sandbox import for_recipes
from distmeta.core.errors import DistmetaError, InputError, some
from distmeta.runtime import fitting
from distmeta.runtime.chips import Chips
from distmeta.runtime.forecast import forecast
from distmeta.runtime.mesh import use_cpu_devices
from distmeta.storage import run_directory
from distmeta.storage.files import bucket_client, is_remote, resolve, storage_errors
from distmeta.training.attempts import check_fits
from distmeta.training.start import planned

_SYSTEM = "/usr", "/etc", "/lib", "/proc", "/sys", "/dev", "/run", sys.prefix, sys.base_prefix
_READING = "open", "os.listdir", "os.scandir", "sqlite3.connect"  # Python's audit events.


class Places(NamedTuple):
    shared: list[str]  # What the workers will have too.
    project: str  # Where the user has launched from,
    home: str  # and their own home folder.

    def named(self, values: Iterable[object]) -> Iterator[str]:
        """The files that these values of bindings would name for the user, outside the bundle."""
        for text in (x for x in values if isinstance(x, str) and re.search(r"/|\w\.\w", x)):
            if os.path.isabs(text) or not _matches(text, os.getcwd()):
                yield from _matches(re.sub("^~(?=/)", lambda _: self.home, text), self.project)

    def check_shipped(self, names: Iterable[object]) -> None:
        texts = (os.fsdecode(x) for x in names if isinstance(x, str | bytes | os.PathLike))
        paths = {Path(x).resolve() for x in texts if os.path.exists(x) and x not in ("/", "/tmp")}
        roots = [Path(root).resolve() for root in (*_SYSTEM, *self.shared)]
        if local := sorted(x for x in paths if not any(map(x.is_relative_to, roots))):
            raise InputError(
                f"The job uses {some(local)}, which the workers will not have. Pass data as "
                "--data, or --ship a file below the current directory and name it by its relative "
                "path. If the workers do have it, say so with --on-workers."
            )


def main(
    arguments: list[str], accelerator: str, slices: int, requirements: str, places: dict[str, Any]
) -> dict[str, Any]:
    options, where, opened = train.parsed(arguments), Places(**places), list[object]()
    if requirements:
        lines = re.sub(r"#.*", "", Path(requirements).read_text("utf-8", "replace"))
        where.check_shipped(re.findall(r"(?:file://|(?<!\S))(/[^\s\[;]+)", lines))
    searched = list(sys.path)  # Each import lists these.
    sys.addaudithook(lambda event, values: opened.extend(values[:1] if event in _READING else ()))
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
        where.check_shipped(where.named(jax.tree.leaves(list(bindings.snapshot().values()))))
        with storage_errors(options.workdir):
            _check_bucket(options.workdir)
            saved_step, code = run_directory.saved_step(path), path / run_directory.CODE
            earlier_code = unzipped(code.read_bytes()) if code.exists() else {}
        experiment, recipe = train.loaded(files, options)
        if in_a_slice.devices % experiment.devices_per_task:
            raise InputError(
                f"DEVICES_PER_TASK is {experiment.devices_per_task}, which does not divide the "
                f"{in_a_slice.devices} devices of a slice."
            )
        plan = planned(experiment, path, options.continue_from, is_for_this_host=False).plan
        check_fits(path, plan, recipe)
        step, figures = forecast(plan.experiment, chips)
    where.check_shipped([x for x in list(opened) if x not in searched])
    if not step.fits:
        raise fitting.too_large(step)
    slots = max(step.plan.slots.values(), key=lambda each: each.total / each.tasks)
    own = _own_files(list(opened))
    job = arguments, sorted(own), experiment.data.digest
    return figures | {
        "identity": hashlib.sha256(repr(job).encode()).hexdigest()[:12],
        "is_same_code": set(earlier_code.values()) <= own,
        "layout": str(slots),
        "tasks": slots.tasks,
        "slots": slots.total,
        "devices_per_task": experiment.devices_per_task,
        "steps": experiment.steps,
        "saved_step": saved_step,
        "precision": "default" if step.has_half_precision() else experiment.matmul_precision,
    }


def _check_bucket(workdir: str) -> None:
    bucket = workdir.removeprefix("gs://").partition("/")[0]
    if is_remote(workdir) and not bucket_client(workdir).exists(bucket):
        raise InputError(f"There is no bucket {bucket}, or you may not list it. Check --workdir.")


def _own_files(opened: list[object]) -> set[bytes]:
    """The contents of those that are the user's, and not data."""
    paths = {Path(x).resolve() for x in opened if isinstance(x, str | os.PathLike)}
    return {x.read_bytes() for x in paths if x.is_relative_to(Path.cwd()) and x.is_file()}


def _matches(pattern: str, folder: str) -> list[str]:
    found = glob.glob(pattern, root_dir=folder) or [pattern]
    return [path for name in found if os.path.exists(path := os.path.join(folder, name))]


if __name__ == "__main__":
    settings = Path(sys.argv[1])
    try:
        found = main(**json.loads(settings.read_bytes()))
    except DistmetaError as error:
        found = {"error": error.message, "status": error.exit_status}
    settings.with_name("figures.json").write_text(json.dumps(found))
