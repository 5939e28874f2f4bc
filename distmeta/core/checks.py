"""Checks settings against their type annotations, so that a wrong one fails before compiling."""

import functools
import inspect
import math
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import typeguard

from distmeta.core.errors import InputError


class Range(NamedTuple):
    low: float
    high: float = math.inf


Count = Annotated[int, Range(1, 2**31 - 1)]
Natural = Annotated[int, Range(0, 2**31 - 1)]
# Far beyond any real use, so that a slip of the finger is refused and does not hang.
Shots = Annotated[int, Range(1, 10_000)]  # Of an episode: classes, or examples of each.
Side = Annotated[int, Range(1, 2048)]  # Of an image.
Batch = Annotated[int, Range(1, 2**20)]  # Tasks in a step.
EpisodeCount = Annotated[int, Range(1, 10**8)]
InnerSteps = Annotated[int, Range(0, 10**6)]
EpisodeSteps = Annotated[int, Range(1, 10**6)]  # The same, where none is too few.
Seed = Annotated[int, Range(0, 2**32 - 1)]
Rate = Annotated[float, Range(0)]
Positive = Annotated[float, Range(math.ulp(0))]


def check(name: str, value: Any, annotation: Any) -> None:
    """Raises `InputError` unless `value` has the annotated type and lies in its `Range`."""
    options = typing.get_args(annotation) if _is_union(annotation) else (annotation,)
    if not any(_fits(value, option) for option in options):
        if float in options:  # Optax lists every kind of scalar and array.
            options = tuple(option for option in options if option in (float, type(None)))
        wanted = " or ".join(dict.fromkeys(_describe(option) for option in options))
        hint = (
            " Call it, by adding ()." if inspect.isclass(value) or inspect.isfunction(value) else ""
        )
        raise InputError(f"{name} must be {wanted}, but is {value!r:.200}.{hint}")


def check_fields(instance: Any) -> None:
    """Checks every field of a dataclass."""
    for name, annotation in annotations(type(instance)).items():
        check(f"{type(instance).__name__}.{name}", getattr(instance, name), annotation)


def checked[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function check its arguments on every call."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        hints = annotations(function)
        for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items():
            check(f"{function.__name__}.{name}", value, hints[name])
        return function(*args, **kwargs)

    return wrapper


def annotations(target: Callable[..., Any]) -> dict[str, Any]:
    """The annotation of each parameter of a function or class."""
    return {
        name: parameter.annotation
        for name, parameter in inspect.signature(target, eval_str=True).parameters.items()
        if parameter.annotation is not parameter.empty
    }


def _is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, types.UnionType)


def _fits(value: Any, annotation: Any) -> bool:
    value = value.item() if isinstance(value, np.generic) else value
    if typing.get_origin(annotation) is Annotated:
        base, *notes = typing.get_args(annotation)
        ranges = [note for note in notes if isinstance(note, Range)]
        return _fits(value, base) and all(low <= value <= high for low, high in ranges)
    if isinstance(value, bool) and annotation in (int, float):
        return False
    if typing.get_origin(annotation) is Callable:
        return callable(value)
    if typing.get_origin(annotation) is Sequence:
        (item,) = typing.get_args(annotation)
        return isinstance(value, list | tuple | range) and all(_fits(x, item) for x in value)
    try:
        strategy = typeguard.CollectionCheckStrategy.ALL_ITEMS
        typeguard.check_type(value, annotation, collection_check_strategy=strategy)
    except typeguard.TypeCheckError:
        return False
    return True


def _describe(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated and isinstance(limits := arguments[1], Range):
        if limits.low == math.ulp(0):
            return "a number above 0"
        upper = f"to {limits.high:,}" if math.isfinite(limits.high) else "up"
        return f"{_describe(arguments[0])} from {limits.low} {upper}"
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if origin is Sequence:
        return f"a list, each item {_describe(arguments[0])}"
    name = getattr(origin or annotation, "__name__", str(annotation))
    return _PLAIN_NAMES.get(name, f"of type {name}")


_PLAIN_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "True or False",
    "str": "a string",
    "NoneType": "None",
    "Callable": "a function",
}
