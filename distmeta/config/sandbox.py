"""A saved config's own gin state and modules, apart from the caller's and from any other's."""

import contextlib
import functools
import os
import re
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from distmeta.config import bindings, gin_internals, modules, parsing
from distmeta.config.modules import Files, top
from distmeta.core.errors import InputError
from distmeta.storage.files import files_below
from distmeta.storage.run_directory import CODE

EXPORTED_CODE = "code"

_turn = threading.RLock()  # What is swapped belongs to the whole process.


class Sandbox:
    def __init__(self, config: epath.Path):
        text = config.read_bytes().decode("utf-8-sig", "replace")
        self._homes = parsing.import_folders(text, str(config))
        imports = set(re.findall(r"(?m)^(?:import|from) +(\w+)", text))
        files = _files(config, self._homes, imports)
        self._names, self._copies = modules.tops(files), modules.Copies(files, self._homes)
        self._modules: dict[str, Any] = {}
        self._entered = False

        def is_shared(module: str) -> bool:
            name = top(module)
            is_callers = name == "__main__" or (modules.location(name) and name not in imports)
            return not is_callers and name not in self._names

        self._state = gin_internals.blank_state(is_shared)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _turn, contextlib.ExitStack() as stack:
            if not self._entered:
                stack.enter_context(self._swapped())
            yield

    def around(self, function: Callable | None) -> Any:
        """Gin hands a configurable its settings when it is called, as it may be in any trace."""
        return function and self.entered()(functools.partial(function))

    @contextlib.contextmanager
    def _swapped(self) -> Iterator[None]:
        displaced, path = self._take_out(), sys.path[:]
        sys.modules.update(self._modules)
        sys.path[:0] = self._homes
        sys.meta_path.insert(0, self._copies)
        loaded, outer, self._entered = set(sys.modules), gin_internals.swap_state(self._state), True
        try:
            yield
        finally:
            self._state, self._entered = gin_internals.swap_state(outer), False
            if new := {top(name) for name in sys.modules.keys() - loaded}:
                self._names |= {name for name in new - loaded if modules.location(name)}
                # A library registers its configurables only once, and the caller may need them.
                gin_internals.copy_configurables(
                    self._state,
                    outer,
                    lambda name, module: (
                        bindings.is_users(name) and top(module) in new - self._names
                    ),
                )
            sys.meta_path.remove(self._copies)
            sys.path[:] = path
            self._modules = self._take_out()
            sys.modules.update(displaced)

    def _take_out(self) -> dict[str, Any]:
        names = (
            [name for name in list(sys.modules) if top(name) in self._names] if self._names else []
        )
        return {name: sys.modules.pop(name) for name in names}


def for_recipes(files: Sequence[epath.PathLike]) -> contextlib.AbstractContextManager:
    """A run's own config comes with its copy of the code. Other recipes import as usual."""
    first = epath.Path(files[0])
    has_copy = first.name == "config.gin" and (first.parent / CODE).exists()
    return Sandbox(first).entered() if has_copy else contextlib.nullcontext()


def _files(config: epath.Path, homes: Sequence[str], imports: set[str]) -> Files:
    if (archive := config.parent / CODE).exists():
        try:
            return modules.unzipped(archive.read_bytes())
        except (zipfile.BadZipFile, OSError) as error:
            raise InputError(
                f"{archive}, the run's copy of your code, is damaged: {error}"
            ) from None
    if homes == [os.path.join(config.parent, EXPORTED_CODE)]:
        folder = config.parent / EXPORTED_CODE
        files = files_below(folder) if folder.is_dir() else []
        return {str(x.relative_to(folder)): x.read_bytes() for x in files if x.suffix == ".py"}
    # A run of the first release has no copy, but must not get other modules of the same names.
    paths = (
        Path(home, name + suffix) for home in homes for name in imports for suffix in ("", ".py")
    )
    return {name: code for x in paths if x.exists() for name, code in modules.read(x).items()}
