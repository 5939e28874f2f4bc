"""Where the commands keep compiled programs, unless the user has given JAX a place for them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from distmeta.runtime import hosts
from distmeta.storage.cache import cache_path
from distmeta.storage.files import is_remote

_FOLDER = "jax_compilation_cache_dir"


def keep_in_cache() -> None:
    if jax.config.values[_FOLDER] is not None:
        return
    # Only host 0 writes entries. If it alone skipped a compile, the other GPU hosts would wait for
    # ever for its share of the autotuning.
    is_safe = not (hosts.several() and jax.default_backend() == "gpu")
    _configure(
        jax_compilation_cache_dir=str(cache_path("compiled")),
        jax_persistent_cache_min_compile_time_secs=0.1,
        **({} if is_safe else {"jax_enable_compilation_cache": False}),
    )


@contextlib.contextmanager
def kept_with(run: epath.Path, platform: str) -> Iterator[None]:
    """On a cluster of accelerators, the next attempt has only the run in common with this one."""
    is_cluster = platform != "cpu" and (hosts.several() or is_remote(run))
    if not is_cluster or jax.config.values[_FOLDER] != str(cache_path("compiled")):
        yield
        return
    earlier = _configure(
        jax_compilation_cache_dir=str(run / "compiled"),
        jax_enable_compilation_cache=True,
        jax_persistent_cache_enable_xla_caches="none",  # XLA would take gs:// for a local folder.
    )
    try:
        yield
    finally:
        _configure(**earlier)


def _configure(**settings: Any) -> dict[str, Any]:
    """Returns the earlier values."""
    earlier = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # It reads them only once.
    return earlier
