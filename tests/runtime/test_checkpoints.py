import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from distmeta import InputError
from distmeta.core.errors import DistmetaError
from distmeta.core.named_arrays import named_arrays, unflatten
from distmeta.storage import checkpoint_format
from distmeta.storage.checkpoint_format import Damaged, Saved
from distmeta.storage.checkpoints import Checkpoints
from tests import samples


def content(step):
    return Saved({"w": np.random.default_rng(step).random(500)}, train_seconds=step)


def save_all(folder, scores, keep=2):
    checkpoints = Checkpoints(epath.Path(folder), keep)
    for step, score in scores.items():
        checkpoints.save(step, content(step))
        if score is not None:
            checkpoints.rank(step, score)
    checkpoints.wait()
    return checkpoints


def test_the_latest_and_the_best_are_kept_and_nan_is_never_best(tmp_path):
    checkpoints = save_all(tmp_path, {1: 0.5, 2: 0.9, 3: np.nan, 4: 0.1, 5: None, 6: np.inf})
    assert samples.saved_steps(tmp_path) == [2, 5, 6]
    assert (checkpoints.best()[0], checkpoints.latest()[0]) == (2, 6)


def test_all_kinds_of_array_come_back_exactly(tmp_path):
    tree = {
        "half": np.ones(3, jnp.bfloat16),
        "none": np.zeros((0, 2)),
        "n": (np.array(3, "i4"), ()),
    }
    path = epath.Path(tmp_path / "1")
    checkpoint_format.write_async(path, Saved(named_arrays(tree), 1.5))()
    saved = checkpoint_format.read(path)
    assert repr(unflatten(saved.arrays, tree)) == repr(dict(sorted(tree.items())))
    with pytest.raises(InputError, match=r"half: saved bfloat16\[3\], now float64\[3\]"):
        unflatten(saved.arrays, tree | {"half": np.ones(3)})


def test_harm_to_any_file_is_detected_or_changes_nothing(tmp_path):
    save_all(tmp_path, {1: None})
    path, detected = epath.Path(tmp_path / "checkpoints/1"), 0
    for file, original in samples.contents(tmp_path / "checkpoints").items():
        flipped = bytearray(original or b"0")
        flipped[len(flipped) // 2] ^= 4
        for harmed in (original[: len(original) // 2], flipped):
            file.write_bytes(harmed)
            try:
                np.testing.assert_equal(checkpoint_format.read(path), content(1))
            except Damaged:
                detected += 1
        file.write_bytes(original)
    assert detected >= 6


def test_a_damaged_checkpoint_is_passed_over_and_never_removed(tmp_path, caplog):
    checkpoints = save_all(tmp_path, {1: 0.1, 2: 0.9})
    largest = max(samples.contents(tmp_path / "checkpoints/2"), key=lambda p: p.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert Checkpoints(epath.Path(tmp_path)).best()[0] == 1
    assert samples.saved_steps(tmp_path) == [1, 2]  # A reader changes nothing.
    assert checkpoints.latest()[0] == 1
    assert "checkpoints/2 is damaged" in caplog.text
    save_all(tmp_path, dict.fromkeys(range(2, 6))).clear_unfinished()
    assert (tmp_path / "checkpoints/2.damaged-1").is_dir()


def test_storage_that_fails_is_not_taken_for_damage(tmp_path):
    checkpoints = save_all(tmp_path, {1: 0.1, 2: 0.9})
    record = tmp_path / "checkpoints/2/record/metadata"
    record.unlink()
    record.symlink_to(record)  # Opening this fails, even for root.
    with pytest.raises(DistmetaError, match="nothing was changed"):
        checkpoints.latest()
    assert samples.saved_steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("harm", [lambda text: text.replace("-", " "), lambda text: text[:5]])
def test_a_damaged_score_is_reported_and_its_checkpoint_kept(tmp_path, caplog, harm):
    save_all(tmp_path, {1: -0.9, 2: -0.1})
    score = tmp_path / "checkpoints/1/score.json"
    score.write_text(harm(score.read_text()))
    assert save_all(tmp_path, {3: -0.5, 4: -0.5}).best()[0] == 2
    assert samples.saved_steps(tmp_path) == [1, 2, 3, 4]
    assert "cannot be ranked" in caplog.text


def test_a_newer_format_is_refused_not_called_damaged(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_format, "FORMAT", 99)
        checkpoints = save_all(tmp_path, {1: None})
    with pytest.raises(InputError, match="format 99"):
        checkpoints.latest()


def test_non_finite_state_is_not_saved(tmp_path):
    checkpoints = save_all(tmp_path, {1: None})
    with pytest.raises(DistmetaError, match="carry is not finite"):
        checkpoints.save(2, Saved({"carry": np.array([1, np.nan])}, 0))
    assert samples.saved_steps(tmp_path) == [1]
