"""What a run saves about its data, so that its model can be used without that data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distmeta.data.source import Episode, Format, Source


def data_record(source: Source, task: Any) -> dict[str, Any]:
    """For JSON. `task` is one from training, of which only the shapes are kept."""
    record: dict[str, Any] = {"preprocessing": None, "episode": None, "members": source.members}
    if (format := source.format) is not None:
        record["preprocessing"] = {"kind": type(format).__name__, **vars(format)}
    if isinstance(task, Episode):
        arrays = {name: x for name, x in task._asdict().items() if x is not None}
        record["episode"] = {name: [x.dtype.name, x.shape] for name, x in arrays.items()}
        record["class_count"] = int(task.class_count or 0)
    record["class_order"] = "content"  # In the first release, a fixed head went by their names.
    return {**record, **source.record}


def saved_format(record: Mapping[str, Any]) -> Format:
    # Each is imported only if it is needed, as a table's takes a while.
    fields: dict[str, Any] = dict(record["preprocessing"] or {"kind": "ArrayFormat"})
    match fields.pop("kind"):
        case "ImageFormat":
            from distmeta.data.decoding import Decoding
            from distmeta.data.image_format import ImageFormat

            decoding = Decoding(**fields.pop("decoding"))
            levels = decoding.levels and (decoding.levels[0], decoding.levels[1])  # JSON has lists.
            return ImageFormat(decoding._replace(levels=levels), **fields)
        case "TableFormat":
            from distmeta.data.table_format import Column, TableFormat

            fields["features"] = [Column(**column) for column in fields["features"]]
            return TableFormat(target=Column(**fields.pop("target")), **fields)
        case _:
            from distmeta.data.array_format import ArrayFormat

            return ArrayFormat(**fields)


def blank_episode(record: Mapping[str, Any]) -> Episode:
    """One like those of training, for which a learner makes meta-parameters of the same shapes."""
    arrays = {name: np.zeros(shape, dtype) for name, (dtype, shape) in record["episode"].items()}
    return Episode(**arrays)._replace(class_count=np.int32(record["class_count"]))
