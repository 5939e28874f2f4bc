"""Finds the header and the rows of a CSV, TSV or Parquet file, however a spreadsheet saved it."""

import collections
import contextlib
import csv
import difflib
import io
import itertools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from distmeta.core.errors import InputError, some
from distmeta.data.files.listing import File, existing
from distmeta.data.files.spelling import plain

MAX_COLUMNS = 20_000  # A spreadsheet has 16,384.

_SEPARATORS = ",;\t|"
_HEAD_LINES = 50  # The header must be among so many.
_HEAD_BYTES = 2**22
_SUFFIXES = (".csv", ".tsv", ".parquet")


class Sheet(NamedTuple):
    name: str
    cells: pl.DataFrame  # Trimmed text, with null for an empty cell. Parquet keeps its types.
    lines: np.ndarray  # Each row's number, as a spreadsheet shows it.
    separator: str | None = None

    def column(self, name: str) -> pl.Series:
        """Under another name, as polars would take one like `*` or `^a$` for a pattern."""
        return self.cells.get_column(name).alias("cell")

    def where(self, keep: np.ndarray) -> "Sheet":
        if keep.all():
            return self
        return self._replace(cells=self.cells.filter(pl.Series(keep)), lines=self.lines[keep])

    def require(self, columns: Sequence[str], why: str) -> None:
        if missing := [name for name in columns if name not in self.cells.columns]:
            real = self.cells.columns
            close = difflib.get_close_matches(missing[0].lower(), map(str.lower, real), n=1)
            hint = [f" Did you mean {name!r}?" for name in real if [name.lower()] == close]
            raise InputError(
                f"{self.name} has no column {some(list(map(repr, missing)))}, {why}. Its columns "
                f"are {some(list(map(repr, real)), 100)}.{''.join(hint)}"
            )


def read_sheet(data: Any, wanted: Collection[str]) -> Sheet:
    """Reads a file, a folder with one table in it, or a data frame.

    The header is the first line with the most `wanted` names. That tells it from titles. A name in
    another case gets the spelling that is wanted.
    """
    spellings = {plain(name): name for name in wanted}
    sheet = _read(data, lambda name: plain(name) in spellings)
    names = sheet.cells.columns
    counts = collections.Counter(map(plain, names))
    sheet.cells.columns = [
        spellings.get(plain(name), name)
        if counts[plain(name)] == 1 and name not in wanted
        else name
        for name in names
    ]
    return sheet


def _read(data: Any, is_wanted: Callable[[str], bool]) -> Sheet:
    if isinstance(data, File):
        content = data.read()
        return _read_text(str(data), content, content[:_HEAD_BYTES], is_wanted)
    if not isinstance(data, str) and not hasattr(data, "__fspath__"):
        return _typed("The data frame", pl.DataFrame(data))
    path = _one_table(existing(data))
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if not head.startswith(b"PAR1"):
            return _read_text(str(path), path, head, is_wanted)
        parquet = pl.scan_parquet(path, glob=False)
        _check_names(str(path), parquet.collect_schema().names())
        return _typed(str(path), parquet.collect())
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def _one_table(path: Path) -> Path:
    if not path.is_dir():
        return path
    tables = [p for p in sorted(path.glob("[!.]*")) if p.suffix.lower() in _SUFFIXES]
    if len(tables) != 1:
        raise InputError(f"{path} is a folder. Name the CSV, TSV or Parquet file itself.")
    return tables[0]


def _typed(name: str, frame: pl.DataFrame) -> Sheet:
    _check_names(name, frame.columns)
    frame = frame.drop("__index_level_0__", strict=False)  # The row numbers of pandas.
    return Sheet(name, frame.with_columns(_trimmed(pl.col(pl.String))), np.arange(len(frame)) + 1)


def _read_text(
    name: str, source: Path | bytes, head: bytes, is_wanted: Callable[[str], bool]
) -> Sheet:
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{name} is a workbook or an archive. Save the table as CSV UTF-8.")
    not_utf8 = InputError(f"{name} is not UTF-8 text. Save it as CSV UTF-8.")
    if b"\0" in head[:1000]:
        raise not_utf8
    newline = "\r" if b"\r" in head and b"\n" not in head else "\n"
    lines = io.StringIO(head.decode("utf-8-sig", "replace"), newline=newline)
    separator, rows = _header_and_after(list(itertools.islice(lines, _HEAD_LINES)), is_wanted)
    if not rows:
        raise InputError(f"{name} is empty.")
    (skipped, header), width = rows[0], max(len(cells) for _, cells in rows[:2])
    if "\ufffd" in "".join(header):
        raise not_utf8
    _check_names(name, header)
    try:
        frame = pl.read_csv(
            source,
            has_header=False,
            schema=dict.fromkeys(map(str, range(width)), pl.String),
            separator=separator,
            skip_lines=skipped,
            eol_char=newline,
            glob=False,
            raise_if_empty=False,
            missing_columns="insert",  # Spreadsheets may leave out a row's last, empty cells.
        )
    except pl.exceptions.PolarsError as error:
        if "utf" in str(error).lower():
            raise not_utf8 from None
        raise InputError(f"{name} {_fault(source, separator, skipped, width, error)}") from None

    frame = frame.select(_trimmed(pl.all()))
    unnamed = [i for i in range(width) if i >= len(header) or not header[i]]
    # A first column without a name is the row numbers of pandas or R.
    if filled := [i for i in unnamed if i and frame[str(i)].is_not_null().any()]:
        row = frame[str(filled[0])].is_not_null().arg_max()
        raise InputError(
            f"Row {skipped + 1 + (row or 0)} of {name} has a cell in column {filled[0] + 1}, which "
            f"has no name. Name it, or put quotes around any cell that holds {separator!r}."
        )
    kept = [i for i in range(width) if i not in unnamed or frame[str(i)].is_not_null().any()]
    frame = frame.select(pl.col(str(i)).alias(header[i]) for i in kept)
    sheet = Sheet(name, frame, np.arange(len(frame)) + skipped + 1, separator)
    _check_quotes(sheet, newline, len(header))
    return sheet.where(frame.select(pl.any_horizontal(pl.all().is_not_null())).to_numpy()[:, 0])


def _header_and_after(
    lines: list[str], is_wanted: Callable[[str], bool]
) -> tuple[str, list[tuple[int, list[str]]]]:
    """The separator, and from the header on, the last line number and the cells of each row."""
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = []
        with contextlib.suppress(csv.Error):  # Under another separator, a line is one huge cell.
            for cells in reader:
                rows.append((reader.line_num, [cell.strip() for cell in cells]))
        for i, (_, cells) in enumerate(rows):
            if any(cells):
                filled = 1 + sum(map(bool, cells[1:]))  # The first column may have no name.
                wanted = len(set(filter(is_wanted, cells)))
                candidates.append(((wanted, filled, -i), separator, rows[i:]))
    return max(candidates, key=lambda found: found[0], default=((), ",", []))[1:]


def _fault(source: Path | bytes, separator: str, skipped: int, width: int, error: Exception) -> str:
    """Polars does not say where a file goes wrong."""
    content = source if isinstance(source, bytes) else source.read_bytes()
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "replace", newline="")
    reader = csv.reader(itertools.islice(text, skipped, None), delimiter=separator, strict=True)
    try:
        for cells in reader:
            if len(cells) > width:
                return (
                    f"has {len(cells)} cells in line {skipped + reader.line_num}, but {width} "
                    f"columns. Put quotes around any cell that holds {separator!r}."
                )
    except csv.Error:
        return f"has a quote that is not closed, at or before line {skipped + reader.line_num}."
    for number, line in enumerate(content.splitlines(), 1):
        if line.count(b'"') % 2:
            return f"has a stray quote in line {number}. Write it twice within a quoted cell."
    return f"cannot be read: {str(error).strip().splitlines()[0]:.300}"


def _check_quotes(sheet: Sheet, newline: str, width: int) -> None:
    """Two stray quotes, such as ditto marks, would turn all the rows between them into one cell."""
    for column in map(sheet.column, sheet.cells.columns):
        if column.str.contains(newline, literal=True).any():
            breaks = column.str.count_matches(newline, literal=True)
            cuts = column.str.count_matches(sheet.separator or ",", literal=True)
            # Trimming may have taken a break, or some tabs, from the ends.
            if (
                rows := (breaks > 0)
                & ((cuts.cast(int) - breaks * (width - 1)).abs() < breaks.clip(0, width))
            ).any():
                raise InputError(
                    f"A quote in row {sheet.lines[rows.arg_max() or 0]} of {sheet.name} is closed "
                    "only some rows later. Remove it, or write it twice within a quoted cell."
                )


def _check_names(name: str, header: Sequence[str]) -> None:
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{name} has {len(header):,} columns. The limit is {MAX_COLUMNS:,}.")
    for first, second in itertools.pairwise(sorted(filter(None, header))):
        if first == second:
            raise InputError(f"{name} has two columns called {first!r}. Rename one.")


def _trimmed(text: pl.Expr) -> pl.Expr:
    stripped = text.str.strip_chars()
    # `distmeta predict` puts an apostrophe before text that a spreadsheet would run.
    return pl.when(stripped != "").then(stripped.str.replace(r"^'([=+\-@])", "${1}")).name.keep()
