"""The grain pipeline. Its position is the step number, so it has no state to save."""

from collections.abc import Callable
from typing import TypeVar

import grain

T = TypeVar("T")


def prefetched(make: Callable[[int], T], numbers: range) -> grain.DatasetIterator[T]:
    """Yields `make(number)` for each number, one ahead in a thread. Close it when done.

    An element should be a whole batch: grain's own thread pool costs more than it saves on data
    that is already in memory.
    """
    dataset = grain.MapDataset.range(numbers.start, numbers.stop).map(make)
    serial = dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return iter(grain.experimental.ThreadPrefetchIterDataset(serial, prefetch_buffer_size=1))
