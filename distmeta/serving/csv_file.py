"""Writes answers as a CSV that a spreadsheet can safely open."""

import polars as pl

from distmeta.core.errors import InputError

_FORMULA = r"^[=+\-@\t\r]"
_NUMBER = r"^[+-]?[\d.,]+([eE][+-]?\d+)?%?$"


def to_csv(frame: pl.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if nested := [name for name, dtype in frame.schema.items() if dtype.is_nested()]:
        raise InputError(f"A CSV cannot hold the lists in the column {nested[0]!r}. Drop it.")
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    frame = frame.with_columns(_defused(text).name.keep())
    frame.columns = pl.select(_defused(pl.lit(pl.Series(frame.columns)))).to_series().to_list()
    return frame.write_csv()


def _defused(text: pl.Expr) -> pl.Expr:
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return pl.when(is_formula).then("'" + text).otherwise(text)
