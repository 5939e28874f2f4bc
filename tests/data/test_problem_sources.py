import gzip
import io
import shutil

import numpy as np
import pytest

import distmeta
from distmeta import InputError
from tests import samples


def test_mnist_is_split_in_order_however_its_files_were_unpacked(mnist_path, tmp_path):
    source, (x, y) = distmeta.mnist(mnist_path), samples.digits(60)
    expected = {"train": (x[:50], y[:50]), "val": (x[50:], y[50:]), "test": samples.digits(20)}
    for split, (images, labels) in expected.items():
        np.testing.assert_array_equal(source.resident(split).x[..., 0], images)
        np.testing.assert_array_equal(source.resident(split).y, labels)

    raw = shutil.copytree(mnist_path, tmp_path / "MNIST/raw")
    for file in mnist_path.iterdir():
        (raw / file.stem.replace("-idx", ".idx")).write_bytes(gzip.decompress(file.read_bytes()))
    archive = shutil.make_archive(tmp_path / "archive", "zip", raw)
    assert {distmeta.mnist(path).digest for path in (tmp_path, archive)} == {source.digest}
    small = distmeta.mnist(mnist_path, image_size=7).resident("train").x
    assert (small.shape, small.mean()) == ((50, 7, 7, 1), pytest.approx(x[:50].mean(), abs=1))


def test_mnist_from_tfds(tmp_path):
    from distmeta.data.images.tfds_builder import tfds

    class Mnist(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("3.0.1")

        def _info(self):
            label = tfds.features.ClassLabel(num_classes=10)
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(12), "test": self._generate_examples(5)}

        def _generate_examples(self, count):
            for i in range(count):
                image = samples.png(np.full((28, 28), 20 * (i % 10), np.uint8))
                yield i, {"image": io.BytesIO(image), "label": i % 10}

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Mnist(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=config
    )
    parts = list(map(distmeta.mnist(tmp_path).resident, ("train", "val", "test")))
    assert [len(part.y) for part in parts] == [10, 2, 5]
    assert all((part.x[:, 3, 3, 0] == 20 * part.y).all() for part in parts)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Found no t10k-labels-idx1-ubyte.gz"),
        (b"<html>Not found</html>", "Cannot read .*t10k-labels"),
        (gzip.compress(b""), "is not a whole IDX file"),
        (gzip.compress(samples.idx(np.zeros(20))[:-1]), "is not a whole IDX file"),
        (gzip.compress(samples.idx(np.zeros(19))), "20 t10k images, but 19 labels"),
    ],
    ids=["missing", "a web page", "empty", "cut short", "of another set"],
)
def test_a_bad_mnist_file_is_named(content, message, mnist_path, tmp_path):
    file = shutil.copytree(mnist_path, tmp_path / "data") / "t10k-labels-idx1-ubyte.gz"
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(InputError, match=message):
        distmeta.mnist(file.parent)


def test_two_sets_under_one_folder_are_not_mixed(mnist_path, tmp_path):
    for name in ("MNIST", "FashionMNIST"):
        folder = shutil.copytree(mnist_path, tmp_path / name)
    (folder / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(samples.idx(np.zeros(20))))
    with pytest.raises(InputError, match="Pass the folder of one"):
        distmeta.mnist(tmp_path)


def test_glyphs_can_be_learned_but_not_trivially():
    train, test = map(distmeta.glyphs(examples=500).resident, ("train", "test"))
    means = np.stack([train.x[train.y == label].mean(0) for label in range(10)])
    guesses = ((test.x[:, None] - means) ** 2).sum((2, 3, 4)).argmin(1)
    assert 0.5 < (guesses == test.y).mean() < 0.98
    assert (train.x != test.x).any((1, 2, 3)).all()
