"""Reads a text file with a few cells on each line, such as an edge list. It may have no header."""

import logging
from typing import NamedTuple

import polars as pl

from distmeta.core.errors import InputError
from distmeta.data.files.listing import File

log = logging.getLogger(__name__)

_QUOTED = r' *"(?:[^"]|"")*" *'


class Lines(NamedTuple):
    name: str
    frame: pl.DataFrame  # The `line` number, and its `cells`.
    comments: int = 0  # Lines that were passed over.

    @property
    def marked(self) -> pl.Series:
        """The lines that begin like #tag, which may be a name or a comment."""
        return self.frame["cells"].list.first().str.contains("^[#%]")

    def without_comments(self, nodes: pl.Series) -> "Lines":
        """The lines, less the marked ones that do not begin with one of these nodes."""
        keep = ~self.marked | self.column(0).is_in(nodes.implode())
        if count := self.comments + (~keep).sum():
            log.info("Lines of %s that are comments: %d.", self.name, count)
        if not keep.any():
            raise InputError(f"{self.name} holds only comments.")
        lines = Lines(self.name, self.frame.filter(keep))
        lines.refuse(lines.frame["cells"].list.contains(""), "has an empty cell")
        return lines

    def column(self, place: int) -> pl.Series:
        return self.frame["cells"].list.get(place, null_on_oob=True)

    def refuse(self, wrong: pl.Series, why: str) -> None:
        """Names the first line that is `wrong`, if there is one."""
        for line, cells in self.frame.filter(wrong).head(1).iter_rows():
            raise InputError(f"Line {line} of {self.name} {why}: {', '.join(cells):.200}")

    def without_header(self) -> "Lines":
        log.info("The header of %s is %s.", self.name, ", ".join(self.frame["cells"][0]))
        return self._replace(frame=self.frame[1:])


def read_lines(file: File) -> Lines:
    """Cells end at a tab, semicolon or comma, or else at spaces. Call `without_comments` next."""
    text = pl.col("text")
    frame = pl.DataFrame({"text": file.text().splitlines()}, {"text": pl.String})
    frame = frame.with_row_index("line", 1).filter(~text.str.contains(r"^[\s,;]*$"))
    count, frame = len(frame), frame.filter(~text.str.contains(r"^\s*[#%]([\s#%]|$)"))
    if frame.is_empty():
        raise InputError(f"{file} is empty.")
    unmarked = frame.filter(~text.str.contains(r"^\s*[#%]"))
    unquoted = (
        (unmarked if len(unmarked) else frame)["text"]
        .head(100)
        .str.replace_all(_QUOTED, "x")
        .str.strip_chars()
    )
    shared = (c for c in "\t;," if 2 * unquoted.str.contains(c, literal=True).sum() > len(unquoted))
    if separator := next(shared, None):
        cells = text.str.strip_chars_end(f"{separator} ") + separator
        cells = cells.str.extract_all(f"(?:{_QUOTED}|[^{separator}]*){separator}")
        cell = pl.element().str.strip_suffix(separator).str.strip_chars()
    else:
        cells, cell = text.str.extract_all(rf"{_QUOTED}|\S+"), pl.element().str.strip_chars()
    cell = cell.str.replace(r'^"(.*)"$', "$1").str.replace_all('""', '"', literal=True)
    cells = cells.list.eval(cell.str.normalize())
    lines = Lines(str(file), frame.select("line", cells=cells), count - len(frame))
    stray = frame["text"].str.count_matches('"', literal=True) % 2 == 1
    lines.refuse(stray & ~lines.marked, "has a stray quote")
    return lines
