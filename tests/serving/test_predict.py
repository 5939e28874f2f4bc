"""From a run to an export, and from either to answers."""

import csv
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import polars as pl
import pytest

import distmeta
from distmeta import InputError, cli
from distmeta.cli import output
from distmeta.serving.answers import by_task
from tests import samples, toys
from tests.samples import overrides

OWN_MODEL = """
import gin
from flax import linen as nn
from own_width import WIDTH

@gin.configurable
class Own(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm()(nn.Dense(WIDTH)(x.reshape(len(x), -1)))
        return nn.Dense(5, name="head")(x)
"""


def train(*arguments):
    assert cli.run(["train", *map(str, arguments)]) == 0


@pytest.fixture(scope="module")
def images_run(tmp_path_factory, folder_path):
    """Transductive, and with a model from the user's own files."""
    home = tmp_path_factory.mktemp("images")
    (home / "own_model.py").write_text(OWN_MODEL)
    (home / "own_width.py").write_text("WIDTH = 16")
    (home / "own.gin").write_text("import own_model\nMODEL = @Own()")
    sizes = overrides(SHOTS=2, QUERIES=2, STEPS=5, EVAL_EPISODES=10, IMAGE_SIZE=8)
    batch = overrides(RUNNING_STATISTICS=False, TRANSDUCTIVE=True)
    options = "--data", folder_path, "--workdir", home / "run"
    train("folder_protonet", home / "own.gin", *sizes, *batch, *options)
    return home / "run"


@pytest.fixture(scope="module")
def table_run(tmp_path_factory, table_path):
    run = tmp_path_factory.mktemp("table")
    settings = overrides(TASK_COLUMN="device", TARGET_COLUMN="load", EVAL_EVERY=None)
    train("table_anil", *settings, *overrides(STEPS=300), "--data", table_path, "--workdir", run)
    return run


@pytest.fixture
def predict(command, tmp_path):
    def predict(model, support, query):
        out = tmp_path / "out" / "answers.csv"
        status, _, err = command(
            "predict", model, "--support", support, "--query", query, "--out", out
        )
        rows = list(csv.DictReader(out.open(encoding="utf-8"))) if status == 0 else None
        return rows, err

    return predict


@pytest.mark.slow
def test_seven_new_classes_with_uneven_shots_get_their_names(images_run, predict, tmp_path):
    support = samples.write_folder(tmp_path / "support", range(20, 27), [0])
    samples.write_folder(support, [22], [1, 2, 3])
    (support / "kind 25").rename(support / "=SUM(1,2)")
    (support / "kind 26").rename(support / "猫")
    query = samples.write_folder(tmp_path / "query", range(20, 27), [8, 9])
    (query / "@broken.jpg").write_text("no image")
    rows, err = predict(images_run, support, query)
    assert rows[0] == {"file": "'@broken.jpg", "label": "", "probability": ""}
    assert "@broken.jpg: not an image" in err
    names = [f"kind {i}" for i in range(20, 25)] + ["'=SUM(1,2)", "猫"]
    assert [row["label"] for row in rows[1:]] == list(np.repeat(names, 2))
    assert all(1 / 7 < float(row["probability"]) <= 1 for row in rows[1:])


def test_an_answer_does_not_depend_on_the_other_queries(images_run):
    rng = np.random.default_rng(0)
    images = rng.integers(120, 130, (300, 8, 8, 3), np.uint8)
    adapted = distmeta.load(images_run).adapt(images[:4], ["a", "b", "c", "a"])
    together = adapted.predict(images)["probability"].to_numpy()
    assert len(set(together)) > 100
    order = rng.permutation(300)
    np.testing.assert_array_equal(adapted.predict(images[order])["probability"], together[order])
    assert adapted.predict(images[277:278])["probability"].item() == together[277]


def test_an_export_answers_as_its_run_in_a_fresh_process(images_run, command, predict, tmp_path):
    support = samples.write_folder(tmp_path / "support", [30, 31, 32], [0])
    query = samples.write_folder(tmp_path / "query", [33, 34])
    predict(images_run, support, query)
    assert command("export", images_run, tmp_path / "first")[0] == 0
    moved = shutil.move(tmp_path / "first", tmp_path / "out" / "model")
    files = {path.relative_to(moved).as_posix(): x for path, x in samples.contents(moved).items()}
    assert sorted(files) == [
        "code/own_model.py", "code/own_width.py", "config.gin", "model.json", "model.safetensors",
    ]  # fmt: skip
    for private in (str(tmp_path.parent), "kind 0"):
        assert private.encode() not in b"".join(files.values())
    options = "--support", support, "--query", query, "--out", "again.csv"
    subprocess.run(
        [sys.executable, "-m", "distmeta", "predict", "model", *options],
        cwd=moved.parent,
        check=True,
    )
    assert (moved.parent / "again.csv").read_bytes() == (moved.parent / "answers.csv").read_bytes()


@pytest.mark.slow
def test_an_export_is_never_overwritten_and_damage_shows(table_run, command, tmp_path):
    out = tmp_path / "model"
    assert [command("export", table_run, out)[0] for _ in range(2)] == [0, 2]
    manifest = (out / "model.json").read_text()
    for old, new, message in (
        ('"format": 1', '"format": 2', "Upgrade"),
        ("heat", "cold", "damaged"),
    ):
        (out / "model.json").write_text(manifest.replace(old, new))
        with pytest.raises(InputError, match=message):
            distmeta.load(out)
    assert command("export", tmp_path, tmp_path / "other")[0] == 2


def test_a_table_is_read_once(command, table_path, tmp_path):
    settings = overrides(TASK_COLUMN="device", TARGET_COLUMN="load")
    options = "--data", table_path, "--workdir", tmp_path, "--dry-run"
    assert command("train", "table_r2d2", *settings, *options)[2].count("Tasks: 18 train") == 1


def new_devices():
    """Each has 6 or 7 rows of support."""
    header, *rows = samples.table_rows(4, seed=1)
    is_early = [int(row[1][-2:]) <= 6 + int(row[0][1]) % 2 for row in rows]
    support = [row for row, early in zip(rows, is_early, strict=True) if early]
    return header, support, [row for row in rows if row not in support]


def test_each_task_of_a_table_is_adapted_and_answered_in_its_units(table_run, predict, tmp_path):
    header, support, query = new_devices()
    known = samples.write_rows(tmp_path / "support.csv", [header, *support])
    asked = [["note", *header[:4]], *([f"-{i}+1", *row[:4]] for i, row in enumerate(query))]
    rows, _ = predict(table_run, known, samples.write_rows(tmp_path / "query.csv", asked))
    assert [list(row.values())[1:5] for row in rows] == [row[:4] for row in query]
    assert (list(rows[0]), rows[0]["note"]) == ([*asked[0], "prediction"], "'-0+1")
    answers = np.array([float(row["prediction"]) for row in rows])
    assert np.abs(answers - [float(row[4]) for row in query]).mean() < 5

    # The same from a German spreadsheet, and for one row with no other task in sight.
    german = [[cell.replace(".", ",") for cell in row] for row in asked]
    assert predict(table_run, known, samples.write_rows(tmp_path / "q.csv", german, ";"))[0] == rows
    own = pl.DataFrame([row for row in support if row[0] == "d3"], header, orient="row")
    last = pl.DataFrame(query[-1:], header, orient="row")
    assert distmeta.load(table_run).adapt(own).predict(last)["prediction"].item() == answers[-1]


def test_what_cannot_be_answered_is_explained(table_run, command, predict, tmp_path):
    header, support, query = new_devices()
    known = samples.write_rows(tmp_path / "support.csv", [header, *support[:6]])
    for rows, message in (
        ([header, *query], "no support rows: d1, d2, d3"),
        ([row[:2] for row in (header, *query)], "no column 'heat', 'age'"),
        ([header], "no rows"),
    ):
        assert message in predict(table_run, known, samples.write_rows(tmp_path / "q.csv", rows))[1]
    options = "--query", tmp_path / "q.csv", "--out", known
    for support in (known, tmp_path):
        assert "would overwrite" in command("predict", table_run, "--support", support, *options)[2]


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["r2d2", "maml"])
def test_a_table_of_classes_gets_names(learner, table_path, tmp_path):
    frame = pl.read_csv(table_path)
    frame = frame.with_columns(load=pl.format("level {}", pl.col("heat").round().clip(-1, 1) + 1))
    frame.write_csv(tmp_path / "classes.csv")
    settings = overrides(TASK_COLUMN="device", TARGET_COLUMN="load", EVAL_EVERY=None, SHOTS=3)
    options = "--data", tmp_path / "classes.csv", "--workdir", tmp_path / "run"
    train(f"table_{learner}", *settings, *overrides(STEPS=150, TASKS=4, EVAL_EPISODES=50), *options)
    result = samples.result_of(tmp_path / "run")
    assert result["metrics"]["loss"]["mean"] < 1
    assert result["baselines"]["pooled"]["accuracy"]["mean"] > 0.85
    answers = distmeta.load(tmp_path / "run").adapt(frame.group_by("device").head(3)).predict(frame)
    assert (answers["prediction"] == answers["load"]).mean() > 0.75


def test_a_fixed_head_takes_fewer_classes_but_not_more(tmp_path):
    x, y = np.eye(15).repeat(4, 0), np.arange(15).repeat(4)
    data = distmeta.from_arrays(x, y, distmeta.Sampling(3, 1, 1))
    learner = distmeta.maml(distmeta.MLP(3, []), distmeta.InnerLoop(rate=50.0))
    distmeta.meta_train(toys.experiment(learner=learner, data=data), tmp_path / "run")
    distmeta.export(tmp_path / "run", tmp_path / "model")
    assert json.loads((tmp_path / "model/model.json").read_text())["format"] == 1
    with pytest.raises(InputError, match="trained from Python"):
        distmeta.load(tmp_path / "model")
    model = distmeta.load(tmp_path / "model", learner)
    assert model.adapt(x[:8], y[:8] + 10).predict(x[[4, 0]])["label"].to_list() == ["11", "10"]
    with pytest.raises(InputError, match="fixed at 3"):
        model.adapt(x[:16], y[:16])

    # In an .npz file, each task has classes of its own.
    np.savez(tmp_path / "support.npz", x=x[:16], y=y[:16], task=y[:16] // 2)
    np.savez(tmp_path / "query.npz", x=x[[12, 0, 8]], task=[1, 0, 1])
    answers = model.adapt(tmp_path / "support.npz").predict(tmp_path / "query.npz")
    assert answers["label"].to_list() == ["3", "0", "2"]


def test_a_querys_columns_may_have_any_name_and_its_tasks_any_case(table_run, predict, tmp_path):
    header, support, query = new_devices()
    known = samples.write_rows(tmp_path / "support.csv", [header, *support])
    expected = predict(table_run, known, samples.write_rows(tmp_path / "q.csv", [header, *query]))[
        0
    ]
    names = [*map(str.upper, header), "prediction", "*", "^d.*$"]
    asked = [names, *([row[0].upper(), *row[1:], "a", "b", "c"] for row in query)]
    rows = predict(table_run, known, samples.write_rows(tmp_path / "q.csv", asked))[0]
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in expected]
    assert [rows[0][name] for name in ("query_prediction", "*", "^d.*$")] == ["a", "b", "c"]


@pytest.mark.slow
def test_no_file_is_replaced_but_earlier_answers_that_nothing_reads(command, table_path, tmp_path):
    data = tmp_path / ("a long name " * 9) / "loads.csv"
    data.parent.mkdir()
    data.write_text(table_path.read_text().replace(",load\n", ",prediction\n"))
    settings = overrides(TASK_COLUMN="device", TARGET_COLUMN="prediction", STEPS=1, EVAL_EPISODES=2)
    train("table_r2d2", *settings, "--data", data, "--workdir", tmp_path / "run")
    distmeta.export(tmp_path / "run", tmp_path / "export")
    support, notes = shutil.copy(data, tmp_path / "support.csv"), tmp_path / "notes.csv"
    notes.write_text("id,prediction\n1,2\n")
    # As if the run had been trained on earlier answers, which may otherwise be replaced.
    (receipt := output.receipt(data.read_bytes())).parent.mkdir(parents=True, exist_ok=True)
    receipt.touch()
    for model in ("run", "export"):
        options = tmp_path / model, "--support", support, "--query", table_path, "--out"
        assert command("predict", *options, tmp_path / "answers.csv")[0] == 0
        before = samples.contents(tmp_path)
        assert [command("predict", *options, out)[0] for out in (data, support, notes)] == [2] * 3
        assert samples.contents(tmp_path) == before
    with (tmp_path / "answers.csv").open("a") as file:
        file.write("a correction")
    assert command("predict", *options, tmp_path / "answers.csv")[0] == 2
    (tmp_path / "notes.html").write_text("mine")
    assert command("report", tmp_path / "run", "--out", tmp_path / "notes.html")[0] == 2


@pytest.mark.parametrize("method", ["r2d2", "maml", "own loss"])
def test_tasks_of_any_size_are_answered_as_each_would_be_alone(method):
    def own(outputs, y):  # Padding would change its mean.
        return ((outputs - y) ** 2).mean()

    network = distmeta.Network(
        distmeta.MLP(1, (8,)), loss=own if method == "own loss" else None, task_offset=True
    )
    learner = (
        distmeta.r2d2(network)
        if method == "r2d2"
        else distmeta.maml(network, distmeta.InnerLoop(0.1, 2))
    )
    rng, task_of = np.random.default_rng(0), np.arange(3).repeat([2, 16, 19])
    x, y = (np.float32(rng.normal(size=(len(task_of), n))) for n in (3, 1))
    meta = learner.init(jax.random.key(0), distmeta.Episode(x, y, x, y))
    meta = jax.tree.map(lambda w: w + np.float32(0.1 * rng.normal(size=w.shape)), meta)
    names = pl.Series(task_of).cast(pl.String)
    found = by_task(learner, meta, x, y, None, names)(-x, names)
    assert learner.prediction.ignores_padding == (method != "own loss")
    for rows in (task_of == task for task in range(3)):
        expected = learner.predict(learner.adapt(meta, x[rows], y[rows]), -x[rows])
        np.testing.assert_allclose(found[rows], expected, atol=1e-4)
