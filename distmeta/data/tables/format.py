"""How a table's columns become a model's inputs and targets. It is fitted on training tasks."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from distmeta.core.errors import InputError, some
from distmeta.core.source import Rows, saved_fields
from distmeta.data.files.spreadsheet import Sheet, read_sheet
from distmeta.data.tables import cells, suspects
from distmeta.data.tables.cells import Decimal, Kind

log = logging.getLogger(__name__)

MAX_CATEGORIES = 100

_FAR = 5  # Standard deviations, beyond which an input grows only logarithmically.


class Column(NamedTuple):
    name: str
    kind: Kind
    mean: float = 0.0
    scale: float = 1.0
    has_gaps: bool = False  # A further input then says whether the cell was missing.
    categories: Sequence[str] = ()
    filled: float | None = None  # The share of training's cells that were not empty.

    @property
    def width(self) -> int:
        return len(self.categories) if self.kind == "text" else 1 + self.has_gaps

    def read(self, sheet: Sheet, decimal: Decimal | None) -> np.ndarray:
        """As a target: class names, or values in their own units."""
        if self.kind == "text":
            return cells.labels(sheet, self.name).to_numpy()
        return cells.values(sheet, self.name, "number", decimal)

    def encoded(self, targets: np.ndarray) -> np.ndarray:
        """This column's values as the targets that a learner sees."""
        if self.kind != "text":
            return ((targets - self.mean) / self.scale).astype(np.float32)
        codes = _codes(pl.Series(targets, dtype=pl.String), self.categories)
        if unknown := sorted(set(targets[codes < 0])):
            raise InputError(
                f"{self.name!r} has the classes {some(unknown)}, but the model was trained with "
                f"{some(self.categories, 10)}."
            )
        return codes.astype(np.int32)


def fit_column(sheet: Sheet, name: str, kind: Kind, decimal: Decimal | None) -> Column:
    if kind == "text":
        counts = _lowered(sheet, name).drop_nulls().rename("cell").value_counts()
        ranked = counts.sort("count", "cell", descending=[True, False])
        # A category that occurs once can only be memorised.
        common = ranked.filter(pl.col("count") > 1)["cell"].head(MAX_CATEGORIES)
        return Column(
            name,
            kind,
            categories=common.to_list(),
            filled=int(counts["count"].sum()) / len(sheet.lines),
        )
    values = cells.values(sheet, name, kind, decimal)
    present = values[~np.isnan(values)]
    if not len(present) or present.min() == present.max():
        # Nothing can be learned from it, so a new value must not move a prediction.
        return Column(name, kind, scale=0.0, has_gaps=0 < len(present) < len(values))
    return Column(
        name,
        kind,
        present.mean().item(),
        present.std().item(),
        len(present) < len(values),
        filled=len(present) / len(values),
    )


@dataclasses.dataclass(frozen=True)
class TableFormat:
    """Takes the path of a CSV, TSV or Parquet file, or a data frame."""

    task: str
    target: Column
    features: Sequence[Column]
    # Training's. The mark goes for a file with that separator, if its cells do not show their own.
    separator: str | None = None
    decimal: Decimal | None = None

    @classmethod
    def saved(cls, record: Mapping[str, Any]) -> "TableFormat":
        fields = saved_fields(record)
        fields["features"] = [Column(**column) for column in fields["features"]]
        return cls(target=Column(**fields.pop("target")), **fields)

    def inputs(self, sheet: Sheet, decimal: Decimal | None) -> np.ndarray:
        """Float32 `[rows, inputs]`: standardised numbers, and a 0 or 1 for each category."""
        x = np.zeros((len(sheet.lines), sum(c.width for c in self.features)), np.float32)
        first = 0
        for column in self.features:
            if column.kind == "text":
                texts = _lowered(sheet, column.name)
                codes = _codes(texts, column.categories)
                x[np.flatnonzero(codes >= 0), first + codes[codes >= 0]] = 1
                if (
                    rare := texts.filter(pl.Series(codes < 0))
                    .drop_nulls()
                    .unique()
                    .sort()
                    .to_list()
                ):
                    log.warning(
                        "These values of %r were rare or absent in training, and count as "
                        "missing: %s.", column.name, some(rare, 10),
                    )  # fmt: skip
            else:
                values = cells.values(sheet, column.name, column.kind, decimal)
                if column.scale:
                    x[:, first] = _tamed(np.nan_to_num(values - column.mean) / column.scale)
                    if lines := sheet.lines[np.abs(x[:, first]) > 2 * _FAR].tolist():
                        log.warning("%r is far out of range in row %s.", column.name, some(lines))
                if column.has_gaps:
                    x[:, first + 1] = np.isnan(values)
            first += column.width
        return x

    def support(self, data: Any, targets: Any = None) -> Rows:
        if targets is not None:
            raise InputError(f"A table's targets go in its column {self.target.name!r}.")
        sheet, decimal = self._read(data, self.target.name)
        sheet = complete_rows(sheet, self.task, self.target, decimal)
        targets = self.target.read(sheet, decimal)
        tasks = cells.labels(sheet, self.task, are_tasks=True)
        if self.target.kind == "number":
            suspects.check_support(sheet, self.target.name, targets, tasks, self.target.scale)
        return Rows(self.inputs(sheet, decimal), None, targets, tasks)

    def queries(self, data: Any) -> Iterator[Rows]:
        sheet, decimal = self._read(data)
        tasks, columns = cells.labels(sheet, self.task, are_tasks=True), sheet.cells
        if tasks.has_nulls():
            line = sheet.lines[tasks.is_null().arg_max() or 0]
            raise InputError(f"Row {line} of {sheet.name} has no {self.task!r}.")
        if decimal == ",":  # The answer is an ordinary CSV, with decimal points.
            numeric = [c.name for c in (*self.features, self.target) if c.kind == "number"]
            columns = columns.with_columns(
                pl.Series(name, cells.values(sheet, name, "number", decimal)).fill_nan(None)
                for name in numeric
                if name in columns
            )
        yield Rows(self.inputs(sheet, decimal), columns, tasks=tasks)

    def _read(self, data: Any, *more: str) -> tuple[Sheet, Decimal | None]:
        needed = [self.task, *more, *(column.name for column in self.features)]
        sheet = read_sheet(data, needed)
        sheet.require(needed, "which the model was trained with")
        if not len(sheet.lines):
            raise InputError(f"{sheet.name} has a header, but no rows.")
        numeric = [c.name for c in (*self.features, self.target) if c.kind == "number"]
        numeric = [name for name in numeric if name in sheet.cells]
        decimal = cells.decimal_mark(sheet, numeric, (self.separator, self.decimal))
        for column in self.features:
            _check_input(sheet, column, decimal)
        return sheet, decimal


def check_same_columns(
    saved: TableFormat,
    now: TableFormat,
    sheet: Sheet,
    was_dropped: Sequence[str] | None,
    dropped: Sequence[str],
    texts: Sequence[str],
) -> None:
    """A run's weights fix its target and inputs, so other settings could only be ignored."""
    inputs = {column.name: column.kind for column in saved.features}
    sheet.require(list(inputs), "which the run was trained with")
    unused = {column.name for column in now.features} - inputs.keys()
    kinds = inputs | {saved.target.name: saved.target.kind}
    differences = {
        "TARGET_COLUMN": {saved.target.name} - {now.target.name},
        "TASK_COLUMN": {saved.task}.intersection(sheet.cells.columns) - {now.task},
        "DROP_COLUMNS": (inputs.keys() & dropped)
        | unused.intersection(unused if was_dropped is None else was_dropped),
        "TEXT_COLUMNS": {name for name in texts if kinds.get(name, "text") != "text"},
    }
    for setting, columns in differences.items():
        if columns:
            raise InputError(
                f"{setting} differs from the run's in {some(sorted(map(repr, columns)))}, and its "
                "weights only serve the columns that they were trained on. Restore it, or train "
                "in another run directory."
            )


def complete_rows(sheet: Sheet, task: str, target: Column, decimal: Decimal | None) -> Sheet:
    """The rows that have a task and a target. The others are named in the log."""
    keep = cells.labels(sheet, task, are_tasks=True).is_not_null().to_numpy()
    _report(sheet, ~keep, task)
    sheet = sheet.where(keep)
    if target.kind == "text":
        keep = cells.labels(sheet, target.name).is_not_null().to_numpy()
    else:
        keep = ~np.isnan(cells.values(sheet, target.name, "number", decimal))
    _report(sheet, ~keep, target.name)
    if not keep.any():
        raise InputError(f"No row of {sheet.name} has both {task!r} and {target.name!r}.")
    return sheet.where(keep)


def _check_input(sheet: Sheet, column: Column, decimal: Decimal | None) -> None:
    """Refuses new cells that would quietly count as something that they are not."""
    if column.kind == "text":
        empty = cells.text(sheet, column.name).is_null().to_numpy()
        filled = column.filled if column.categories else None
    elif column.scale:
        values = cells.values(sheet, column.name, column.kind, decimal)
        far = np.abs(values - column.mean) > 2 * _FAR * column.scale
        suspects.refuse_marks(sheet, column.name, values, far)
        empty, filled = np.isnan(values), column.filled or float(not column.has_gaps)
    else:
        return
    if len(empty) > 1 and empty.all() and (1 - (filled or 0)) ** len(empty) < 1e-3:
        raise InputError(
            f"The column {column.name!r} of {sheet.name} is empty in every row, which it was not "
            "in training. Fill it in, or train with it in DROP_COLUMNS."
        )
    if filled == 1 and (lines := sheet.lines[empty].tolist()):
        log.warning("%r was never empty in training, but is in row %s.", column.name, some(lines))


def _report(sheet: Sheet, dropped: np.ndarray, name: str) -> None:
    if lines := sheet.lines[dropped].tolist():
        log.warning("Left out the rows of %s with no %r: %s.", sheet.name, name, some(lines, 20))


def _lowered(sheet: Sheet, name: str) -> pl.Series:
    """A spreadsheet turns true into TRUE."""
    return cells.text(sheet, name).str.to_lowercase()


def _codes(texts: pl.Series, categories: Sequence[str]) -> np.ndarray:
    known = texts.cast(pl.Enum(categories), strict=False)
    return known.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()


def _tamed(z: np.ndarray) -> np.ndarray:
    """One wild cell must not make an inner loop diverge."""
    far = np.abs(z) > _FAR
    z[far] = np.sign(z[far]) * (_FAR + np.log1p(np.abs(z[far]) - _FAR))
    return z
