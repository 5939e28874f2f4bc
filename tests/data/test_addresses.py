import collections
import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distmeta import sinusoid
from distmeta.core.addresses import _split_mix, distinct, grid


def test_the_generator_is_split_mix_64():
    found = _split_mix(np.array([1234567], np.uint64), np.arange(3))
    assert found.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@given(st.integers(0, 2**32 - 1), st.integers(0, 2**31), st.integers(0, 9))
def test_a_task_does_not_depend_on_the_batch_around_it(seed, step, index):
    whole = grid(seed, "train", step + np.arange(3), np.arange(10)).uniform("x", 4)
    alone = grid(seed, "train", np.array([step + 1]), np.array([index])).uniform("x", 4)
    assert (whole[10 + index] == alone[0]).all()


def test_every_part_of_an_address_matters():
    steps = indices = np.arange(20)
    variants = [(0, "train", "x"), (1, "train", "x"), (0, "val", "x"), (0, "train", "y")]
    draws = np.array([grid(s, split, steps, indices).uniform(n, 5) for s, split, n in variants])
    assert len(np.unique(draws)) == draws.size
    assert abs(draws.mean() - 0.5) < 0.01


@given(st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=8), st.integers(0, 5))
def test_distinct_is_drawing_from_an_urn(uniform, spare):
    urn = list(range(len(uniform) + spare))
    found = distinct(np.array([uniform]), len(urn))[0].tolist()
    assert found == [urn.pop(int(u * len(urn))) for u in uniform]


def test_every_ordered_choice_is_equally_likely():
    picks = distinct(grid(0, "train", np.arange(240), np.arange(100)).uniform("x", 3), 4)
    counts = collections.Counter(map(tuple, picks.tolist()))
    assert set(counts) == set(itertools.permutations(range(4), 3))
    assert all(abs(count - 1000) < 130 for count in counts.values())


def test_sinusoids_have_the_published_distribution():
    tasks = sinusoid(5, 10).sample(grid(0, "train", np.arange(100), np.arange(100)))
    x, y = (np.concatenate(pair, 1)[..., 0] for pair in (tasks[:4:2], tasks[1:4:2]))
    for xs, ys in zip(x[:50], y[:50], strict=True):
        (a, b), residual, *_ = np.linalg.lstsq(np.stack([np.sin(xs), -np.cos(xs)], 1), ys)
        assert residual < 1e-8
        assert 0.1 <= np.hypot(a, b) <= 5
        assert 0 <= np.arctan2(b, a) <= np.pi
    assert abs(np.mean(y**2) - 4.25) < 0.1
