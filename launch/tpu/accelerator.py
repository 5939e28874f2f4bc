"""The kinds of TPU that queued resources offer."""

import dataclasses
import re
from typing import NamedTuple

from distmeta.core.errors import InputError


class Generation(NamedTuple):
    runtime: str
    units: int  # How many of the units in a type's name make a chip.
    peak_flops: float  # Of a chip, in bfloat16.


_GENERATIONS = {
    "v4": Generation("tpu-ubuntu2204-base", 2, 275e12),
    "v5litepod": Generation("v2-alpha-tpuv5-lite", 1, 197e12),
    "v5p": Generation("v2-alpha-tpuv5", 2, 459e12),
    "v6e": Generation("v2-alpha-tpuv6e", 1, 918e12),
}


@dataclasses.dataclass(frozen=True)
class Accelerator:
    name: str  # Of one slice.
    generation: Generation
    slices: int
    chips: int  # Of all slices.

    @classmethod
    def parse(cls, name: str, slices: int) -> "Accelerator":
        name = re.sub("^v5e-", "v5litepod-", name)
        kind, _, size = name.partition("-")
        if kind not in _GENERATIONS or not re.fullmatch(r"[1-9]\d{0,3}", size):
            raise InputError(
                f"--accelerator is {name!r}, but must be like v4-32, v5e-16, v5p-32 or v6e-16."
            )
        generation = _GENERATIONS[kind]
        return cls(name, generation, slices, slices * -(-int(size) // generation.units))

    def __str__(self) -> str:
        return f"{self.slices}x{self.name}"
