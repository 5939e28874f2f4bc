"""Packs what the workers need into one archive."""

import argparse
import itertools
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from distmeta.cli import train
from distmeta.config.recipes import shipped
from distmeta.core.errors import InputError
from distmeta.storage.files import is_remote

CHECKOUT = Path(__file__).parents[2]
_INSTALLED = (
    "distmeta", "gin", "pyproject.toml", "constraints.txt", ".python-version", "README.md",
    "tools/setup.sh",
)  # fmt: skip
_MAX_FILES = 5000
_MAX_SENT_BYTES = 10**9  # To all workers together, and again after each preemption.
_CHIPS_A_WORKER = 4


class Bundle(NamedTuple):
    folder: Path
    arguments: list[str]  # Of `distmeta train`, in the folder `work`.
    requirements: str  # A file there, or nothing.

    def users_files(self) -> list[str]:
        paths = [path for path in self.folder.glob("work/**/*") if path.is_file()]
        return [
            str(x.relative_to(self.folder)) for x in (*sorted(paths), *self.folder.glob("data/*"))
        ]

    def packed(self) -> Path:
        return Path(shutil.make_archive(str(self.folder), "gztar", self.folder))


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    options = train.parsed(arguments)
    if options.cpu_devices or options.coordinator or options.dry_run:
        raise InputError("On a TPU, leave out --cpu-devices, --dry-run and the cluster options.")
    return options


def stage(folder: Path, job: argparse.Namespace, options: argparse.Namespace, chips: int) -> Bundle:
    """Fills `folder` with distmeta and the user's files.

    Those are the `.py` and `.gin` ones below the current directory, what the launcher's `options`
    name, and the data, unless the workers can read it where it is.
    """
    recipes = [_inside(recipe) for recipe in job.recipes if recipe not in shipped()]
    named = [*options.ship, *filter(None, [options.requirements])]
    own = {Path("work", path): path for path in (*_sources(), *recipes, *map(_inside, named))}
    arguments = [r if r in shipped() else f"./{_inside(r)}" for r in job.recipes]
    if data := job.data:
        if not is_remote(data):
            data = Path(os.path.abspath(os.path.expanduser(data)))
            if not data.exists():
                raise InputError(f"The data path {data} does not exist. Check --data.")
            if not any(map(data.is_relative_to, options.on_workers)):
                own[Path("data", data.name)], data = data, f"../data/{data.name}"
        arguments.append(f"--data={data}")
    arguments += [f"--gin_param={binding}" for binding in job.gin_param]
    arguments += [f"--continue-from={job.continue_from}"] * bool(job.continue_from)
    arguments.append(f"--workdir={job.workdir}")

    _check_size(list(own.values()), max(1, chips // _CHIPS_A_WORKER))
    (folder / "work").mkdir(parents=True)
    for target, source in (own | {Path("distmeta", x): CHECKOUT / x for x in _INSTALLED}).items():
        try:
            _copy(source, folder / target)
        except OSError as error:
            raise InputError(f"Cannot ship {source}: {error}") from None
    requirements = str(_inside(options.requirements)) if options.requirements else ""
    # In a file, the arguments pass through no shell and need no quoting.
    record = {"arguments": arguments, "workdir": job.workdir, "requirements": requirements}
    (folder / "job.json").write_text(json.dumps(record))
    return Bundle(folder, arguments, requirements)


def _check_size(paths: list[Path], workers: int) -> None:
    total = 0
    for path in paths:
        for file in filter(
            Path.is_file, itertools.chain([path], path.rglob("*", recurse_symlinks=True))
        ):
            if (total := total + workers * file.stat().st_size) > _MAX_SENT_BYTES:
                raise InputError(
                    f"With {path}, over {_MAX_SENT_BYTES / 1e9:g} GB would be sent to the "
                    f"{workers} worker(s), and again after each preemption. Upload it once with "
                    "`gcloud storage cp --recursive`, and pass --data gs://BUCKET/NAME."
                )


def _sources() -> Iterator[Path]:
    count = 0
    for parent, folders, names in os.walk("."):
        # Not hidden folders, virtual environments or distmeta's own package.
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".")
            and not Path(parent, name, "pyvenv.cfg").exists()
            and Path(parent, name).resolve() != CHECKOUT / "distmeta"
        ]
        sources = [Path(parent, name) for name in names if name.endswith((".py", ".gin"))]
        if (count := count + len(sources)) > _MAX_FILES:
            raise InputError(
                f"There are over {_MAX_FILES:,} .py and .gin files below {Path.cwd()}. "
                "Launch from your project's own folder."
            )
        yield from filter(Path.is_file, sources)


def _inside(name: str) -> Path:
    path = Path(os.path.relpath(Path(name).expanduser()))
    if not path.exists():
        raise InputError(f"{name!r} is neither a shipped recipe nor a file.")
    if path.parts[:1] == ("..",):
        raise InputError(f"Only files below the current directory are shipped, and {name} is not.")
    return path


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, target, ignore=caches, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)
