"""Reads a table's cells as numbers, times or text, and refuses to guess where that is unsafe."""

from collections.abc import Iterable
from typing import Literal, NoReturn

import numpy as np
import polars as pl

from distmeta.core.errors import InputError
from distmeta.data.files.spreadsheet import Sheet

Decimal = Literal[".", ","]
Kind = Literal["number", "time", "text"]

# In a column of text these are ordinary words: NA may be North America.
_MISSING = r"(?i)^(n/?a|nan|nat|null|none|\?|\.|-+|#[a-z/0]+[!?]?)$"
_YEAR_FIRST = r"^(\d{4})[./-](\d\d?)[./-](\d\d?)($|[ T])"
_MONTH = r"^(\d{4}-(0[1-9]|1[0-2]))$"
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_YEAR_LAST = r"^(\d\d?)[./-](\d\d?)[./-](\d{4})($|[ T])"
_OTHER_DATE = (
    r"^(\d{1,2}[./-]\d{1,2}[./-]\d{2,4}"
    r"|(\d{1,2}\.?[ -]\pL{3,9}\.?|\pL{3,9} \d{1,2},)[ -]\d{2,4})( |$)"
)
_NO_LABEL = r"^(NA|#?N/A|NaN|nan|NULL|null|\?)$"  # As R, pandas and spreadsheets write a gap.
_SAMPLE = 5000
_FEW = 20  # So many distinct texts are categories, even if they begin with digits.


def kind_of(sheet: Sheet, name: str) -> Kind:
    """What most of a column's cells are. Reading it then names any cell that is not."""
    column = sheet.column(name)
    if column.dtype.is_numeric():
        return "number"
    if holds_times(sheet, name):
        return "time"
    sample = _present(_sample(text(sheet, name))).drop_nulls()
    plain = _undecorated(sample)
    if not len(sample) or _most(_are_numbers(plain)):
        return "number"
    if _most(sample.str.contains(_MONTH)) and sample.n_unique() > _FEW:
        return "time"
    is_date = _most(sample.str.contains(_OTHER_DATE))
    if is_date or (_most(plain.str.contains(r"^[<>≤≥~+-]*\d")) and sample.n_unique() > _FEW):
        raise InputError(
            f"The column {name!r} of {sheet.name} holds cells like {sample[0]!r}. Write dates as "
            "YYYY-MM-DD and numbers without units, or name it in DROP_COLUMNS or TEXT_COLUMNS."
        )
    return "text"


def holds_times(sheet: Sheet, name: str, any_form: bool = False) -> bool:
    """Whether cells are dates. With `any_form`, also if written as numbers, or unreadably."""
    column = sheet.column(name)
    if any_form and (column.dtype.is_integer() or column.dtype == pl.String):
        sample = _sample(column).cast(pl.String)
        if len(sample) and sample.str.contains(_COMPACT_DATE).all():
            return True
    if column.dtype != pl.String:
        return column.dtype in (pl.Date, pl.Datetime)
    forms = "|".join([_YEAR_FIRST, _YEAR_LAST, *[_OTHER_DATE, _MONTH] * any_form])
    return _most(_present(_sample(column)).drop_nulls().str.contains(forms))


def text(sheet: Sheet, name: str) -> pl.Series:
    column = sheet.column(name)
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object, pl.Duration):
        raise InputError(f"The column {name!r} holds {column.dtype}. Name it in DROP_COLUMNS.")
    if column.dtype.is_float():  # Whole numbers become floats in a column that has a gap.
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return column.cast(pl.String).str.normalize("NFC")


def labels(sheet: Sheet, name: str, are_tasks: bool = False) -> pl.Series:
    """Names of classes or tasks. 1.0 is 1, and NA is missing, though not among named tasks."""
    names = text(sheet, name)
    if are_tasks:  # There 1,000 is a thousand, and 1.000 may be.
        is_grouped = names.str.contains(r"^[1-9]\d{0,2}(,\d{3})+$").fill_null(False)
        names = (
            names.str.replace_all(",", "").zip_with(is_grouped, names)
            if is_grouped.any()
            else names
        )
    zeros = r"^(-?\d+)[.,](00?|0{4,})$" if are_tasks else r"^(-?\d+)[.,]0+$"
    names = names.str.replace(zeros, "${1}")
    if are_tasks and not _most(_sample(names).str.contains(r"^\d+$")):
        return names
    return pl.select(pl.when(~names.str.contains(_NO_LABEL)).then(names)).to_series()


def values(sheet: Sheet, name: str, kind: Kind, decimal: Decimal | None) -> np.ndarray:
    """Float64, with NaN for a missing cell, and times in days since 1970.

    Args:
      decimal: The file's decimal mark, for a column whose own cells do not show it.
    """
    column = sheet.column(name)
    if kind == "time":
        numbers = _days(sheet, name)
    elif column.dtype.is_numeric():
        numbers = column.cast(pl.Float64)
    else:
        numbers = _numbers(sheet, name, decimal)
    if numbers.is_infinite().any():
        _refuse(sheet, name, numbers.is_infinite(), "a finite number")
    return numbers.to_numpy()


def decimal_mark(
    sheet: Sheet, numeric: Iterable[str], trained: tuple[str | None, Decimal | None] | None = None
) -> Decimal | None:
    """The one that those columns show or, where that is safe, the one to expect.

    Args:
      trained: The separator and the mark of the table that a model was trained on.
    """
    columns = [
        _sample(sheet.column(name)) for name in numeric if sheet.column(name).dtype == pl.String
    ]
    sample = pl.concat([pl.Series(dtype=pl.String), *columns]).head(10**6)
    if shown := _shown(sample):
        return shown
    separator, mark = trained or (None, None)
    if sheet.separator not in (",", None):
        return mark if sheet.separator == separator else None
    if mark != ",":
        return "."
    # Some spreadsheets quote decimal commas, but most files with this separator have points.
    if sample.str.contains(",").any():
        return "," if sheet.separator == separator else None
    return None if sheet.separator == separator else "."


def _numbers(sheet: Sheet, name: str, decimal: Decimal | None) -> pl.Series:
    cells = sheet.column(name).cast(pl.String)
    quick = cells.cast(pl.Float64, strict=False)
    if decimal == "." and quick.null_count() == cells.null_count():
        return quick
    plain = _undecorated(_present(cells))
    mark = _shown(plain) or decimal
    if mark is None and (doubtful := plain.str.contains(r"\d[.,]\d")).any():
        row = doubtful.arg_max() or 0
        raise InputError(
            f"Row {sheet.lines[row]} of {sheet.name} has {cells[row]!r} for {name!r}, which may "
            "have decimals or thousands. Save it with another number of decimals, or name the "
            """decimal mark in training, as in -p 'DECIMAL=","'."""
        )
    mark = mark or "."
    if (wrong := ~plain.str.contains(_number(mark))).any():
        _refuse(sheet, name, wrong, "a number")
    digits = plain.str.replace_all("[,%]" if mark == "." else "[.%]", "").str.replace(",", ".")
    percent = plain.str.ends_with("%").cast(pl.Float64)
    return digits.cast(pl.Float64) / (1 + 99 * percent)


def _days(sheet: Sheet, name: str) -> pl.Series:
    if (times := sheet.column(name)).dtype in (pl.Date, pl.Datetime):
        return times.dt.epoch("ms") / 86_400_000
    cells = _present(text(sheet, name))
    readings = [_times(cells, "${3}-${2}-${1}${4}")]
    # With dots the day comes first. With slashes only a number above 12 tells.
    if cells.str.contains(r"^\d\d?[/-]").any():
        readings.append(_times(cells, "${3}-${1}-${2}${4}"))
    times, *others = sorted(readings, key=pl.Series.null_count)
    if (wrong := times.is_null() & cells.is_not_null()).any():
        _refuse(sheet, name, wrong, "a time like 2030-12-31 or 2030-12-31 23:59")
    for other in others:
        if other.null_count() == times.null_count() and (differs := other != times).any():
            row = differs.arg_max() or 0
            raise InputError(
                f"Row {sheet.lines[row]} of {sheet.name} has {cells[row]!r} for {name!r}, and no "
                "row shows whether the day or the month comes first. Write dates as YYYY-MM-DD."
            )
    return times.dt.epoch("ms") / 86_400_000


def _times(cells: pl.Series, year_last: str) -> pl.Series:
    """Writes all dates in one form, since polars would take its format from the first cell."""
    if not cells.str.contains(r"^\d{4}-\d\d-\d\d").all():
        cells = (
            cells.str.replace(_MONTH, "${1}-01")
            .str.replace(_YEAR_LAST, year_last)
            .str.replace(_YEAR_FIRST, "${1}-0${2}-0${3}${4}")
            .str.replace(r"^(\d{4})-0?(\d\d)-0?(\d\d)($|[ T])", "${1}-${2}-${3}${4}")
        )
    full = (
        cells.str.replace(r"^(.{10})$", "${1}T00:00")
        .str.replace(r"^(.{10}) (\d:)", "${1}T0${2}")
        .str.replace(r"^(.{10})[ T](\d\d:\d\d)($|[^:])", "${1}T${2}:00${3}")
        .str.replace(r"^(.{10})[ T]([\d:.]+)Z?$", "${1}T${2}+00:00")
    )
    return full.str.to_datetime("%+", time_unit="us", strict=False)


def _refuse(sheet: Sheet, name: str, wrong: pl.Series, wanted: str) -> NoReturn:
    row = wrong.arg_max() or 0
    raise InputError(
        f"Row {sheet.lines[row]} of {sheet.name} has {sheet.column(name)[row]!r:.80} for {name!r}, "
        f"which is not {wanted}. Correct it or empty it. If the column holds categories, train "
        "with it in TEXT_COLUMNS."
    )


def _number(mark: str) -> str:
    thousands = "," if mark == "." else r"\."
    whole = rf"([1-9]\d{{0,2}}({thousands}\d{{3}})+|\d+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?%?$"


def _are_numbers(cells: pl.Series) -> pl.Series:
    return cells.str.contains(f"{_number('.')}|{_number(',')}")


def _shown(cells: pl.Series) -> Decimal | None:
    """The mark under which more of the cells are numbers. 1,234 is one under both."""
    point, comma = (cells.str.contains(_number(mark)).sum() for mark in ".,")
    return None if point == comma else "." if point > comma else ","


def _present(cells: pl.Series) -> pl.Series:
    return pl.select(pl.when(~cells.str.contains(_MISSING)).then(cells)).to_series()


def _undecorated(cells: pl.Series) -> pl.Series:
    """Without currency signs, or the spaces and apostrophes that some put between thousands."""
    plain = cells.str.replace_all(r"[\s'\u2019](\d{3})\b", "${1}")
    plain = plain.str.replace_all(r"\s*\p{Sc}\s*|\s+(%)", "${1}")
    return plain.str.replace(r"^(?:\u2212(.*)|\((.*)\))$", "-${1}${2}")  # Accountants write (1).


def _sample(column: pl.Series) -> pl.Series:
    column = column.drop_nulls()
    return column.gather_every(1 + len(column) // _SAMPLE)


def _most(flags: pl.Series) -> bool:
    return 2 * flags.sum() > len(flags)
