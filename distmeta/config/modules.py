"""Finds and copies the user's own Python modules, on which a run's weights depend."""

import importlib.abc
import importlib.machinery
import importlib.util
import io
import sys
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

Files = dict[str, bytes]  # By their paths below the folder that they are imported from.

# These may be checkouts too, but there must never be two of any in a process.
_LIBRARIES = {"distmeta", "gin", "jax", "jaxlib", "flax", "optax", "numpy", "__main__"}


def top(module: str) -> str:
    return module.partition(".")[0]


def tops(files: Files) -> set[str]:
    return {name.partition("/")[0].removesuffix(".py") for name in files}


def location(name: str) -> Path | None:
    """The file or the package of a loaded module, if it is the user's and not a library's."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or name in _LIBRARIES or name in sys.stdlib_module_names:
        return None
    places = spec.submodule_search_locations or [spec.origin] * spec.has_location
    path = next(map(Path, places), None)
    return None if path is None or {"site-packages", "dist-packages"} & {*path.parts} else path


def folders(imports: Iterable[str]) -> list[Path]:
    """Where the user's modules among these are imported from."""
    return sorted({path.parent for name in imports if (path := location(top(name)))})


def read(path: Path) -> Files:
    files = path.rglob("*.py") if path.is_dir() else [path] * (path.suffix == ".py")
    return {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in files}


def collector(imports: Sequence[str], loaded_before: set[str]) -> Callable[[], Files]:
    """Gives the modules that a config has brought in, each as it was when it was first seen.

    A model may import more as it is traced, and the user may edit the rest in the meantime.
    """
    homes, known = folders(imports), dict[str, Files]()

    def collect() -> Files:
        for name in {top(name) for name in list(sys.modules)} - known.keys() if homes else ():
            if (path := location(name)) and (path.parent in homes or name not in loaded_before):
                copy = next((x for x in sys.meta_path if isinstance(x, Copies)), None)
                known[name] = (copy and copy.of(name)) or read(path)
        return {name: code for files in known.values() for name, code in files.items()}

    collect()
    return collect


def zipped(files: Files) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, code in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), code)
    return buffer.getvalue() if files else b""


def unzipped(content: bytes) -> Files:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


class Copies(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Imports modules from memory. Each seems to lie in its home, beside the files it reads."""

    def __init__(self, files: Files, homes: Sequence[str]):
        self._files, self._homes, self._by_path = files, homes, dict[str, bytes]()

    def of(self, name: str) -> Files:
        return {path: code for path, code in self._files.items() if tops({path: code}) == {name}}

    def find_spec(self, fullname: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        stem = fullname.replace(".", "/")
        if self._file(fullname):
            return importlib.util.spec_from_loader(fullname, self)
        if any(name.startswith(f"{stem}/") for name in self._files):  # It has no __init__.py.
            spec = importlib.machinery.ModuleSpec(fullname, None, is_package=True)
            spec.submodule_search_locations = [self._at_home(stem)]
            return spec
        return None

    def get_filename(self, fullname: str) -> str:
        path = self._at_home(name := self._file(fullname))
        self._by_path[path] = self._files[name]
        return path

    def get_data(self, path: str) -> bytes:
        return self._by_path[path] if path in self._by_path else Path(path).read_bytes()

    def _file(self, module: str) -> str:
        stem = module.replace(".", "/")
        return next(
            (name for name in (f"{stem}/__init__.py", f"{stem}.py") if name in self._files), ""
        )

    def _at_home(self, name: str) -> str:
        paths = [Path(home, name) for home in self._homes] or [Path(name)]
        return str(next((path for path in paths if path.exists()), paths[0]))
