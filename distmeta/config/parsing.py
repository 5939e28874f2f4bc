"""Hands recipes and overrides to gin, keeping track of which settings are the user's own."""

import contextlib
import io
import os
import re
import sys
import tokenize
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gin
from etils import epath

from distmeta.config import bindings, gin_internals, modules, recipes
from distmeta.config.bindings import Setting
from distmeta.core.errors import DistmetaError, InputError
from distmeta.storage.files import is_remote

_PARSE_ERRORS = (
    SyntaxError, tokenize.TokenError, ValueError, ImportError, OSError, AttributeError, NameError,
    RecursionError,
)  # fmt: skip
IMPORT_PATH = "# Import from: "


def parse(
    files: Sequence[epath.PathLike], overrides: Sequence[str], between: Callable[[], None]
) -> set[Setting]:
    """Parses the files, calls `between`, and parses the overrides.

    Returns the settings that the final config must make use of.
    Those are the overrides, and whatever a user's file sets and does not use itself. The rest may
    be displaced, as when a later file brings another optimizer.
    """
    shipped: dict[Setting, Any] = {}

    @contextlib.contextmanager
    def reading(path: str) -> Iterator[io.StringIO]:
        before = bindings.snapshot()
        text = io.StringIO(epath.Path(path).read_bytes().decode("utf-8-sig"), newline=None)
        text.name = path
        for folder in import_folders(text.getvalue(), path):
            _search(folder)
        yield text
        if path.startswith(f"{recipes.FOLDER}{os.sep}"):
            shipped.update(_changed(before))

    gin_internals.read_files_with(reading)
    for shipped_folder in recipes.search_path():
        gin.add_config_file_search_path(str(shipped_folder))
    # A recipe may include files and import modules from here, and from beside itself.
    for folder in (os.getcwd(), *(os.path.dirname(file) for file in files)):
        _search(folder)

    needed: set[Setting] = set()
    for file in map(os.fspath, files):
        before = bindings.snapshot()
        with explained(f"Cannot read {file}", _PARSE_ERRORS), reading(file) as text:
            gin.parse_config(text)
        live = bindings.live_keys()
        needed |= {setting for setting in _changed(before | shipped) if setting[0] not in live}
    between()
    before = bindings.snapshot()
    for override in overrides:
        _parse_override(override.strip())
    return needed | _changed(before).keys()


def import_path_header() -> str:
    """Comments by which a saved config finds the user's modules again, from any directory."""
    folders = modules.folders(gin_internals.imported_modules())
    return "".join(f"{IMPORT_PATH}{folder}\n" for folder in folders)


def import_folders(text: str, path: str) -> list[str]:
    """The folders that the "Import from" comments of the config at `path` name."""
    folders = re.findall(f"^{IMPORT_PATH}(.+?)\r?$", text, re.MULTILINE)
    return [os.path.join(os.path.dirname(path), folder) for folder in folders]


@contextlib.contextmanager
def explained(what: str, errors: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turns gin's errors into an `InputError`."""
    try:
        yield
    except DistmetaError:
        raise
    except errors as error:
        # Gin appends a line for every enclosing call, which only buries the cause.
        message = re.sub(r"\n\s*In (call to configurable|bindings string)(?s:.*)", "", str(error))
        raise InputError(f"{what}: {message.strip()}") from error


def _search(folder: str) -> None:
    gin.add_config_file_search_path(folder)
    if folder not in (*sys.path, *map(str, recipes.search_path())) and not is_remote(folder):
        sys.path.append(folder)


def _parse_override(override: str) -> None:
    name, equals, value = (part.strip() for part in override.partition("="))
    if not equals and not override.startswith(("import ", "from ", "include ")):
        raise InputError(f"-p takes NAME=VALUE, but got {override!r}.")
    try:
        with explained(f"Cannot apply -p {override!r}", _PARSE_ERRORS):
            gin.parse_config(override)
    except InputError as error:
        if not isinstance(error.__cause__, SyntaxError) or not re.fullmatch(r"[\w./~-]+", value):
            raise
        keyword = value.capitalize() in ("True", "False", "None")
        spelled = value.capitalize() if keyword else f'"{value}"'
        raise InputError(
            f"Cannot apply -p {override!r}: values are written as in Python, with text in quotes. "
            f"Did you mean -p '{name}={spelled}'?"
        ) from None


def _changed(before: dict[Setting, Any]) -> dict[Setting, Any]:
    now = bindings.snapshot()
    return {
        key: value for key, value in now.items() if key not in before or before[key] is not value
    }
