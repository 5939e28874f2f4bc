"""What every learner must satisfy. Add a new learner to `CASES`."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import distmeta
from tests import samples, toys


class WithDropout(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.tanh(nn.Dense(8)(x)))
        return nn.Dense(1)(nn.Dropout(0.2, deterministic=not train)(nn.tanh(x)))


CASES = {
    "maml": {
        "learner": distmeta.maml(WithDropout(), inner_steps=2),
        "optimizer": optax.sgd(0.01, 0.9),
    },
    "two objectives": {
        "learner": toys.two_objectives(),
        "data": toys.vectors(),
        "tasks": {"train": 5, "side": 2},
    },
}

pytestmark = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def test_topology_changes_nothing_but_rounding(case):
    expected = toys.take_steps(toys.experiment(**case), [3, 6], devices=1)
    halfway, _ = toys.take_steps(toys.experiment(**case, chunk=2), [3], devices=2)
    for devices, per_task in ((3, 1), (8, 2)):
        experiment = toys.experiment(**case, devices_per_task=per_task)
        toys.assert_close(toys.take_steps(experiment, [6], devices, start=halfway), expected, 1e-4)


def test_dispatch_length_changes_no_bit_and_the_seed_does(case):
    whole, _ = toys.take_steps(toys.experiment(**case), [9], devices=2)
    pieces, _ = toys.take_steps(toys.experiment(**case), [1, 2, 7, 9], devices=2)
    other, _ = toys.take_steps(toys.experiment(**case, seed=1), [9], devices=2)
    jax.tree.map(np.testing.assert_array_equal, pieces, whole)
    assert not any(jax.tree.leaves(jax.tree.map(np.allclose, other.meta.params, whole.meta.params)))


def test_a_resumed_run_has_the_same_bits(case, tmp_path):
    unbroken = distmeta.meta_train(toys.experiment(**case), tmp_path / "unbroken").result
    distmeta.meta_train(toys.experiment(**case, steps=4), tmp_path / "resumed")
    resumed = distmeta.meta_train(toys.experiment(**case), tmp_path / "resumed").result
    assert resumed | {"train_seconds": 0} == unbroken | {"train_seconds": 0}
    assert samples.logged(tmp_path / "resumed", "val") == samples.logged(
        tmp_path / "unbroken", "val"
    )
