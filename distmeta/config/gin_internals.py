"""All that relies on gin's private tables. `test_internals.py` guards it.

Gin has no public way to list its bindings, or to keep two configs apart in one process.
"""

from collections.abc import Callable
from typing import Any

from etils import epath
from gin import config as internals

Key = tuple[str, str]  # A scope and the full name of a configurable.


def table() -> dict[Key, dict[str, Any]]:
    return internals._CONFIG


def read_files_with(reader: Callable[[str], Any]) -> None:
    internals._FILE_READERS[:] = [(reader, lambda path: epath.Path(path).exists())]


def imported_modules() -> list[str]:
    return [statement.module for statement in internals._IMPORTS]


def is_registered(selector: str) -> bool:
    return selector in internals._REGISTRY


def blank_state(keeps: Callable[[str], bool]) -> dict[str, Any]:
    """All of gin's globals, with no bindings and only the configurables of the modules kept."""
    state: dict[str, Any] = {
        "_REGISTRY": type(internals._REGISTRY)(), "_INVERSE_REGISTRY": {},
        "_CONSTANTS": type(internals._CONSTANTS)(), "_SCOPE_MANAGER": internals._ScopeManager(),
        "_CONFIG": {}, "_OPERATIVE_CONFIG": {}, "_SINGLETONS": {}, "_IMPORTS": set(),
        "_FILE_READERS": [], "_LOCATION_PREFIXES": [""],
        "_CONFIG_IS_LOCKED": False, "_INTERACTIVE_MODE": True,  # Names may be defined again.
    }  # fmt: skip
    for name, value in internals._CONSTANTS.items():
        state["_CONSTANTS"][name] = value
    copy_configurables(vars(internals), state, lambda selector, module: keeps(module))
    return state


def swap_state(state: dict[str, Any]) -> dict[str, Any]:
    """Puts that in the place of gin's globals, and returns what they were."""
    previous = {name: getattr(internals, name) for name in state}
    vars(internals).update(state)
    return previous


def copy_configurables(
    source: dict[str, Any], to: dict[str, Any], wanted: Callable[[str, str], bool]
) -> None:
    """Copies the configurables that `to` lacks, if their selector and module are `wanted`."""
    for selector, entry in list(source["_REGISTRY"].items()):
        module = getattr(entry.wrapped, "__module__", None) or ""
        if selector not in to["_REGISTRY"] and wanted(selector, module):
            to["_REGISTRY"][selector] = to["_INVERSE_REGISTRY"][entry.wrapped] = entry


def target(selector: str) -> Callable[..., Any]:
    return internals._REGISTRY[selector].wrapped


def operative_table() -> dict[Key, dict[str, Any]]:
    """The settings of all that has been called, defaults included."""
    return internals._OPERATIVE_CONFIG


def as_text(settings: dict[Key, dict[str, Any]]) -> str:
    return internals._config_str(settings)
