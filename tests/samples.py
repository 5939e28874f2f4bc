"""Small made-up data sets in the layouts of the real ones, and readers for a run's files."""

import gzip
import io
import itertools
import json
import zipfile

import numpy as np
from etils import epath
from PIL import Image

from distmeta.storage.checkpoints import Checkpoints

CHARACTERS = [f"Alphabet{a}/character{c:02}" for a in range(3) for c in range(1, 7)]
CIFAR_CLASSES = [f"thing{i}" for i in range(18)]
PARTS = {"train": slice(0, 8), "val": slice(8, 13), "test": slice(13, 18)}
# Settings that leave a learned optimizer only a short test.
BRIEFLY = {"WINDOW": 2, "EVAL_INNER_STEPS": 4, "TUNING_EPISODES": None}
BRIEFLY |= {"learned_optimizer.variants": {}, "learned_optimizer.longer": None}
TINY_RULE = {"WIDTHS": (), "BATCH": 4, "SHOTS": 2, "WINDOW": 1, "INNER_STEPS": 2, "PROBE_EVERY": 1}
TINY_RULE |= {"unsupervised_rule.others": []}  # Each network is slow to compile.
TINY_RULE |= {f"UnsupervisedRule.{name}": 2 for name in ("outputs", "hidden", "signal", "readout")}


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def flat_png(label, number):
    """Its red is the class, and its green is the image."""
    return png(np.full((32, 32, 3), (label, number, 200), np.uint8))


def write_omniglot(folder):
    """18 characters of 6 one-bit drawings, black on white, in two archives with class lists."""
    rng = np.random.default_rng(0)
    for name, characters in (("background", CHARACTERS[:12]), ("evaluation", CHARACTERS[12:])):
        with zipfile.ZipFile(folder / f"images_{name}.zip", "w") as archive:
            for character in characters:
                shape = rng.random((7, 7)) < 0.8
                for drawing in range(6):
                    pixels = (shape ^ (rng.random((7, 7)) < 0.02)).repeat(15, 0).repeat(15, 1)
                    archive.writestr(f"images_{name}/{character}/{drawing}.png", png(pixels))
    (folder / "splits/vinyals").mkdir(parents=True)
    for split, part in PARTS.items():
        lines = [f"{c}/rot{angle:03}\n" for c in CHARACTERS[part] for angle in (0, 90, 180, 270)]
        (folder / f"splits/vinyals/{split}.txt").write_text("".join(lines))
    return folder


def write_cifar(folder):
    """18 classes of 6 flat images."""
    with zipfile.ZipFile(folder / "cifar100.zip", "w") as archive:
        for label, number in np.ndindex(18, 6):
            name = f"cifar100/data/{CIFAR_CLASSES[label]}/{number}.png"
            archive.writestr(name, flat_png(label, number))
        for split, part in PARTS.items():
            lines = "\n".join(CIFAR_CLASSES[part])
            archive.writestr(f"cifar100/splits/bertinetto/{split}.txt", lines)
    return folder


def write_mini_imagenet(folder):
    (folder / "images").mkdir()
    for split, part in PARTS.items():
        lines = ["filename,label\n"]
        for label, number in itertools.product(range(18)[part], range(6)):
            (folder / f"images/n{label:02}{number:05}.png").write_bytes(flat_png(label, number))
            lines.append(f"n{label:02}{number:05}.png,n{label:02}\n")
        (folder / f"{split}.csv").write_text("".join(lines))
    return folder


def write_tfds(folder):
    """30 classes of 6 flat images, in two splits that overlap, and one image without a label."""
    from distmeta.data.images.tfds_builder import tfds

    class Things(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(num_classes=30),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {
                "train": self._generate_examples(range(4)),
                "test": self._generate_examples(range(3, 6)),
            }

        def _generate_examples(self, numbers):
            yield "none", {"image": io.BytesIO(flat_png(99, 99)), "label": -1}
            for label, n in itertools.product(range(30), numbers):
                yield f"{label} {n}", {"image": io.BytesIO(flat_png(label, n)), "label": label}

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Things(data_dir=folder, file_format="array_record").download_and_prepare(download_config=config)
    return folder


def overrides(**macros):
    return [f"--gin_param={name}={value!r}" for name, value in macros.items()]


def result_of(workdir):
    return json.loads((workdir / "result.json").read_text())


def logged(workdir, split="train"):
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def saved_steps(workdir):
    return sorted(int(p.name) for p in (workdir / "checkpoints").iterdir() if p.name.isdigit())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_folder(folder, classes=range(15), numbers=range(6)):
    """Class folders of noisy images, each class with a pattern of its own."""
    for label, number in itertools.product(classes, numbers):
        pattern = np.random.default_rng(label).integers(30, 225, (4, 4, 3))
        noise = np.random.default_rng([label, number]).integers(-30, 30, (4, 4, 3))
        (folder / f"kind {label:02}").mkdir(parents=True, exist_ok=True)
        pixels = (pattern + noise).astype(np.uint8).repeat(4, 0).repeat(4, 1)
        (folder / f"kind {label:02}/{number}.png").write_bytes(png(pixels))
    return folder


def table_rows(devices=30, seed=0):
    """A header, and 12 to 21 rows a device of load = level + slope x heat + 40 if it is old."""
    rng, rows = np.random.default_rng(seed), [["device", "day", "heat", "age", "load"]]
    for device in range(devices):
        level, slope = 5000 + 300 * rng.normal(), 20 + 5 * rng.normal()
        for day in rng.permutation(12 + device % 10):
            heat, age = round(rng.normal(), 2), rng.choice(["old", "new"])
            load = round(level + slope * heat + 40 * (age == "old") + rng.normal(), 2)
            rows.append([f"d{device}", f"2030-01-{day + 1:02}", str(heat), str(age), str(load)])
    return rows


def write_rows(path, rows, separator=","):
    path.write_text("".join(separator.join(row) + "\n" for row in rows), "utf-8")
    return path


def waves(frequencies, count, seed=0, length=64):
    """Noisy windows `[n, length, 2]` of each frequency, and their labels."""
    rng, y = np.random.default_rng(seed), np.repeat(frequencies, count)
    phases = rng.uniform(0, 7, (len(y), 1, 2))
    x = np.sin(2 * np.pi * y[:, None, None] * np.arange(length)[:, None] / 64 + phases)
    return 100 + 10 * (x + 0.5 * rng.normal(size=x.shape)), y


def digits(count):
    return np.random.default_rng(count).integers(256, size=(count, 28, 28)), np.arange(count) % 10


def idx(array):
    header = np.array([0x800 + array.ndim, *array.shape], ">u4")
    return header.tobytes() + array.astype(np.uint8).tobytes()


def write_mnist(folder, train=60, test=20):
    for part, count in (("train", train), ("t10k", test)):
        for kind, array in zip(("images-idx3", "labels-idx1"), digits(count), strict=True):
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(idx(array)))
    return folder


def last_state(workdir):
    return Checkpoints(epath.Path(workdir)).latest()[1].arrays


def planted_graph(nodes=240, groups=10, size=48):
    """Edges and memberships as pairs of numbers from 1. Members of a group are often linked."""
    rng = np.random.default_rng(0)
    inside = rng.permuted(np.tile(np.arange(nodes) < size, (groups, 1)), axis=1)
    linked = rng.random((nodes, nodes)) < np.where(inside.T @ inside, 0.5, 0.02)
    return np.argwhere(np.triu(linked, 1)) + 1, np.argwhere(inside.T) + 1


def write_graph(folder):
    for name, pairs in zip(("edges.csv", "labels.csv"), planted_graph(), strict=True):
        np.savetxt(folder / name, pairs, "%d", ",")
    return folder
