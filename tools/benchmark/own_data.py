"""Time and peak memory of the commands on a user's data, at two sizes.

Usage: .venv/bin/python -m tools.benchmark.own_data
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

ONE_STEP = ["-pSTEPS=1", "-pEVAL_EPISODES=2"]
COLUMNS = ["-pTASK_COLUMN='task'", "-pTARGET_COLUMN='y'"]


def write_images(folder: Path, classes: int, each: int) -> Path:
    rng, files = np.random.default_rng(0), []
    for _ in range(each):
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            png := io.BytesIO(), "png"
        )
        files.append(png.getvalue())
    for label in range(classes):
        (folder / str(label)).mkdir(parents=True)
        for number, content in enumerate(files):
            # Bytes after its end keep a file from counting as a copy.
            (folder / f"{label}/{label}-{number}.png").write_bytes(content + b"%d" % label)
    return folder


def write_table(path: Path, tasks: np.ndarray) -> Path:
    """Ten numbers, a category and a target."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(tasks), 10)).round(4)
    kinds = rng.choice(["red", "green", "blue"], len(tasks))
    pl.DataFrame(x).with_columns(task=tasks, kind=kinds, y=x.sum(1) + tasks % 7).write_csv(path)
    return path


def measure(title: str | None, *arguments: object) -> None:
    start = time.perf_counter()
    command = [sys.executable, "-m", "distmeta", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors.decode())
    if title:
        seconds = time.perf_counter() - start
        print(f"| {title} | {seconds:.1f} s | {usage.ru_maxrss / 1e6:.2f} GB |", flush=True)


def images(home: Path) -> None:
    for title, classes in ((None, 15), ("20,000", 100), ("200,000", 1000)):
        data, run = write_images(home / f"{classes}", classes, 200), home / f"run {classes}"
        title = title and f"`train folder_protonet`, {title} new images"
        measure(title, "train", "folder_protonet", *ONE_STEP, "--data", data, "--workdir", run)
    measure("`export`", "export", run, home / "model")
    options = "--support", write_images(home / "support", 7, 5), "--out", home / "out.csv"
    for count, query in (("10,000", write_images(home / "query", 50, 200)), ("200,000", data)):
        measure(f"`predict`, {count} images", "predict", home / "model", *options, "--query", query)


def tables(home: Path) -> None:
    for tasks in (20, 2000, 20_000):
        data, run = write_table(home / "t.csv", np.arange(tasks).repeat(100)), home / f"t{tasks}"
        size = f"{100 * tasks:,} rows" if tasks > 20 else None  # The first only compiles.
        options = *ONE_STEP, *COLUMNS, "--data", data, "--workdir", run
        measure(size and f"`train table_r2d2`, {size}", "train", "table_r2d2", *options)
        support = write_table(home / "s.csv", np.arange(tasks).repeat(10))
        options = "--support", support, "--query", data, "--out", home / "out.csv"
        measure(size and f"`predict`, {size}", "predict", run, *options)
    uneven = np.arange(2000).repeat(5 + np.arange(2000) % 50)
    query = write_table(home / "t.csv", np.arange(2000).repeat(100))
    options = "--support", write_table(home / "s.csv", uneven), "--query", query
    title = "`predict`, 200,000 rows, 50 sizes of support"
    measure(title, "predict", run, *options, "--out", home / "out.csv")
    measure("`report`, three runs", "report", *home.glob("t2*"), "--out", home / "out.html")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DISTMETA_CACHE"] = f"{folder}/cache"
        images(Path(folder))
        tables(Path(folder))
