import tracemalloc

import numpy as np
import pytest

import distmeta
from distmeta import Draws, InputError
from distmeta.core.addresses import grid
from distmeta.data.episodes.splits import dealt
from distmeta.data.matrices import entries, puddle_world


def draw(source, count, split="train", training=True):
    return source.sample(grid(0, split, np.zeros(1, int), np.arange(count), training))


@pytest.mark.parametrize(
    ("spectrum", "expected"),
    [
        ("gap", [30, 20, 5, 1]),
        ("linear", [1000, 667, 334, 1]),
        ("exp", [1000, 100, 10, 1]),
        ([2, 7], [7, 2, 0, 0]),
    ],
)
def test_synthetic_spectra(spectrum, expected):
    source = distmeta.synthetic_matrix(2, 7, 4, spectrum)
    left, values, _ = np.linalg.svd(draw(source, 4, "test", False).T)
    np.testing.assert_allclose(values, expected, atol=1e-3)
    np.testing.assert_allclose(
        abs(left[:, :2].T @ source.resident("val").basis), np.eye(2), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
def test_a_file_is_read_by_entry_and_never_whole(order, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    whole = rng.normal(size=(1500, 3)) @ rng.normal(size=(3, 2000)) + rng.normal(size=(1500, 2000))
    np.save(tmp_path / "entries.npy", np.asarray(whole, order=order))
    monkeypatch.setattr(entries, "_PIECE_VALUES", 50_000)
    tracemalloc.start()
    source = distmeta.npy_matrix(tmp_path / "entries.npy", 3, Draws(4, 5, 6))
    tasks, peak = draw(source, 50), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < whole.nbytes / 5
    whole = whole[:, dealt(2000, (0.8, 0.1, 0.1), 0, 1)[1]["train"]]
    top = np.linalg.eigh(whole @ whole.T)[1][:, -3:]
    np.testing.assert_allclose(np.linalg.svdvals(top.T @ source.resident("val").basis), 1, 1e-5)
    assert (tasks.covariance.rows.shape, tasks.weight.rows.shape) == ((50, 2, 5), (50, 2, 6))
    assert (tasks.weight.rows[:, 0] != tasks.weight.rows[:, 1]).mean() > 0.99
    for i, column in enumerate(tasks.column):
        for states in (tasks.main, tasks.weight):
            np.testing.assert_allclose(states.values[i], whole[states.rows[i], column], 1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.ones((2, 9)), "RANK is 3, but the matrix is only 2 x 9"),
        (np.ones(9), r"must hold a matrix of real numbers, but is float64\[9\]"),
        (
            np.asfortranarray(np.where(np.eye(4, 5, 3), np.nan, 1)),
            r"Entry \(0, 3\) of matrix is nan",
        ),
        (b"1,2\n3,4", "is not a whole .npy file"),
    ],
)
def test_a_bad_matrix_is_refused(content, message, tmp_path):
    path = tmp_path / "entries.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(InputError, match=message):
        distmeta.npy_matrix(path)


def test_mnists_columns_are_images_less_the_training_mean(mnist_path):
    images, source = distmeta.mnist(mnist_path).resident, distmeta.mnist_matrix(mnist_path, 2)
    expected = (images("test").x - images("train").x.mean(0)).reshape(20, 784) / 255
    np.testing.assert_allclose(draw(source, 20, "test", False), expected, atol=1e-6)


def test_a_move_through_a_puddle_against_tiny_steps():
    rng = np.random.default_rng(0)
    points, moves = rng.random((2000, 2)), 0.05 * rng.normal(size=(2000, 2))
    expected = moves
    for low, high in (((0.1, 0.75), (0.45, 0.75)), ((0.45, 0.4), (0.45, 0.8))):
        at = points
        for _ in range(500):
            wet = np.linalg.norm(at - at.clip(low, high), axis=1, keepdims=True) < 0.1
            at = at + expected / 500 / (1 + wet)
        expected = at - points
    assert (abs(expected - moves).max(1) > 0.01).mean() > 0.1
    np.testing.assert_allclose(
        puddle_world.moved(points, moves), (points + expected).clip(0, 1), atol=5e-4
    )


def test_the_successor_matrix_and_the_points_of_its_states():
    source = distmeta.puddle_world(2, bins=5)
    successors = draw(source, 25, "test", False).T
    np.testing.assert_allclose(successors.sum(1), (1 - 0.9**50) / 0.1, 1e-4)
    assert (successors.argmax(1) == np.arange(25)).all()
    assert successors[17, 17] > 1.2 * successors[18, 18]  # The first lies where the puddles meet.
    main = draw(source, 20).main
    np.testing.assert_array_equal((5 * main.points).astype(int) @ [1, 5], main.rows)
    assert np.std(5 * main.points % 1) > 0.25
    centred = draw(distmeta.puddle_world(2, 5, centres=True), 20).main
    np.testing.assert_array_equal(centred.points, source.resident("val").states.points[main.rows])
