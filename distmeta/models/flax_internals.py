"""All that relies on more of flax than its public interface. `test_internals.py` guards it."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

from flax import linen as nn
from flax.core import tracers
from flax.linen import pooling

_pooling_turn = threading.RLock()


class MissingStream(Exception):
    """A module wants a random stream that it was not given. The argument is its name."""


def current_trace() -> Any:
    """Identifies the trace. Arrays must not be carried out of another, such as `nn.remat`'s."""
    return tracers.current_trace()


def with_fields(layer: nn.Module, **fields: Any) -> nn.Module:
    """A copy of a bound layer that has other settings, but the same variables and randomness."""
    assert layer.scope is not None
    return layer.clone(parent=layer.scope.rewound(), **fields)


def watch_streams(layer: nn.Module, given: Collection[str], eagerly: bool) -> None:
    """Has the layer raise `MissingStream` when it draws from a stream that is not `given`.

    Flax has no way to list a module's streams. `eagerly`, just to ask `has_rng` is enough.
    """

    class Streams(dict):
        last_asked = "params"

        def __contains__(self, name: object) -> bool:
            if super().__contains__(name):
                return True
            # `make_rng` asks for its stream, and then for "params" in its place.
            self.last_asked = self.last_asked if name == "params" else str(name)
            if (eagerly or name == "params") and self.last_asked not in given:
                raise MissingStream(self.last_asked)
            return False

    if layer.scope is not None:
        layer.scope.rngs = Streams(layer.scope.rngs)


@contextlib.contextmanager
def pooling_by(pool: Callable) -> Iterator[None]:
    """Meanwhile, this thread's `nn.max_pool` calls `pool(flax's own, *its arguments)`.

    It is a plain function, which no interceptor sees.
    """
    thread = threading.get_ident()

    def wrapped(*arguments: Any) -> Any:
        return pool(own, *arguments) if threading.get_ident() == thread else own(*arguments)

    with _pooling_turn:
        own, pooling.pool = pooling.pool, wrapped
        try:
            yield
        finally:
            pooling.pool = own
