import jax
import numpy as np
import pytest
from flax import linen as nn

from distmeta import Conv4, InputError
from distmeta.models.forward import forward, initial_params
from tests.toys import assert_close

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(256, size=(9, 16, 16, 1), dtype=np.uint8)


class Stock(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3))(x))
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(nn.relu(x)).mean((1, 2)))


class RowsMerged(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm()(x.reshape(-1, 16), False).reshape(len(x), -1)


@pytest.mark.parametrize("model", [Conv4(3, 4), Stock(), RowsMerged()], ids=type)
def test_a_query_depends_on_the_support_and_on_no_other_query(model):
    params = initial_params(model, KEY, IMAGES)
    run = jax.jit(lambda x, support: forward(model, params, x, support_x=support))
    support, queries = IMAGES[:5], IMAGES[5:]
    together = run(queries, support)
    assert_close(run(queries[:1], support), together[:1], 1e-4)
    assert not np.allclose(run(queries, support // 2), together, atol=1e-3)
    assert not np.allclose(run(queries[:2], None), run(queries, None)[:2], atol=1e-3)


def test_dropout_is_on_only_with_a_key():
    params = initial_params(Stock(), KEY, IMAGES)
    plain = forward(Stock(), params, IMAGES)
    assert_close(forward(Stock(), params, IMAGES / np.float32(255)), plain)
    assert not np.allclose(forward(Stock(), params, IMAGES, KEY), plain)


def test_images_too_small_to_pool_are_refused():
    with pytest.raises(InputError, match="IMAGE_SIZE"):
        initial_params(Conv4(3), KEY, IMAGES[:, :8, :8])
