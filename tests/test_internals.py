"""What distmeta relies on beyond its libraries' public interfaces, which an upgrade may move."""

import threading

import gin
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax.linen import pooling

from distmeta.config import gin_internals
from distmeta.models import flax_internals
from distmeta.runtime.jax_internals import listen_only_on

X = jnp.ones((1, 2, 2, 1))


def test_gin_keeps_its_whole_state_in_the_globals_that_a_sandbox_swaps():
    before = gin.config_str()
    outer = gin_internals.swap_state(
        gin_internals.blank_state(lambda module: module == "gin.config")
    )
    try:
        triple = gin.external_configurable(lambda x=1: 3 * x, "triple", module="inside")
        gin.parse_config("import json\ninside.triple.x = 2")
        assert triple() == 6
        assert (
            gin_internals.table()
            == gin_internals.operative_table()
            == {("", "inside.triple"): {"x": 2}}
        )
        assert gin_internals.imported_modules() == ["json"]
        assert gin_internals.target("inside.triple")() == 3
        assert "triple.x = 2" in gin_internals.as_text(gin_internals.table())
    finally:
        gin_internals.swap_state(outer)
    assert (gin.config_str(), gin_internals.is_registered("inside.triple")) == (before, False)


def test_flax_pools_through_a_global_which_is_replaced_only_meanwhile_and_in_one_thread():
    own, elsewhere = pooling.pool, []
    with flax_internals.pooling_by(lambda *arguments: "replaced"):
        assert nn.max_pool(X, (2, 2)) == "replaced"
        thread = threading.Thread(target=lambda: elsewhere.append(nn.max_pool(X, (2, 2)).shape))
        thread.start()
        thread.join()
    assert (pooling.pool, elsewhere) == (own, [(1, 1, 1, 1)])


def test_a_copy_of_a_bound_layer_shares_its_variables_and_leaves_it_as_it_was():
    layer = nn.Dense(1).bind({"params": {"kernel": jnp.full((1, 1), 2.0), "bias": jnp.ones(1)}})
    assert flax_internals.with_fields(layer, use_bias=False)(X).max() == 2
    assert layer(X).max() == 3


def test_a_bound_layer_tells_which_stream_it_lacks():
    layer = nn.Dense(1).bind({})
    flax_internals.watch_streams(layer, (), eagerly=False)
    assert not layer.has_rng("noise")
    with pytest.raises(flax_internals.MissingStream, match="latent"):
        layer.make_rng("latent")


def test_jax_makes_its_collectives_by_a_function_that_takes_a_host(monkeypatch):
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    assert "hostname" in _jax.make_gloo_tcp_collectives.__doc__
    assert "make_gloo_tcp_collectives" in xla_bridge.make_cpu_client.__code__.co_names
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", dict)
    listen_only_on("127.0.0.1")
    assert _jax.make_gloo_tcp_collectives() == {"hostname": "127.0.0.1"}
