import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distmeta import InputError, Sampling, from_arrays
from distmeta.core.addresses import grid

# Classes of unequal sizes, shuffled. An input is its own class and row.
LABELS = np.random.default_rng(0).permutation(np.arange(25).repeat(6 + np.arange(25) % 4))
INPUTS = np.stack([LABELS, np.arange(len(LABELS))], 1)


def draw(source, split="train", tasks=200):
    return source.sample(grid(0, split, np.zeros(1, int), np.arange(tasks)))


@settings(max_examples=20)
@given(st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), st.integers(0, 99))
def test_episodes_are_well_formed_and_splits_share_no_class(ways, shots, queries, seed):
    source = from_arrays(INPUTS, LABELS, Sampling(ways, shots, queries), seed=seed)
    seen = []
    for split in ("train", "val", "test"):
        tasks = draw(source, split)
        x, y = np.concatenate(tasks[:4:2], 1), np.concatenate(tasks[1:4:2], 1)
        for (classes, rows), labels in zip(x.swapaxes(1, 2), y, strict=True):
            assert len(set(rows)) == ways * (shots + queries)
            assert len(set(zip(classes, labels, strict=True))) == len(set(classes)) == ways
        assert (np.bincount(tasks.support_y[0]) == shots).all()
        seen += np.unique(x[..., 0]).tolist()
    assert sorted(seen) == list(range(25))


def test_a_label_says_nothing_about_its_class():
    classes = draw(from_arrays(INPUTS, LABELS), tasks=4000).support_x[..., 0]
    assert np.abs(np.bincount(classes.argmin(1)) / 4000 - 0.2).max() < 0.03


def test_a_class_has_one_rotation_within_an_episode():
    corner = np.broadcast_to(np.array([[1, 0], [0, 0]])[..., None], (len(LABELS), 2, 2, 1))
    tasks = draw(from_arrays(corner, LABELS, Sampling(5, 2, 3), rotate=True))
    turns = np.concatenate(tasks[:4:2], 1).reshape(200, 25, 4).argmax(-1)
    turns = np.take_along_axis(turns, np.hstack(tasks[1:4:2]).argsort(), 1).reshape(200, 5, 5)
    assert (turns == turns[..., :1]).all()
    assert np.abs(np.bincount(turns.ravel()) / turns.size - 0.25).max() < 0.05


def test_a_class_keeps_its_number_from_one_episode_to_the_next():
    tasks = draw(from_arrays(INPUTS, LABELS))
    numbers = np.take_along_axis(tasks.classes, tasks.support_y, 1)
    pairs = set(zip(numbers.flat, tasks.support_x[..., 0].flat, strict=True))
    assert sorted(number for number, _ in pairs) == list(range(tasks.class_count[0]))


def test_the_digest_follows_the_data_and_the_split():
    first, same = from_arrays(INPUTS, LABELS), from_arrays(INPUTS.copy(), LABELS, Sampling(2))
    others = from_arrays(INPUTS + 1, LABELS), from_arrays(INPUTS, LABELS, seed=1)
    assert first.digest == same.digest
    assert first.digest not in [source.digest for source in others]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sampling": Sampling(6)}, "WAYS is 6, but the val split .* only 5 classes"),
        ({"sampling": Sampling(shots=2)}, r"SHOTS \+ QUERIES is 2 \+ 5.*Lower their sum to 6"),
        ({"sampling": Sampling(train_ways=16)}, "TRAIN_WAYS is 16, but the train split"),
        ({"sampling": 5}, "sampling must be of type Sampling"),
        ({"labels": LABELS[1:]}, "one target for each example"),
        ({"inputs": np.where(INPUTS[:, 1:] == 7, np.nan, 0)}, "Input 7 holds NaN"),
        ({"rotate": True}, "square images"),
    ],
)
def test_impossible_requests_name_their_cause(change, message):
    with pytest.raises(InputError, match=message):
        from_arrays(**{"inputs": INPUTS, "labels": LABELS} | change)


def test_whole_numbers_that_a_device_would_wrap_are_refused():
    labels = np.arange(300) // 6
    assert from_arrays(np.full((300, 2), 2**31 - 1), labels).name == "arrays"
    with pytest.raises(InputError, match="only 32 bits"):
        from_arrays(np.full((300, 2), 2**31), labels)


def test_a_class_that_is_a_copy_is_left_out():
    source = from_arrays(np.r_[INPUTS, INPUTS], np.r_[LABELS, LABELS + 100])
    seen = [np.unique(draw(source, split).query_x[..., 0]) for split in ("train", "val", "test")]
    assert sorted(np.hstack(seen)) == list(range(25))
