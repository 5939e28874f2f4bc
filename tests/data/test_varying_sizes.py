"""Meta-Dataset's episodes, against a plain loop over its equations."""

import numpy as np
import pytest

import distmeta
from distmeta.core.addresses import first_step

SIZES = np.random.default_rng(0).integers(2, 40, 60)
LABELS = np.arange(60).repeat(SIZES)
SAMPLING = distmeta.Sampling(ways=20, shots=12, queries=4, min_ways=3, max_support=50)
SOURCE = distmeta.from_arrays({"row": np.arange(len(LABELS))}, LABELS, SAMPLING)


def test_ways_shots_and_queries_follow_the_equations_and_no_example_repeats():
    at = first_step(0, "test", np.arange(400))
    tasks, all_ways = SOURCE.sample(at), []
    fullness, alphas = (
        1 - at.uniform("fullness"),
        np.log(0.5) + np.log(4) * at.uniform("imbalance", 20),
    )
    for i in range(len(at)):
        rows = [x["row"][i][m[i]] for x, m in zip(tasks[:3:2], tasks[7:], strict=True)]
        labels = [y[i][m[i]] for y, m in zip(tasks[1:4:2], tasks[7:], strict=True)]
        all_ways.append(ways := int((tasks.classes[i] >= 0).sum()))
        pairs = sorted({*zip(np.concatenate(labels), LABELS[np.concatenate(rows)], strict=True)})
        assert [label for label, _ in pairs] == list(range(ways))
        assert len({name for _, name in pairs}) == ways
        assert len(np.unique(np.concatenate(rows))) == sum(map(len, rows))
        sizes = SIZES[[name for _, name in pairs]]
        queries = min(4, *(sizes // 2))
        total = min(50, sum(np.ceil(fullness[i] * min(12, size - queries)) for size in sizes))
        shares = np.exp(alphas[i, :ways]) * sizes / (np.exp(alphas[i, :ways]) @ sizes)
        shots = np.minimum(np.floor(shares * (total - ways)) + 1, sizes - queries)
        assert np.bincount(labels[0]).tolist() == shots.tolist()
        assert np.bincount(labels[1]).tolist() == [queries] * ways
    assert sorted(set(all_ways)) == list(range(3, 13))  # The test split has twelve classes.
    assert (tasks.support_y[~tasks.support_mask] == -1).all()


def test_an_episode_does_not_depend_on_its_batch():
    alone, together = (
        SOURCE.sample(first_step(0, "train", x)) for x in (np.array([5]), np.arange(9))
    )
    np.testing.assert_array_equal(alone.support_x["row"][0], together.support_x["row"][5])


def test_bounds_that_cross_are_refused():
    with pytest.raises(distmeta.InputError, match="must lie between MIN_WAYS"):
        distmeta.Sampling(ways=3, min_ways=5)
