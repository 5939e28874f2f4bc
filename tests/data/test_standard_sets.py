import dataclasses
import functools
import hashlib
import http.server
import shutil
import threading
import types
import zipfile

import numpy as np
import pytest

from distmeta import InputError, Sampling, cifar_fs, omniglot
from distmeta.core.addresses import grid
from distmeta.core.errors import DistmetaError
from distmeta.core.source import SPLITS
from distmeta.data.files.downloads import Remote
from distmeta.data.images import tfds_builder
from distmeta.data.images.published import omniglot as omniglot_module
from tests import samples


def draw(source, split="train"):
    return source.sample(grid(0, split, np.zeros(1, int), np.arange(50)))


@pytest.fixture
def copy(omniglot_path, tmp_path):
    return shutil.copytree(omniglot_path, tmp_path / "copy")


def unpack(folder):
    for path in folder.glob("*.zip"):
        zipfile.ZipFile(path).extractall(folder)


def test_one_bit_drawings_become_bright_ink_on_black(omniglot_path):
    source = omniglot(omniglot_path)
    x = draw(source).support_x
    assert (source.split_name, x.shape, x.dtype) == ("vinyals", (50, 5, 28, 28, 1), np.uint8)
    assert x.max() == 255
    assert 0.1 < x.mean() / 255 < 0.3


def test_cifar_follows_the_lists_in_its_archive(cifar_path):
    source = cifar_fs(cifar_path / "cifar100.zip", image_size=16)
    assert source.split_name == "bertinetto"
    for split, part in samples.PARTS.items():
        x = draw(source, split).query_x
        assert x.shape[2:] == (16, 16, 3)
        assert np.unique(x[..., 0]).tolist() == list(range(18))[part]


def test_a_second_run_reads_only_the_cache(omniglot_path, monkeypatch):
    digest = omniglot(omniglot_path).digest
    monkeypatch.delattr(tfds_builder, "encoded_images")
    assert omniglot(omniglot_path).digest == digest


def test_unpacked_archives_and_lists_saved_on_windows_give_the_same_data(omniglot_path, copy):
    unpack(copy)
    (copy / "images_evaluation.zip").unlink()
    (copy / "images_evaluation/Alphabet2/character01/._0.png").write_text("resource fork")
    for path in copy.glob("splits/vinyals/*"):
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert omniglot(copy).digest == omniglot(omniglot_path).digest


def test_a_changed_image_is_noticed(copy):
    unpack(copy)
    for path in copy.glob("*.zip"):
        path.unlink()
    before = omniglot(copy).digest
    image = copy / "images_evaluation/Alphabet2/character01/0.png"
    image.write_bytes(samples.png(np.ones((105, 105), bool)))
    assert omniglot(copy).digest != before
    image.write_text("not an image")
    with pytest.raises(InputError, match=r"character01/0\.png is not a readable image"):
        omniglot(copy)


def test_without_lists_the_seed_splits_the_classes(copy):
    shutil.rmtree(copy / "splits")
    first, second = omniglot(copy, Sampling(2)), omniglot(copy, Sampling(2), seed=3)
    assert (first.split_name, second.split_name) == tuple(
        f"seed {seed}, 1028:172:423" for seed in (0, 3)
    )
    assert first.digest != second.digest


def test_shares_take_the_place_of_the_lists(omniglot_path):
    source = omniglot(omniglot_path, Sampling(2, queries=1), rotate=False, shares=(1, 2, 3))
    firsts = (source.sample(grid(0, part, np.zeros(1, int), np.zeros(1, int))) for part in SPLITS)
    assert [first.class_count[0] for first in firsts] == [3, 6, 9]
    assert source.split_name == "seed 0, 1:2:3"


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda f: [p.unlink() for p in f.glob("*.zip")], "Found no images"),
        (lambda f: (f / "images_evaluation.zip").unlink(), "no examples of Alphabet2/character01"),
        (lambda f: (f / "images_evaluation.zip").write_text("<html>"), "not a whole zip"),
        (lambda f: (f / "splits/vinyals/val.txt").unlink(), "but not val.txt"),
        (lambda f: (f / "splits/vinyals/val.txt").write_text("x", "utf-16"), "not UTF-8"),
        (
            lambda f: shutil.copy(f / "splits/vinyals/train.txt", f / "splits/vinyals/test.txt"),
            "must not share classes",
        ),
    ],
)
def test_broken_data_is_explained(copy, harm, message):
    harm(copy)
    with pytest.raises(InputError, match=message):
        omniglot(copy)


class Origin(http.server.SimpleHTTPRequestHandler):
    """Like Zenodo, it refuses Python's own user agent."""

    def do_GET(self):
        if "python" in self.headers["User-Agent"].lower():
            self.send_error(403)
        elif self.server.failures:
            self.send_error(self.server.failures.pop())
        else:
            super().do_GET()


@pytest.fixture
def origin(copy, tmp_path, monkeypatch):
    """Points the downloads at a server on loopback, with an empty cache."""
    handler = functools.partial(Origin, directory=copy)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.failures = []
        monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda seconds: None))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        files = {
            name: Remote(
                f"http://127.0.0.1:{server.server_port}/{name}",
                "sha256:" + hashlib.sha256((copy / name).read_bytes()).hexdigest(),
            )
            for name in omniglot_module.OMNIGLOT.files
        }
        served = dataclasses.replace(omniglot_module.OMNIGLOT, files=files)
        monkeypatch.setattr(omniglot_module, "OMNIGLOT", served)
        monkeypatch.setenv("DISTMETA_CACHE", str(tmp_path / "cache"))
        yield server
        server.shutdown()


def test_files_are_downloaded_once(origin, copy):
    expected = omniglot(copy).digest
    assert omniglot().digest == expected
    shutil.rmtree(copy)
    assert omniglot().digest == expected


def test_a_download_is_tried_again_and_only_a_missing_file_is_wrong_input(origin, copy):
    origin.failures = [404] * 6
    with pytest.raises(InputError, match="HTTP 404"):
        omniglot()
    origin.failures = [503, 429, 502]
    assert omniglot().digest == omniglot(copy).digest


def test_a_download_with_the_wrong_checksum_is_not_kept(origin, copy, tmp_path):
    (copy / "images_background.zip").write_text("quota exceeded")
    with pytest.raises(DistmetaError, match="checksum"):
        omniglot()
    assert not samples.contents(tmp_path / "cache")


def test_with_no_network_the_files_and_their_place_are_named(origin, tmp_path):
    origin.shutdown()
    origin.server_close()
    with pytest.raises(DistmetaError) as error:
        omniglot()
    assert error.value.exit_status == 1  # A launcher tries again.
    for part in ("images_evaluation.zip", "splits/vinyals/val.txt", "--data", str(tmp_path)):
        assert part in str(error.value)
