"""What a device can hold, and the widest chunk whose compiled program fits in it."""

import os
import resource
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from distmeta.runtime import hosts


class Sized(NamedTuple):
    width: int
    program: jax.stages.Compiled | None  # None if the compiler itself ran out of memory.
    needed: int  # Bytes of one device, arguments and activations included.


def usable_bytes() -> int:
    """The memory of one device of this host. Those of a CPU share the host's memory."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return host_bytes() // jax.local_device_count()


def host_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_bytes() -> int:
    """The most that any device of this host has held or, on a CPU, that this process has."""
    peaks = [(d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in jax.local_devices()]
    return max(peaks) or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def widest(
    compile: Callable[[int], jax.stages.Compiled], most: int, least: int, room: int
) -> Sized:
    """Narrows the chunk until its program needs `room` bytes at most, or its width is `least`.

    All hosts must call this together, with the same numbers.
    """
    width = most
    while True:
        program, fixed, temporary = None, 0, 2 * room
        try:
            program = compile(width)
            sizes: Any = program.memory_analysis()
            fixed = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
            fixed, temporary = fixed - sizes.alias_size_in_bytes, sizes.temp_size_in_bytes
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        fixed, temporary = max(hosts.exchange([fixed, temporary]), key=sum)
        if fixed + temporary <= room or width <= least:
            return Sized(width, program, fixed + temporary)
        # Part of the temporary memory does not shrink with the width, hence the margin.
        width = max(least, int(0.9 * width * (room - fixed) / max(temporary, 1)))
