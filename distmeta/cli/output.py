"""The file that a command's --out names."""

import os
from collections.abc import Sequence
from pathlib import Path

from distmeta.errors import InputError


def checked_path(name: str, suffix: str, inputs: Sequence[Path] = ()) -> Path:
    """Refuses, before any work is done, a path that is likely to be some other file's."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"--out must name a {suffix} file, but is {name}.")
    if path.exists() and any(map(path.samefile, inputs)):
        raise InputError(f"--out would overwrite the input {name}. Choose another name.")
    # Among the inputs, only earlier answers may be replaced. Anything else may be the labels.
    if path.exists() and any(path.resolve().is_relative_to(x.resolve()) for x in inputs):
        with path.open("rb") as file:
            if not file.readline().strip().endswith((b"probability", b"prediction")):
                raise InputError(f"--out would overwrite {name}, among the inputs. Choose another.")
    return path


def write(path: Path, text: str) -> None:
    from distmeta.runtime.storage import resolve, write_whole

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(resolve(path), text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error}") from None
