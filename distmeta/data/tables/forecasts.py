"""Orders a table's rows in time. Drawn at random, a query would lie among its own support."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from distmeta.core.errors import InputError, some
from distmeta.data.files.spreadsheet import Sheet
from distmeta.data.tables import cells
from distmeta.data.tables.cells import Decimal, Kind

log = logging.getLogger(__name__)

_OPT_OUT = "If the order of a task's rows does not matter, set TIME_COLUMN=False."


def date_column(
    sheet: Sheet, task_of: np.ndarray, inputs: Mapping[str, Kind], dropped: Sequence[str]
) -> str | None:
    """The one whose dates change within a task, as a date of birth does not."""

    def changes(name: str) -> bool:
        rows = pl.DataFrame({"task": task_of, "date": sheet.column(name)}).drop_nulls()
        return rows.n_unique() > rows["task"].n_unique()

    # Dropping a column keeps it from the model, but the rows still have their order.
    for names in ([name for name in inputs if inputs[name] == "time"], [*inputs, *dropped]):
        dates = [
            name
            for name in names
            if cells.holds_times(sheet, name, any_form=True) and changes(name)
        ]
        if len(dates) > 1:
            raise InputError(
                f"{sheet.name} has dates in {some(list(map(repr, dates)), 10)}. Name the one to "
                f"""forecast by, as in -p 'TIME_COLUMN="{dates[0]}"'. {_OPT_OUT}"""
            )
        if dates:
            return dates[0]
    return None


def times(
    sheet: Sheet, name: str | None, decimal: Decimal | None, is_asked: bool
) -> np.ndarray | None:
    """NaN for a row that has none, unless the user has named the column."""
    if name is None:
        return None
    try:
        kind = cells.kind_of(sheet, name)
        found = cells.values(sheet, name, "time" if kind == "text" else kind, decimal)
    except InputError as error:
        raise InputError(f"{error.message} To forecast, it must be read. {_OPT_OUT}") from None
    if missing := sheet.lines[np.isnan(found)].tolist():
        if is_asked:
            raise InputError(f"These rows of {sheet.name} have no {name!r}: {some(missing, 10)}.")
        log.warning("Left out the rows of %s with no %r: %s.", sheet.name, name, some(missing, 20))
    return found
