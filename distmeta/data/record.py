"""What a run saves about its data, so that its model can be used without that data."""

from collections.abc import Mapping
from typing import Any

from distmeta.core.episode import Episode
from distmeta.core.episode_shapes import episode_record
from distmeta.core.source import Format, Source


def data_record(source: Source, task: Any) -> dict[str, Any]:
    """The data's record as plain values. Of `task`, from training, it keeps only the shapes."""
    record: dict[str, Any] = {"preprocessing": None, "episode": None, "members": source.members}
    if (format := source.format) is not None:
        record["preprocessing"] = {"kind": type(format).__name__, **vars(format)}
    if isinstance(task, Episode):
        record |= episode_record(task)
    record["class_order"] = "content"  # In the first release, a fixed head went by their names.
    return {**record, **source.record}


def saved_format(record: Mapping[str, Any]) -> Format:
    # Each is imported only if it is needed, as a table's takes a while.
    match (record["preprocessing"] or {}).get("kind"):
        case "ImageFormat":
            from distmeta.data.images.format import ImageFormat

            return ImageFormat.saved(record)
        case "TableFormat":
            from distmeta.data.tables.format import TableFormat

            return TableFormat.saved(record)
        case _:
            from distmeta.data.episodes.array_format import ArrayFormat

            return ArrayFormat.saved(record)
