"""What a program is traced for: a kind of device, and the forms that its operations take there.

It need not be the device at hand. Any target's path runs on a CPU, with the same values.
"""

import contextlib
import dataclasses
from typing import Literal, NamedTuple

import jax

from distmeta.core.checks import check_fields

Platform = Literal["cpu", "gpu", "tpu"]


@dataclasses.dataclass(frozen=True)
class Forms:
    """Choices that change only speed, memory and rounding. Those left at None are made for you.

    Attributes:
      convolution: "native" is XLA's own, and "products" makes it matrix products. "per_task" does
        that only where tasks have kernels of their own.
      pooling: A 2x2 max-pool as XLA's "native" windows, or as a "selection" among four pixels.
      unroll: Write a short inner loop out and keep its activations. Otherwise it is a scan that
        recomputes them.
      data_on_device: Keep the examples on each device, and send only their row numbers.
      repeatable: On a GPU, use only kernels that add in a fixed order.
    """

    convolution: Literal["native", "per_task", "products"] | None = None
    pooling: Literal["native", "selection"] | None = None
    unroll: bool | None = None
    data_on_device: bool | None = None
    repeatable: bool | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    def __or__(self, other: "Forms") -> "Forms":
        """These choices, replaced by any that `other` makes."""
        return dataclasses.replace(self, **other.made())

    def made(self) -> dict:
        return {name: x for name, x in dataclasses.asdict(self).items() if x is not None}


class Target(NamedTuple):
    platform: str
    forms: Forms


def usual(platform: str) -> Target:
    """The forms that are quickest on a CPU, or that an accelerator's timing starts from."""
    forms = Forms("products", "selection", True, False, False)
    return Target(platform, forms)


# JAX keys its traces on this, so one target never gets a function that was traced for another.
_current = jax.make_user_context()


def current() -> Target:
    """Outside a run, as in serving, it is the device at hand, and one task is the common case."""
    if _current.value is not None:
        return _current.value
    platform, forms = usual(jax.default_backend())
    return Target(platform, forms | Forms(None if platform == "cpu" else "per_task", unroll=False))


def using(target: Target) -> contextlib.AbstractContextManager:
    """Both tracing and lowering must happen within this."""
    return _current(target)


def is_cpu() -> bool:
    return current().platform == "cpu"
