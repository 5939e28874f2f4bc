"""Reads a CSV that gives each image file its label."""

from typing import NamedTuple

from distmeta.core.errors import InputError, some
from distmeta.data.episodes.splits import SPLIT_OF
from distmeta.data.files.listing import File
from distmeta.data.files.spelling import composed

# The names that each column may have, the most specific first.
_FILE = ("filename", "file_name", "file name", "file", "filepath", "file_path", "path", "image")
_LABEL = ("label", "class", "class_name", "category")


class Entry(NamedTuple):
    file: str
    label: str  # Empty if it has none.
    split: str | None


def read_list(file: File, labelled: bool = True, asked_for: bool = True) -> list[Entry]:
    from distmeta.data.files.spreadsheet import read_sheet  # Most runs need not import polars.

    sheet = read_sheet(file, (*_FILE, *_LABEL))
    columns = {name.lower(): sheet.column(name) for name in sheet.cells.columns}
    names, labels, splits = (
        next((columns[name].to_list() for name in choices if name in columns), None)
        for choices in (_FILE, _LABEL, ["split"])
    )
    if names is None or (labels is None and labelled):
        raise InputError(
            f"{file} must have the columns filename,label, but has {some(sheet.cells.columns, 20)}."
        )
    if "probability" in columns and not asked_for:
        raise InputError(f"{file} holds predictions. To use them as labels, name that file.")
    entries = []
    for row, line in enumerate(sheet.lines):
        if names[row] is None:
            raise InputError(f"Row {line} of {file} has no file name.")
        split = None if splits is None else SPLIT_OF.get((splits[row] or "").lower())
        if splits is not None and split is None and labelled:
            raise InputError(
                f"Row {line} of {file} has the split {splits[row]!r}. Use train, val or test."
            )
        label = "" if labels is None else labels[row] or ""
        entries.append(Entry(composed(names[row]).replace("\\", "/"), composed(label), split))
    return entries
