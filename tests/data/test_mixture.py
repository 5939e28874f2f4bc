import numpy as np
import pytest

import distmeta
from distmeta import InputError, Sampling, from_arrays, mixture
from distmeta.core.addresses import grid
from tests import samples, toys

LABELS = np.arange(20).repeat(4)
SAMPLING = Sampling(2, 1, 2)
CLEAR = from_arrays(np.eye(20)[LABELS], LABELS, SAMPLING)
BLANK = from_arrays(np.zeros((80, 20)), LABELS, SAMPLING)


def test_episodes_follow_the_weights_and_are_their_sources_own():
    source = mixture({"clear": CLEAR, "blank": BLANK}, [3, 1])
    addresses = grid(0, "train", np.arange(2), np.arange(1000), training=True)
    tasks, clear = source.sample(addresses), source.origin(addresses) == "clear"
    assert clear.mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_array_equal(tasks.query_x[clear], CLEAR.sample(addresses).query_x[clear])
    assert not tasks.query_x[~clear].any()
    assert (set(tasks.classes[clear].flat), set(tasks.classes[~clear].flat)) == (
        set(range(12)),
        set(range(12, 24)),
    )
    assert set(tasks.class_count) == {24}


def test_each_source_gets_its_own_score(tmp_path):
    learner = distmeta.protonet(distmeta.MLP(2, (16,)))
    data = mixture({"clear": CLEAR, "blank": BLANK})
    experiment = toys.experiment(learner=learner, data=data, steps=1, eval_episodes=30)
    result = distmeta.meta_train(experiment, tmp_path).result
    parts = result["by_source"]
    assert {k: v["metrics"]["accuracy"]["mean"] for k, v in parts.items()} == {
        "clear": 1,
        "blank": 0.5,
    }
    assert result["metrics"]["accuracy"]["mean"] == 1 - parts["blank"]["episodes"] / 60
    assert samples.logged(tmp_path, "val")[0]["clear/accuracy"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([CLEAR, BLANK],), "distinct names"),
        (([CLEAR], [1, 2]), "1 sources, but 2 weights"),
        (([CLEAR], [0]), "a number above 0"),
        (([CLEAR, distmeta.sinusoid()],), r"sinusoid: float32\[10, 1\]"),
    ],
)
def test_a_mixture_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        mixture(*arguments)
