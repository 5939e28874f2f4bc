"""The grain pipeline. Its position is the step number, so it has no state to save."""

from collections.abc import Callable
from typing import Any

import grain

from distmeta.core.addresses import Addresses


def batches(
    numbers: range,
    addresses: Callable[[int], Addresses],
    draw: Callable[[Addresses], Any],
    place: Callable[[Any], Any],
    threads: int,
) -> grain.DatasetIterator:
    """Yields each number's tasks, already on their devices and in order. Close it when done.

    So many threads draw a batch each, and one more sends the next to the devices. An element is a
    whole batch, since grain's cost for each is more than that of a small task.
    """
    drawn = grain.MapDataset.range(numbers.start, numbers.stop).map(addresses).map(draw)
    pool = threads if threads > 1 else 0
    placed = drawn.to_iter_dataset(grain.ReadOptions(pool, prefetch_buffer_size=pool)).map(place)
    return iter(grain.experimental.ThreadPrefetchIterDataset(placed, prefetch_buffer_size=1))
