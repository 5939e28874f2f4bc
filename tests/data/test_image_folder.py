import json
import logging
import os
import shutil
import unicodedata
import zipfile

import imagecodecs
import numpy as np
import pytest

import distmeta
from distmeta import InputError, Sampling
from distmeta.core.addresses import grid
from distmeta.data.files import listing
from distmeta.data.images.search import labelled_images
from distmeta.data.record import data_record, saved_format
from distmeta.storage.files import to_json
from tests import samples

SMALL = Sampling(ways=2, shots=1, queries=1)
NAMES = [f"c{i}" for i in range(9)]


@pytest.fixture(autouse=True)
def captured_log(monkeypatch):
    monkeypatch.setattr(logging.getLogger("distmeta"), "propagate", True)


def write(root, place=lambda label, n: f"{NAMES[label]}/{n}.png"):
    """Nine classes of four flat images, whose red is their class."""
    for label, number in np.ndindex(9, 4):
        path = root / place(label, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(samples.flat_png(label, number))
    return root


def seen(source, split):
    """The (class, image) pairs that a split's episodes hold."""
    tasks = source.sample(grid(0, split, np.zeros(1, int), np.arange(200)))
    return set(map(tuple, tasks.query_x[:, :, 0, 0, :2].reshape(-1, 2).tolist()))


def classes(source):
    return [sorted({c for c, _ in seen(source, split)}) for split in ("train", "val", "test")]


def test_folders_archives_and_lists_give_the_same_episodes(tmp_path):
    plain = write(tmp_path / "plain")
    nested = write(tmp_path / "nested", lambda c, n: f"my set/images/{NAMES[c]}/{n}.PNG")
    (nested / "my set/.DS_Store").write_bytes(b"x")
    (nested / "my set/images/c0/loop").symlink_to(nested)
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for path in plain.rglob("*.png"):
            archive.write(path, f"set\\{path.parent.name}\\{path.name}")
        archive.writestr("__MACOSX/set/c0/._0.png", "x")
    flat = write(tmp_path / "flat", lambda c, n: f"pictures/{c}-{n}.png")
    rows = [[NAMES[c], f"{c}-{n}.png"] for c, n in np.ndindex(9, 4)]
    samples.write_rows(flat / "labels.csv", [["My labels"], ["Label", "Filename"], *rows], ";")
    shutil.copy(tmp_path / "set.zip", plain)  # Beside its unpacked copy, it must not count twice.
    forms = plain, nested, tmp_path / "set.zip", flat, flat / "labels.csv"
    sources = [distmeta.image_folder(path, SMALL, 8) for path in forms]
    assert len({source.digest for source in sources}) == 1
    assert sorted(np.concatenate(classes(sources[0]))) == list(range(9))


def test_nested_classes_keep_their_paths_and_accents(tmp_path):
    accented = unicodedata.normalize("NFD", "Gänse")
    write(tmp_path, lambda c, n: f"{accented if c < 4 else 'train'}/{c}/{n}.png")
    (tmp_path / "train").rename(tmp_path / "猫")
    labels = {picture.label for picture in labelled_images(tmp_path).pictures}
    assert {"Gänse/0", "猫/8"} < labels


def test_a_users_split_is_kept_in_each_of_its_forms(tmp_path):
    parts = ["train"] * 4 + ["validation"] * 3 + ["Test"] * 2
    folders = write(tmp_path / "a", lambda c, n: f"{parts[c]}/{NAMES[c]}/{n}.png")
    listed, column = write(tmp_path / "b"), write(tmp_path / "c")
    for name, some in (("train", NAMES[:4]), ("val", NAMES[4:7]), ("test", NAMES[7:])):
        (listed / f"{name}.txt").write_text("\r\n".join(some))
    rows = [[f"{NAMES[c]}/{n}.png", NAMES[c], parts[c]] for c, n in np.ndindex(9, 4)]
    samples.write_rows(column / "all.csv", [["file", "class", "split"], *rows])
    for path in (folders, listed, column):
        assert classes(distmeta.image_folder(path, SMALL, 8)) == [[0, 1, 2, 3], [4, 5, 6], [7, 8]]


def test_a_missing_validation_split_comes_out_of_training(tmp_path):
    write(tmp_path, lambda c, n: f"{'train' if c < 7 else 'test'}/{NAMES[c]}/{n}.png")
    train, val, test = classes(distmeta.image_folder(tmp_path, SMALL, 8))
    assert (sorted(train + val), test) == (list(range(7)), [7, 8])


@pytest.mark.parametrize("layout", ["{0}/{1}", "seg_{0}/seg_{0}/{1}", "data/{1}/{0} set"])
def test_splits_that_share_their_classes_are_pooled(layout, tmp_path, caplog):
    write(tmp_path, lambda c, n: layout.format("train" if n < 2 else "test", c) + f"/{n}.png")
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/preview.png").write_bytes(samples.flat_png(99, 0))
    source = distmeta.image_folder(tmp_path, SMALL, 8)
    assert sorted(np.concatenate(classes(source))) == list(range(9))
    assert (len(seen(source, "test")), "share classes" in caplog.text) == (12, True)


def test_all_that_is_left_out_is_named_on_every_run(tmp_path, caplog):
    write(tmp_path)
    (tmp_path / "c1/cut.png").write_bytes(samples.flat_png(1, 9)[:60])
    (tmp_path / "c2/empty.JPG").touch()
    (tmp_path / "c3/gone.png").symlink_to(tmp_path / "nowhere")
    (tmp_path / "c4/notes.docx").write_text("x")
    (tmp_path / "preview.png").write_bytes(samples.flat_png(99, 0))
    for number in (1, 2, 3):
        (tmp_path / f"c5/{number}.png").unlink()
    for _ in range(2):
        caplog.clear()
        source = distmeta.image_folder(tmp_path, SMALL, 8)
        for name in (
            "c1/cut.png",
            "c2/empty.JPG",
            "c3/gone.png",
            "notes.docx",
            "preview",
            "c5 (1)",
        ):
            assert name in caplog.text
    used = set().union(*(seen(source, split) for split in ("train", "val", "test")))
    assert used == {(c, n) for c, n in np.ndindex(9, 4) if c != 5}
    with pytest.raises(InputError, match="strict"):
        distmeta.image_folder(tmp_path, SMALL, 8, strict=True)


def test_a_backup_or_earlier_answers_in_the_folder_change_nothing(tmp_path, caplog):
    expected = classes(distmeta.image_folder(write(tmp_path), SMALL, 8))
    (tmp_path / "answers.csv").write_text("file,label,probability\nc0/1.png,c1,0.5")
    (tmp_path / "notes.csv").write_bytes("Größe".encode("cp1252"))
    assert classes(distmeta.image_folder(tmp_path, SMALL, 8)) == expected
    shutil.copytree(tmp_path / "c5", tmp_path / "backup/c5")
    assert sorted(np.concatenate(classes(distmeta.image_folder(tmp_path, SMALL, 8)))) == [*range(9)]
    assert "backup/c5/0.png: a copy of c5/0.png" in caplog.text


def test_a_changed_file_is_noticed_even_with_its_old_size_and_date(tmp_path):
    file = write(tmp_path) / "c0/0.bmp"
    digests = set()
    for value in (1, 2):
        samples.Image.new("RGB", (4, 4), (value, 0, 0)).save(file)
        os.utime(file, (0, 0))
        digests.add(distmeta.image_folder(tmp_path, SMALL, 8).digest)
    assert len(digests) == 2


def test_too_few_classes_or_images_are_explained(tmp_path):
    write(tmp_path)
    with pytest.raises(InputError, match="3 / 3 / 3 for train / val / test"):
        distmeta.image_folder(tmp_path, Sampling(5, 1, 1))
    with pytest.raises(InputError, match=r"have fewer: c\d \(4\)"):
        distmeta.image_folder(tmp_path, Sampling(2, 5, 1))
    with pytest.raises(InputError, match="Found no labelled images"):
        distmeta.image_folder(tmp_path / "c0", SMALL)


def test_an_archive_cannot_write_outside_or_pass_the_limit(tmp_path, monkeypatch):
    for name, entry in (("up.zip", "a/../../evil.png"), ("big.zip", "a/0.png")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(entry, samples.flat_png(0, 0))
    with pytest.raises(InputError, match="points outside"):
        distmeta.image_folder(tmp_path / "up.zip")
    assert not list(tmp_path.parent.rglob("evil.png"))
    monkeypatch.setattr(listing, "MAX_ARCHIVE_BYTES", 10)
    with pytest.raises(InputError, match="The limit is 10"):
        distmeta.image_folder(tmp_path / "big.zip")


@pytest.mark.parametrize(
    "layout",
    [
        "{part}/{name}",
        "20{n}/{name}",
        "{name}/20{n}",
        "{name}/site {n}/day 1",
        "{cased}",
        "{name}{more}",
    ],
)
def test_folders_that_may_be_one_class_share_a_split_and_never_an_episode(layout, tmp_path):
    def place(c, n):
        parts = {"part": ("train", "eval")[n // 2], "cased": (NAMES[c], NAMES[c].upper())[n // 2]}
        return (
            layout.format(name=NAMES[c], n=29 + n // 2, more="/more" * (n // 2), **parts)
            + f"/{n}.png"
        )

    source = distmeta.image_folder(write(tmp_path, place), SMALL, 8)
    assert sorted(np.concatenate(classes(source))) == list(range(9))
    assert len(seen(source, "test")) == 12
    reds = source.sample(grid(0, "test", np.zeros(1, int), np.arange(99))).support_x[..., 0, 0, 0]
    assert (reds[:, 0] != reds[:, 1]).all()


@pytest.mark.parametrize("layout", ["a{0}/b{1}", "a{0}/day {0}.{1}"])
def test_where_either_level_could_be_the_classes_the_user_is_asked(layout, tmp_path):
    for a, b, n in np.ndindex(15, 15, 2):
        (folder := tmp_path / layout.format(a, b)).mkdir(parents=True, exist_ok=True)
        (folder / f"{n}.png").write_bytes(samples.flat_png(a, 2 * b + n))
    with pytest.raises(InputError, match="class_level"):
        distmeta.image_folder(tmp_path, SMALL, 8)
    by_parent = distmeta.image_folder(tmp_path, SMALL, 8, class_level="parent")
    assert sorted(np.concatenate(classes(by_parent))) == list(range(15))
    assert len(distmeta.image_folder(tmp_path, SMALL, 8, class_level="path").members["test"]) == 45


def test_the_same_bytes_count_once_whatever_their_names(tmp_path):
    clean = distmeta.image_folder(write(tmp_path), SMALL, 8)
    write(tmp_path, lambda c, n: f"{NAMES[c]}/{n} - Copy.png")
    write(tmp_path, lambda c, n: f"old {8 - c}/IMG_{n}.png")
    (tmp_path / "old 0/new.png").write_bytes(samples.flat_png(8, 50))
    source = distmeta.image_folder(tmp_path, SMALL, 8)
    assert source.members == clean.members
    first = grid(0, "test", np.zeros(1, int), np.arange(99))
    np.testing.assert_array_equal(source.sample(first).query_x, clean.sample(first).query_x)


def test_earlier_answers_serve_as_labels_where_nothing_else_does(tmp_path):
    write(tmp_path, lambda c, n: f"={c}-{n}.png")
    rows = [[f"'={c}-{n}.png", f"'@{c}", "0.5"] for c, n in np.ndindex(9, 4)]
    samples.write_rows(tmp_path / "labels.csv", [["file", "label", "probability"], *rows])
    for path in (tmp_path, tmp_path / "labels.csv"):
        found = labelled_images(path).pictures
        assert [(p.label, p.file.read()) for p in found[:1]] == [("@0", samples.flat_png(0, 0))]
        assert len(found) == 36


@pytest.mark.parametrize(
    ("encode", "dtype", "channels", "white"),
    [
        (imagecodecs.png_encode, np.uint16, (), 4095),
        (imagecodecs.png_encode, np.uint16, (3,), 4095),
        (imagecodecs.tiff_encode, np.uint16, (3,), 4095),
        (imagecodecs.tiff_encode, np.float32, (), 3603),
    ],
)
def test_deep_images_share_one_scale_which_the_model_keeps(
    encode, dtype, channels, white, tmp_path
):
    def image(value):
        return encode(np.full((8, 8, *channels), value, dtype))

    for c, n in np.ndindex(9, 4):
        (tmp_path / f"set/{c}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"set/{c}/{n}.tif").write_bytes(image(450 * c + n))
    source = distmeta.image_folder(tmp_path / "set", SMALL, 8)
    found = np.unique(np.concatenate(classes(source)))
    assert set(found) == {round(255 * (450 * c + n) / white) for c, n in np.ndindex(9, 4)}

    format = saved_format(json.loads(to_json(data_record(source, None))))
    for name, value in (("dim", 200), ("beyond", 30_000)):
        (tmp_path / name).write_bytes(image(value))
    (rows,) = format.support([tmp_path / "dim"], ["a"]).format.queries(
        [tmp_path / "dim", tmp_path / "beyond"]
    )
    assert (rows.inputs[0].max(), rows.faults) == (round(255 * 200 / white), [1])
