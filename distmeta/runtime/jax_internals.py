"""All that relies on JAX's private modules. `test_internals.py` guards it."""

import functools


def listen_only_on(host: str) -> None:
    """Gloo would listen on whatever the machine's name resolves to. JAX has no option for that."""
    from jax._src.lib import _jax

    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(make, hostname=host)
