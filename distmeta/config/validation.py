"""Finds the mistakes that gin lets through: unused settings, missing ones and wrong types."""

import difflib
from collections.abc import Iterable

import gin

from distmeta.config import bindings, gin_internals
from distmeta.config.bindings import MACRO, ROOT, Setting
from distmeta.config.gin_internals import Key
from distmeta.core import checks
from distmeta.core.errors import InputError

_LOOP = (
    "optimizer",
    "steps",
    "seed",
    "warm_start",
    "eval_every",
    "log_every",
    "checkpoint_every",
    "rank_by",
)
_TRAINING_ONLY = {*((ROOT, name) for name in _LOOP), ("distmeta.Sampling", "augmentation")}
_OPTAX_RATES = ("learning_rate", "init_value", "peak_value")


def check_used(settings: Iterable[Setting]) -> None:
    """Refuses any of these settings that nothing refers to."""
    live = bindings.live_keys()
    for key, parameter in settings:
        if key in live:
            _check_reaches(key, parameter)
            continue
        scope, selector = key
        name = bindings.name_of(key, parameter)
        if selector == MACRO:
            macros = sorted(scope for scope, selector in live if scope and selector == MACRO)
            close = difflib.get_close_matches(name.upper(), macros, n=1, cutoff=0.75)
            hint = f"Did you mean {close[0]}?" if close else f"It uses {', '.join(macros)}."
            raise InputError(f"The macro {name} is set, but nothing in the recipe uses it. {hint}")
        unused = f"the scope {scope!r}" if ("", selector) in live else f"@{selector}"
        raise InputError(f"{name} is set, but nothing in the recipe refers to {unused}.")


def _check_reaches(key: Key, parameter: str) -> None:
    """Refuses a setting that a narrower scope outranks wherever it applies."""
    winners = {
        [origin for origin in use.origins() if parameter in gin_internals.table().get(origin, {})][
            -1
        ]
        for use in bindings.uses()
        if key in use.origins()
    }
    if key not in winners:
        name, other = (bindings.name_of(each, parameter) for each in (key, min(winners)))
        raise InputError(f"{name} would be ignored, as {other} is set too. Set that instead.")


def check_used_in_evaluation(settings: Iterable[Setting]) -> None:
    live = bindings.live_keys(_TRAINING_ONLY)
    for key, parameter in settings:
        is_size = key[1] == MACRO and key[0].startswith("TRAIN_")
        if key not in live or is_size or (key[1], parameter) in _TRAINING_ONLY:
            raise InputError(
                f"{bindings.name_of(key, parameter)} only affects training. Evaluation scores the "
                "checkpoint that validated best, on episodes that DATA_SEED fixes."
            )


def check_values() -> None:
    """Checks that every setting in use has a value, and one that fits its annotation."""
    uses = bindings.uses()
    for use in uses:
        if use.selector == MACRO and not use.bindings():
            name = "/".join(use.scopes)
            raise InputError(f"The macro {name} is used but never set. Add -p '{name}=...'.")
    for use in uses:
        if use.selector.startswith("gin."):
            continue
        key, bound = use.origins()[-1], use.bindings()
        if use.selector == ROOT and not bound:
            raise InputError("The config defines no experiment. Name a shipped recipe first.")
        if use.selector.startswith("optax."):
            _check_optimizer(use, [other for other in uses if other.selector == use.selector])
        try:
            hints = checks.annotations(gin_internals.target(use.selector))
        except NameError:  # Annotations may name types that exist only for a type checker.
            hints = {}
        for parameter, raw in bound.items():
            name = bindings.macro_name(raw) or bindings.name_of(key, parameter)
            value = bindings.expand(raw)
            if value is gin.REQUIRED:
                raise InputError(f"{name} has no default. Add -p '{name}=...'.")
            # What a reference stands for is only known, and checked, once it is called.
            if parameter in hints and not bindings.references(value):
                is_rate = use.selector.startswith("optax.") and parameter in _OPTAX_RATES
                checks.check(name, value, checks.Rate | None if is_rate else hints[parameter])


def _check_optimizer(use: bindings.Use, alike: list[bindings.Use]) -> None:
    if any(other.called for other in alike):
        return
    if "learning_rate" in use.bindings():
        raise InputError(
            f"{use.selector}.learning_rate would be ignored, as the optimizer is handed its rate. "
            "Set OUTER_RATE, SCHEDULE or INNER_RATE."
        )
    inherited = use.bindings().keys() - gin_internals.table().get(use.origins()[-1], {}).keys()
    if inherited and any(not other.scopes for other in alike):
        name = f"{use.selector}.{min(inherited)}"
        raise InputError(
            f"{name} would reach @{'/'.join(use.scopes)}/{use.selector} too. Give each optimizer a "
            f"scope, as in OPTIMIZER=@outer/{use.selector} with outer/{name}."
        )
