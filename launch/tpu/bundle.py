"""Packs what the workers need into one archive, and checks that the recipe runs from it."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from distmeta.cli import train
from distmeta.config.recipes import shipped
from distmeta.core.errors import InputError

CHECKOUT = Path(__file__).parents[2]
_INSTALLED = ("distmeta", "gin", "pyproject.toml", "constraints.txt", "README.md", "tools/setup.sh")
_MAX_FILES = 5000


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="distmeta train")
    train.add_arguments(parser)
    options = parser.parse_args(arguments)
    if options.cpu_devices or options.coordinator or options.dry_run:
        raise InputError("On a TPU, leave out --cpu-devices, --dry-run and the cluster options.")
    return options


def stage(folder: Path, options: argparse.Namespace, extra: Sequence[str]) -> list[str]:
    """Fills `folder` with distmeta and the user's files. Returns the workers' arguments.

    The user's files are the `.py` and `.gin` ones below the current directory, the `extra` paths,
    and the data.
    """
    work = folder / "work"
    work.mkdir(parents=True)
    for name in _INSTALLED:
        _copy(CHECKOUT / name, folder / "distmeta" / name)
    _copy(Path(__file__).with_name("worker.sh"), folder / "worker.sh")
    files = [_inside(recipe) for recipe in options.recipes if recipe not in shipped()]
    for path in {*_sources(), *files, *map(_inside, extra)}:
        _copy(path, work / path)

    arguments = [r if r in shipped() else f"./{_inside(r)}" for r in options.recipes]
    if options.data:
        data = Path(options.data).expanduser().absolute()
        if not data.exists():
            raise InputError(f"The data path {data} does not exist. Check --data.")
        _copy(data, folder / "data" / data.name)
        arguments.append(f"--data=../data/{data.name}")
    arguments += [f"--gin_param={binding}" for binding in options.gin_param]
    # In a file, the arguments pass through no shell and need no quoting.
    text = "".join(f"{argument}\0" for argument in [*arguments, f"--workdir={options.workdir}"])
    (folder / "arguments").write_bytes(os.fsencode(text))
    return arguments


def check(folder: Path, arguments: Sequence[str], chips: int) -> str:
    """Dry-runs the staged recipe on simulated devices, and returns how its batch divides."""
    options = [f"--workdir={folder / 'unused'}", f"--cpu-devices={chips}", "--dry-run"]
    finished = subprocess.run(
        [sys.executable, "-B", "-m", "distmeta", "train", *arguments, *options],
        cwd=folder / "work",
        stdout=subprocess.PIPE,
        text=True,
    )
    if finished.returncode:
        raise InputError("The recipe does not run from the shipped files, so no TPU was requested.")
    return finished.stdout.rstrip().rpartition("\n\n")[2]


def pack(folder: Path) -> Path:
    return Path(shutil.make_archive(str(folder), "gztar", folder))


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
