"""Meta-learning on JAX: one sharded, resumable training loop.

`__init__.pyi` lists the public names, for editors and type checkers. Here each one is loaded on
first use, so that `distmeta --help` need not wait for JAX.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

_HOMES = {
    name.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom) and statement.module
    for name in statement.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'distmeta' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
