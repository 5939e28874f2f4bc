"""Refuses numbers that are most likely no measurements, such as -999 for a missing one."""

import numpy as np
import polars as pl

from distmeta.core.errors import InputError
from distmeta.data.files.spreadsheet import Sheet

_MARKS = [-99, *(sign * (10**digits - 1) for sign in (1, -1) for digits in range(3, 10))]
_FAR = 20  # Deviations.


def check_targets(sheet: Sheet, name: str, values: np.ndarray) -> None:
    """A mark must lie further from the other values than they do from each other."""
    if len(rest := values[~np.isin(values, _MARKS)]) and (span := np.ptp(rest)):
        refuse_marks(
            sheet, name, values, (values < rest.min() - span) | (values > rest.max() + span)
        )


def check_support(
    sheet: Sheet, name: str, values: np.ndarray, tasks: pl.Series, scale: float
) -> None:
    """One wild target moves all of its task's answers. `scale` is the usual spread in a task."""
    check_targets(sheet, name, values)
    frame = pl.DataFrame({"task": tasks, "y": values})
    frame = frame.with_columns(y=(pl.col("y") - pl.col("y").median().over("task")).abs())
    spread = pl.col("y").median().over("task").clip(lower_bound=scale)
    if len(rows := frame.select(pl.col("y") > _FAR * spread).to_series().arg_true()):
        raise InputError(
            f"Row {sheet.lines[rows[0]]} of {sheet.name} has {values[rows[0]]:g} for {name!r}, "
            f"over {_FAR} deviations from the rest of its task. Correct it or empty it."
        )


def refuse_marks(sheet: Sheet, name: str, values: np.ndarray, far: np.ndarray) -> None:
    for row in np.flatnonzero(far & np.isin(values, _MARKS))[:1]:
        raise InputError(
            f"Row {sheet.lines[row]} of {sheet.name} has {values[row]:.0f} for {name!r}, far from "
            "all other values. If it marks a missing one, empty those cells."
        )
