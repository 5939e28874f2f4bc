"""Episodes from a user's table, with a task for each value of one column."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from distmeta.checks import Count, Seed, checked
from distmeta.data import cells
from distmeta.data.addresses import Addresses
from distmeta.data.cells import Decimal, Kind
from distmeta.data.source import SPLITS, Episode, Source
from distmeta.data.splits import ClassSplit, Shares, split_by_seed
from distmeta.data.spreadsheet import Sheet, read_sheet
from distmeta.data.table_baselines import table_baselines
from distmeta.data.table_format import (
    MAX_CATEGORIES,
    Column,
    TableFormat,
    complete_rows,
    fit_column,
)
from distmeta.data.tasks import numbered, row_sampler
from distmeta.errors import InputError, some

log = logging.getLogger(__name__)


@checked
def table(
    path: Any = None,
    task_column: str | None = None,
    target_column: str | None = None,
    drop_columns: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    time_column: str | None = None,
    shots: Count = 10,
    queries: Count = 10,
    train_shots: Count | None = None,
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
      time_column: Makes an episode's support rows come before its queries.
      shots: Support rows in an episode.
      queries: Query rows in an episode.
      train_shots: `shots` in training, if it differs.
      decimal: The decimal mark, for a file whose cells do not show it.
      shares: The proportions of tasks for training, validation and test.
      seed: Fixes the split and the evaluation episodes.
    """
    if path is None:
        raise InputError("Pass --data with a CSV, TSV or Parquet file.")
    times = [time_column] if time_column else []
    named = [*filter(None, (task_column, target_column)), *drop_columns, *text_columns, *times]
    sheet = read_sheet(path, set(named).__contains__)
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
    names, task_of = numbered(cells.labels(sheet, task_column, are_tasks=True))
    sizes = np.bincount(task_of)
    # A lone row, such as a total, is never of use, and must not change the split.
    split = split_by_seed(names[sizes > 1], shares, seed, at_least=1)
    pools = _pools(split, names, sizes, shots, train_shots or shots)
    training = sheet.where(np.isin(task_of, pools["train"]))
    fitted = TableFormat(
        task_column,
        _fit_target(sheet, training, target, task_column, mark),
        [fit_column(training, name, kind, mark) for name, kind in kinds.items()],
        sheet.separator,
        mark,
    )
    _check_inputs(fitted, pools)
    draw_rows = row_sampler(task_of, pools, _times(sheet, time_column, mark))

    def read_as(format: TableFormat) -> Source:
        sheet.require([column.name for column in format.features], "which the run was trained with")
        x, y = format.inputs(sheet, mark), format.target.encoded(format.target.read(sheet, mark))
        classes = len(format.target.categories)

        def sample(addresses: Addresses) -> Episode:
            count = train_shots if train_shots and addresses.training else shots
            support, query = np.split(draw_rows(addresses, count, queries), [count], axis=1)
            episode = Episode(x[support], y[support], x[query], y[query])
            if classes:
                return episode._replace(
                    classes=np.tile(np.arange(classes, dtype=np.int32), (len(support), 1)),
                    class_count=np.full(len(support), classes, np.int32),
                )
            units = np.array([format.target.mean, format.target.scale], np.float32)
            return episode._replace(units=np.tile(units, (len(support), 1)))

        digest = hashlib.sha256(json.dumps(split.classes).encode())
        for array in (x, y, task_of.astype("<i8")):
            digest.update(array.data)
        rows = {part: np.flatnonzero(np.isin(task_of, pools[part])) for part in ("train", "val")}
        return Source(
            name="table",
            sample=sample,
            thread_safe=True,
            seed=seed,
            split_name=split.name,
            digest=digest.hexdigest(),
            settings={"sizes": (shots, queries, train_shots), "time_column": time_column},
            format=format,
            read_as=read_as,
            members=split.classes,
            outputs=classes or None,
            baselines=table_baselines(x, y, classes, rows, sample, seed),
        )

    return read_as(fitted)


def _pools(
    split: ClassSplit, names: np.ndarray, sizes: np.ndarray, shots: int, train_shots: int
) -> dict[str, np.ndarray]:
    """Each split's tasks that have a row to spare for a query."""
    if (count := np.sum(sizes > 1)) < 3:
        raise InputError(
            f"Each of the three splits needs a task, but only {count} values of TASK_COLUMN have "
            "more than one row."
        )
    pools, small = {}, [f"{name} (1)" for name in names[sizes == 1]]
    for part in SPLITS:
        tasks = np.searchsorted(names, sorted(split.classes[part]))
        needed = 1 + (max(shots, train_shots) if part == "train" else shots)
        pools[part] = tasks[sizes[tasks] >= needed]
        small += [f"{names[task]} ({sizes[task]})" for task in tasks[sizes[tasks] < needed]]
        if not len(pools[part]):
            raise InputError(
                f"An episode needs a task of {needed} rows, but the largest in the {part} split "
                f"has {sizes[tasks].max()}. Lower SHOTS, or check TASK_COLUMN."
            )
    if small:
        log.warning("Left out the tasks with no more rows than SHOTS: %s.", some(small, 1000))
    return pools


def _fit_target(
    sheet: Sheet, training: Sheet, target: Column, task: str, decimal: Decimal | None
) -> Column:
    name = target.name
    if target.kind == "time":
        raise InputError(f"The target {name!r} holds times. Give it as a number, such as days.")
    if target.kind == "number" and set(cells.labels(sheet, name).unique().head(3)) != {"0", "1"}:
        values = cells.values(training, name, "number", decimal)
        _, task_of = numbered(cells.labels(training, task, are_tasks=True))
        means = np.bincount(task_of, values) / np.bincount(task_of)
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


def _times(sheet: Sheet, name: str | None, decimal: Decimal | None) -> np.ndarray | None:
    if name is None:
        return None
    kind = cells.kind_of(sheet, name)
    times = cells.values(sheet, name, "time" if kind == "text" else kind, decimal)
    if missing := sheet.lines[np.isnan(times)].tolist():
        raise InputError(f"These rows of {sheet.name} have no {name!r}: {some(missing, 10)}.")
    return times


def _check_inputs(format: TableFormat, pools: dict[str, np.ndarray]) -> None:
    if not any(column.width for column in format.features):
        raise InputError("The table has no column to use as an input, beside its task and target.")
    log.info("Tasks: %s.", ", ".join(f"{len(pools[part]):,} {part}" for part in SPLITS))
    classes = format.target.categories
    log.info("Target: %s, %s.", format.target.name, some(classes, 10) or "a number")
    for kind in ("number", "time", "text"):
        if names := [column.name for column in format.features if column.kind == kind]:
            log.info("Inputs read as %s: %s.", kind, some(names, 50))
