"""Failures that are reported as a message, each with its own exit status."""

import contextlib
from collections.abc import Iterator, Sequence


class DistmetaError(Exception):
    """A run cannot go on, for a reason that the message explains in full."""

    exit_status = 1

    def __init__(self, message: str):
        super().__init__(message)
        self.message = message  # Gin appends its own context to `str(error)`.


class InputError(DistmetaError, ValueError):
    """A setting, the data or the run directory is wrong."""

    exit_status = 2


class Preempted(DistmetaError):
    """A signal stopped the run, and its state is saved."""

    exit_status = 42


def some(items: Sequence[object], count: int = 3) -> str:
    """The first few, for a message."""
    rest = f" and {len(items) - count:,} more" if len(items) > count else ""
    return ", ".join(map(str, items[:count])) + rest


@contextlib.contextmanager
def gradient_only(which: str) -> Iterator[None]:
    """Explains the failed update of an optimizer that wants more, as a line search does."""
    try:
        yield
    except TypeError as error:
        raise InputError(
            f"The {which} optimizer must work from the gradient and the weights alone, but: {error}"
        ) from error
