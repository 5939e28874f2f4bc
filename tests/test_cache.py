import errno
import shutil

import numpy as np
import pytest

import distmeta
from distmeta import InputError
from distmeta.core.addresses import first_step
from distmeta.storage import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTMETA_CACHE", str(tmp_path))
    return tmp_path


def pixels(path):
    source = distmeta.image_folder(path, image_size=8)
    return source.sample(first_step(0, "train", np.arange(50))).query_x


@pytest.mark.parametrize(
    "damage", [lambda x: x[:200] + bytes(len(x) - 200), lambda x: x[:-1], None]
)
def test_a_damaged_entry_is_built_again(damage, folder, folder_path):
    expected = pixels(folder_path)
    (file,) = folder.rglob("inputs.npy")
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    np.testing.assert_array_equal(pixels(folder_path), expected)


def test_a_full_disk_is_named_and_nothing_is_left_on_it(folder, folder_path, monkeypatch):
    def fill(partial):
        (partial / "half").write_text("x")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(InputError, match=r"No space left.*DISTMETA_CACHE"):
        cache.build_once(folder / "entry", fill)
    assert not list(folder.rglob("half"))
    usage = shutil.disk_usage(folder)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match="MB free"):
        pixels(folder_path)
