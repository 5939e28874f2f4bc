import numpy as np
import pytest

import distmeta
from distmeta import InputError, Sampling
from distmeta.core.addresses import grid
from tests import samples

SMALL = Sampling(ways=2, shots=2, queries=2)


@pytest.fixture
def read(tmp_path):
    def read(sampling=SMALL, **arrays):
        np.savez(tmp_path / "signals.npz", **arrays)
        return distmeta.signals(tmp_path / "signals.npz", sampling)

    return read


def test_channels_may_come_first_and_are_scaled_by_training_alone(read):
    x, y = samples.waves(range(1, 9), 5)
    source = read(x=x, y=y)
    assert read(X=x.mT, labels=y.astype(float)).digest == source.digest
    training = np.isin(y.astype(str), source.members["train"])
    np.testing.assert_allclose(source.format.scale, x[training].std((0, 1)))
    assert read(x=x[..., 0], y=y).sample(grid(0, "val", y[:1], y[:1])).query_x.shape == (
        1,
        4,
        64,
        1,
    )


def test_with_tasks_an_episode_stays_within_a_held_out_one(read):
    subject, y = np.arange(12).repeat(12), np.tile(np.arange(3).repeat(4), 12)
    source = read(x=np.broadcast_to((10 * subject + y)[:, None], (144, 8)), y=y, subject=subject)
    for split, members in source.members.items():
        tasks = source.sample(grid(0, split, np.zeros(1, int), np.arange(100)))
        codes = np.round(tasks.query_x[..., 0, 0] * source.format.scale + source.format.mean)
        assert (np.ptp(codes // 10, axis=1) == 0).all()
        assert ((codes == codes[:, :1]) == (tasks.query_y == tasks.query_y[:, :1])).all()
        assert set((codes // 10).ravel()) == set(map(int, members))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"eeg": np.ones((4, 8))}, "as x and their labels as y, but holds eeg"),
        ({"x": np.ones((4, 8)), "y": [1, 2]}, "one target for each example"),
        ({"x": np.full((4, 8), np.nan), "y": range(4)}, "Input 0, 1, 2 and 1 more holds NaN"),
        ({"x": np.ones((4, 8)), "y": np.array([None] * 4)}, "astype"),
        ({"x": np.ones((4, 8)), "y": [0.5] * 4}, "must be classes"),
        ({"x": np.ones((40, 8)), "y": [0, 1] * 20}, "`task`"),
    ],
)
def test_a_faulty_file_is_explained(arrays, message, read):
    with pytest.raises(InputError, match=message):
        read(**arrays)


@pytest.mark.parametrize("timed", [False, True])
def test_a_classs_support_comes_before_its_queries(timed, read):
    y, time = (
        np.arange(120) % 6,
        np.random.default_rng(0).permutation(120) if timed else np.arange(120),
    )
    source = read(x=time[:, None] * np.ones(8), y=y, **{"time": time} if timed else {})
    tasks = source.sample(grid(0, "test", np.zeros(1, int), np.arange(50)))
    for label in (0, 1):
        support = tasks.support_x[tasks.support_y == label].reshape(50, -1)
        assert (support.max(1) < tasks.query_x[tasks.query_y == label].reshape(50, -1).min(1)).all()


def test_windows_padded_with_nan_are_read_without_it(read):
    x, y = samples.waves(range(1, 9), 5)
    padded = np.pad(x, ((0, 0), (0, 9), (0, 0)), constant_values=np.nan)
    source = read(x=x, y=y)
    assert read(x=padded, y=y).digest == source.digest
    padded[0, 30:] = np.nan
    support = source.format.support(x, y)
    (queries,) = support.format.queries(padded)
    values, mask = queries.inputs
    assert mask.sum(1).tolist() == [30] + [64] * 39
    np.testing.assert_array_equal(values, support.inputs * mask[..., None])
    padded[3, 5] = np.nan
    with pytest.raises(InputError, match="Input 3 holds NaN"):
        read(x=padded, y=y)
