"""Episodes from a user's table, with a task for each value of one column."""

import hashlib
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import polars as pl

from distmeta.core.addresses import Addresses
from distmeta.core.checks import Seed, Shots, checked
from distmeta.core.episode import UNPADDED, Episode
from distmeta.core.errors import InputError, some
from distmeta.core.source import SPLITS, HeldOut, Source
from distmeta.data.episodes.rows import group_contents, repeated
from distmeta.data.episodes.splits import ClassSplit, Shares, split_by_seed
from distmeta.data.episodes.tasks import numbered, row_sampler, task_at
from distmeta.data.files.spelling import one_spelling
from distmeta.data.files.spreadsheet import Sheet, read_sheet
from distmeta.data.tables import cells, forecasts, suspects
from distmeta.data.tables.baselines import table_baselines
from distmeta.data.tables.cells import Decimal, Kind
from distmeta.data.tables.format import (
    MAX_CATEGORIES,
    Column,
    TableFormat,
    check_same_columns,
    complete_rows,
    fit_column,
)

log = logging.getLogger(__name__)


@checked
def table(
    path: Any = None,
    task_column: str | None = None,
    target_column: str | None = None,
    drop_columns: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    time_column: str | Literal[False] | None = None,
    shots: Shots = 10,
    queries: Shots = 10,
    train_shots: Shots | None = None,
    decimal: Decimal | None = None,
    shares: Shares = (0.6, 0.2, 0.2),
    seed: Seed = 0,
) -> Source:
    """Whole tasks are held out. Every other column is an input.

    Args:
      path: A CSV, TSV or Parquet file, or a data frame.
      task_column: Names each row's task.
      target_column: What to predict. Text, or only 0 and 1, means classes.
      drop_columns: Those that are not inputs.
      text_columns: Those whose numbers are codes of categories.
      time_column: Makes an episode's support rows come before its queries. By default it is the
        table's column of dates, if it has one. False draws the rows at random.
      shots: Support rows in an episode.
      queries: Query rows in an episode.
      train_shots: `shots` in training, if it differs.
      decimal: The decimal mark, for a file whose cells do not show it.
      shares: The proportions of tasks for training, validation and test.
      seed: Fixes the split and the evaluation episodes.
    """
    if path is None:
        raise InputError("Pass --data with a CSV, TSV or Parquet file.")
    named = [name for name in (task_column, target_column, time_column) if name]
    named += [*drop_columns, *text_columns]
    sheet = read_sheet(path, named)
    sheet.require(named, "though the settings name it")
    if task_column is None or target_column is None or task_column == target_column:
        raise InputError(
            """Name two columns, as in -p 'TASK_COLUMN="device"' -p 'TARGET_COLUMN="load"'. """
            f"{sheet.name} has {some(list(map(repr, sheet.cells.columns)), 100)}."
        )
    # A first column without a name holds row numbers.
    used = [name for name in sheet.cells.columns if name not in ("", task_column, *drop_columns)]
    kinds: dict[str, Kind] = {
        name: "text" if name in text_columns else cells.kind_of(sheet, name)
        for name in (*used, target_column)
    }
    mark = decimal or cells.decimal_mark(sheet, [n for n in kinds if kinds[n] == "number"])
    target = Column(target_column, kinds.pop(target_column))
    sheet = complete_rows(sheet, task_column, target, mark)
    if target.kind == "number":
        suspects.check_targets(sheet, target.name, target.read(sheet, mark))
    tasks = cells.labels(sheet, task_column, are_tasks=True)
    names, task_of = numbered(tasks.replace(one_spelling(tasks.unique().to_list())))
    sizes = np.bincount(task_of)
    # A lone row, such as a total, is never of use, and must not change the split.
    split = split_by_seed(names[sizes > 1], shares, seed, at_least=1)
    rows = pl.DataFrame({str(i): sheet.column(x) for i, x in enumerate([*kinds, target_column])})
    copies = repeated(contents := group_contents(rows.hash_rows().to_numpy(), names, task_of))
    if lines := [f"{name} (of {original})" for name, original in copies.items()]:
        log.warning("Left out the tasks that are copies: %s.", some(lines, 20))
    pools = _pools(split, names, sizes, copies, shots, train_shots or shots)
    is_training = np.isin(task_of, pools["train"])
    training = sheet.where(is_training)
    fitted = TableFormat(
        task_column,
        _fit_target(sheet, training, target, task_of[is_training], mark),
        [fit_column(training, name, kind, mark) for name, kind in kinds.items()],
        sheet.separator,
        mark,
    )
    _check_inputs(fitted, pools)

    def source_of(format: TableFormat, forecast: str | None, skips_ties: bool = True) -> Source:
        x, y = format.inputs(sheet, mark), format.target.encoded(format.target.read(sheet, mark))
        classes = len(format.target.categories)
        times, usable = forecasts.times(sheet, forecast, mark, is_asked=bool(time_column)), pools
        if times is not None and np.isnan(times).any():
            dated = np.bincount(task_of, ~np.isnan(times)).astype(int)
            usable = _pools(split, names, dated, copies, shots, train_shots or shots)
        draw_rows = row_sampler(task_of, usable, times, skips_ties)

        def sample(addresses: Addresses) -> Episode:
            count = train_shots if train_shots and addresses.training else shots
            support, query = np.split(draw_rows(addresses, count, queries), [count], axis=1)
            episode = Episode(x[support], y[support], x[query], y[query])
            if classes:
                return episode._replace(
                    classes=np.tile(np.arange(classes, dtype=np.int32), (len(support), 1)),
                    class_count=np.full(len(support), classes, np.int32),
                    support_mask=UNPADDED,
                    query_mask=UNPADDED,
                )
            units = np.array([format.target.mean, format.target.scale], np.float32)
            return episode._replace(units=np.tile(units, (len(support), 1)))

        digest = hashlib.sha256(json.dumps(split.classes).encode())
        for array in (x, y, task_of.astype("<i8")):
            digest.update(array.data)
        return Source(
            name="table",
            sample=sample,
            thread_safe=True,
            seed=seed,
            split_name=split.name,
            digest=digest.hexdigest(),
            settings={"sizes": (shots, queries, train_shots), "time_column": forecast},
            format=format,
            record={"forecast": forecast, "skips_ties": skips_ties, "dropped": list(drop_columns)},
            read_as=read_as,
            members=split.classes,
            contents={name: x for name, x in contents.items() if name not in copies},
            held_out=HeldOut("tasks", lambda addresses: task_at(addresses, usable)[:, None]),
            outputs=classes or None,
            baselines=table_baselines(x, y, classes, task_of, is_training, sample, seed),
        )

    def read_as(record: Mapping[str, Any]) -> Source:
        saved = TableFormat.saved(record)
        check_same_columns(saved, fitted, sheet, record.get("dropped"), drop_columns, text_columns)
        own = record.get("forecast") if time_column is None else forecast
        if own is not None:
            sheet.require([own], "by which the run forecasts")
        is_same = json.dumps(vars(saved)) == json.dumps(vars(fitted)) and own == forecast
        skips_ties = record.get("skips_ties", False)
        return source if is_same and skips_ties else source_of(saved, own, skips_ties)

    forecast = time_column or None
    if time_column is None:
        forecast = forecasts.date_column(sheet, task_of, kinds, drop_columns)
        if forecast is None:
            log.info("Rows are drawn at random. If they have an order in time, set TIME_COLUMN.")
    source = source_of(fitted, forecast)
    return source


def _pools(
    split: ClassSplit,
    names: np.ndarray,
    sizes: np.ndarray,
    copies: Collection[str],
    shots: int,
    train_shots: int,
) -> dict[str, np.ndarray]:
    """Each split's tasks that have a row to spare for a query."""
    if (count := np.sum(sizes > 1)) < 3:
        raise InputError(
            f"Each of the three splits needs a task, but only {count} values of TASK_COLUMN have "
            "more than one row."
        )
    pools, small = {}, [f"{name} (1)" for name in names[sizes == 1]]
    for part in SPLITS:
        tasks = np.searchsorted(names, sorted(set(split.classes[part]).difference(copies)))
        needed = 1 + (max(shots, train_shots) if part == "train" else shots)
        pools[part] = tasks[sizes[tasks] >= needed]
        small += [f"{names[task]} ({sizes[task]})" for task in tasks[sizes[tasks] < needed]]
        if not len(pools[part]):
            raise InputError(
                f"An episode needs a task of {needed} rows, but the largest in the {part} split "
                f"has {sizes[tasks].max(initial=0)}. Lower SHOTS, or check TASK_COLUMN."
            )
    if small:
        log.warning("Left out the tasks with no more rows than SHOTS: %s.", some(small, 1000))
    return pools


def _fit_target(
    sheet: Sheet, training: Sheet, target: Column, task_of: np.ndarray, decimal: Decimal | None
) -> Column:
    name = target.name
    if target.kind == "time":
        raise InputError(f"The target {name!r} holds times. Give it as a number, such as days.")
    if target.kind == "number" and set(cells.labels(sheet, name).unique().head(3)) != {"0", "1"}:
        values = cells.values(training, name, "number", decimal)
        means = np.bincount(task_of, values) / np.maximum(np.bincount(task_of), 1)
        # What is left to predict once a task's level is known should be of size 1.
        within = max(np.std(values - means[task_of]), 1e-4 * values.std())
        return Column(name, "number", values.mean().item(), float(within) or 1.0)
    classes = cells.labels(sheet, name).unique().sort().to_list()
    if not 2 <= len(classes) <= MAX_CATEGORIES:
        raise InputError(
            f"The target {name!r} has {len(classes):,} classes: {some(classes)}. A table may have "
            f"2 to {MAX_CATEGORIES}."
        )
    return Column(name, "text", categories=classes)


def _check_inputs(format: TableFormat, pools: dict[str, np.ndarray]) -> None:
    if not any(column.width for column in format.features):
        raise InputError("The table has no column to use as an input, beside its task and target.")
    log.info("Tasks: %s.", ", ".join(f"{len(pools[part]):,} {part}" for part in SPLITS))
    classes = format.target.categories
    log.info("Target: %s, %s.", format.target.name, some(classes, 10) or "a number")
    for kind in ("number", "time", "text"):
        if names := [column.name for column in format.features if column.kind == kind]:
            log.info("Inputs read as %s: %s.", kind, some(names, 50))
