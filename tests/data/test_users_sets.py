"""The data sets that users must bring: miniImageNet, and what TFDS has prepared."""

import shutil

import numpy as np
import pytest

from distmeta import InputError, Sampling, mini_imagenet, tfds_images
from distmeta.core.addresses import grid
from tests import samples

SAMPLING = Sampling(2, 1, 5)


def reds_and_greens(source, split):
    x = source.sample(grid(0, split, np.zeros(1, int), np.arange(60))).query_x
    return [np.unique(x[..., channel]).tolist() for channel in (0, 1)]


@pytest.fixture
def copy(mini_path, tmp_path):
    return shutil.copytree(mini_path, tmp_path / "copy")


def test_mini_imagenet_follows_the_lists(mini_path):
    source = mini_imagenet(mini_path, SAMPLING, image_size=8)
    assert source.split_name == "ravi"
    for split, part in samples.PARTS.items():
        assert reds_and_greens(source, split) == [list(range(18))[part], list(range(6))]


def test_lists_saved_by_a_spreadsheet_and_images_in_a_zip_give_the_same_data(mini_path, copy):
    for path in copy.glob("*.csv"):
        text = path.read_text().replace("label", "Label").replace(",", ";") + ";\n"
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    shutil.make_archive(copy / "pictures", "zip", copy / "images")
    shutil.rmtree(copy / "images")
    assert mini_imagenet(copy, SAMPLING, 8).digest == mini_imagenet(mini_path, SAMPLING, 8).digest


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("val.csv", None, "holds no val.csv"),
        ("val.csv", "name;kind\n", "must have the columns"),
        ("val.csv", "filename,label\na.jpg\n", "no label for a.jpg"),
        ("images/n0300002.png", None, "1 of the 108 listed images .* n0300002.png"),
        ("images/n0300002.png", "text", "n0300002.png is not a readable image"),
    ],
)
def test_a_fault_in_mini_imagenet_is_named(copy, name, content, message):
    (copy / name).write_text(content) if content else (copy / name).unlink()
    with pytest.raises(InputError, match=message):
        mini_imagenet(copy, SAMPLING, 8)


def test_tfds_splits_are_pooled_without_repeats_or_unlabelled_images(tfds_path):
    source = tfds_images("things", tfds_path, SAMPLING, image_size=4)
    found = [reds_and_greens(source, split) for split in samples.PARTS]
    assert sorted(red for reds, _ in found for red in reds) == list(range(30))
    assert all(greens == list(range(6)) for _, greens in found)
    assert tfds_images("things", tfds_path / "things/1.0.0", SAMPLING, 4).digest == source.digest
    with pytest.raises(InputError, match="Lower their sum to 6"):
        tfds_images("things", tfds_path, Sampling(2, 1, 6))


def test_an_unusable_tfds_set_is_explained(tfds_path, tmp_path):
    with pytest.raises(InputError, match="tfds build cifar100 --file_format=array_record"):
        tfds_images("cifar100", tfds_path)
    with pytest.raises(InputError, match="its features are image, label"):
        tfds_images("things", tfds_path, label="kind")
    for path in shutil.copytree(tfds_path, tmp_path / "old").rglob("*.array_record*"):
        path.rename(str(path).replace("array_record-", "tfrecord-"))
    with pytest.raises(InputError, match="stored in another format"):
        tfds_images("things", tmp_path / "old")
