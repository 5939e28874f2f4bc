"""Looks into the parsed config without calling anything that it names."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from gin.config import ConfigurableReference, iterate_references

from distmeta.config.gin_internals import Key, as_text, operative_table, table, target
from distmeta.core.errors import InputError
from distmeta.core.experiment import MAY_CHANGE

Setting = tuple[Key, str]  # With the name of a parameter.

ROOT = "distmeta.Experiment"
MACRO = "gin.macro"
_CONSTANT = "gin.constant"


class Use(NamedTuple):
    """A configurable that the experiment refers to, directly or not."""

    scopes: tuple[str, ...]
    selector: str
    fixed: bool  # Whether its settings must stay the same on resume.
    called: bool = True  # By gin, and not handed over as a function.

    def origins(self) -> list[Key]:
        """Where its bindings may come from, the most general first."""
        return [("/".join(self.scopes[:n]), self.selector) for n in range(len(self.scopes) + 1)]

    def bindings(self) -> dict[str, Any]:
        return {name: v for key in self.origins() for name, v in table().get(key, {}).items()}

    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(target(self.selector)).parameters)

    def is_fixed(self, parameter: str) -> bool:
        if self.selector == ROOT:
            free = parameter in MAY_CHANGE
        else:
            own_path = parameter == "path" and not is_users(self.selector)
            free = own_path or macro_name(self.bindings().get(parameter)) == "DATA_PATH"
        return self.fixed and not free


def snapshot() -> dict[Setting, Any]:
    return {(key, name): v for key, values in table().items() for name, v in values.items()}


def is_users(selector: str) -> bool:
    return not selector.startswith(("distmeta.", "optax.", "gin."))


def name_of(key: Key, parameter: str) -> str:
    """A binding's name as a user would write it."""
    scope, selector = key
    if selector == MACRO:
        return scope
    return f"{scope}/{selector.removeprefix('distmeta.')}.{parameter}".lstrip("/")


def macro_name(value: Any) -> str | None:
    is_macro = isinstance(value, ConfigurableReference) and value.config_key[1] == MACRO
    return value.config_key[0] if is_macro else None


def references(value: Any) -> list[Any]:
    return list(iterate_references(value))


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` with each reference inside it passed through `replace`."""
    if isinstance(value, ConfigurableReference):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(substitute(item, replace) for item in value)
    if type(value) is dict:
        # In the order in which gin writes them into a saved config.
        return {key: substitute(value[key], replace) for key in sorted(value, key=str)}
    return value


def expand(value: Any) -> Any:
    """`value` with its macros and constants written out."""

    def replace(reference: Any) -> Any:
        if macro_name(reference):
            return expand(table()[reference.config_key]["value"])
        return copy.deepcopy(reference) if reference.config_key[1] == _CONSTANT else reference

    return substitute(value, replace)


def built(parameter: str) -> Any:
    """One argument of the experiment, without building the others."""
    return copy.deepcopy(table()["", ROOT][parameter])  # That is how gin calls references.


def uses(ignored: Collection[tuple[str, str]] = ()) -> list[Use]:
    """All that the experiment refers to, and a user's own configurables, which code may call.

    The `ignored` parameters, each with its configurable's full name, are not followed.
    """

    def walk(use: Use, path: tuple[Key, ...], ignored: Collection = ignored) -> Iterator[Use]:
        if use.origins()[-1] in path:
            raise InputError(f"{name_of(use.origins()[-1], '*')} is defined in terms of itself.")
        yield use
        for parameter, value in use.bindings().items():
            if (use.selector, parameter) in ignored:
                continue
            for reference in references(value):
                # A function that a macro hands over is called after the macro's scope has ended.
                around = use.scopes if reference.evaluate or use.selector != MACRO else ()
                scopes, selector = tuple(reference.scopes) or around, reference.config_key[1]
                referred = Use(scopes, selector, use.is_fixed(parameter), reference.evaluate)
                yield from walk(referred, (*path, use.origins()[-1]), ignored)

    found = list(walk(Use((), ROOT, fixed=True), ()))
    seen = {use.selector for use in (walk(Use((), ROOT, True), (), ()) if ignored else found)}
    for scope, selector in table():
        if is_users(selector) and not scope and selector not in seen:
            found += walk(Use((), selector, fixed=True), ())
    return found


def live_keys(ignored: Collection[tuple[str, str]] = ()) -> set[Key]:
    return {key for use in uses(ignored) for key in use.origins()}


def operative_text() -> str:
    """The config with its defaults, including what is bound but will only be called later."""
    merged: dict[Key, dict[str, Any]] = {}
    for (scope, selector), values in operative_table().items():
        # Gin files what a macro calls under the macro's name, where it would outrank an override.
        is_macros = selector != MACRO and (scope, MACRO) in table()
        own = table().get((scope, selector), {}) if is_macros else {}
        inherited = {name: value for name, value in values.items() if name not in own}
        merged.setdefault(("" if is_macros else scope, selector), {}).update(inherited)
    for key in live_keys() & table().keys():
        merged[key] = merged.get(key, {}) | table()[key]
    return as_text(merged)
