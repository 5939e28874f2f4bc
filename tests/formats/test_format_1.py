"""Run directories and exports of format 1, which every later version must open. Never edit them.

Version 0.1.0 wrote them: those in folders of their own from `inputs.py`, and the other two by

  distmeta train sinusoid_maml --workdir run -p STEPS=200 -p EVAL_EVERY=None \
    -p CHECKPOINT_EVERY=None -p EVAL_EPISODES=20 -p 'MLP.hidden=(8,)'
  distmeta train folder_protonet --data photos --workdir other -p STEPS=20 -p FILTERS=4 \
    -p IMAGE_SIZE=16 -p SHOTS=1 -p EVAL_EPISODES=10
  distmeta export other export
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import distmeta
from tests import samples
from tests.formats import inputs

FOLDER = Path(__file__).with_name("1")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FOLDER / "run", tmp_path / "run")


def test_the_checkpoint_scores_what_it_did(command, run):
    status, out, _ = command("eval", run, "--json")
    found, recorded = json.loads(out), samples.result_of(run)
    assert (status, found["params_sha256"]) == (0, recorded["params_sha256"])
    assert found["metrics"]["mse"] == pytest.approx(recorded["metrics"]["mse"], rel=1e-4)


def test_the_run_goes_on_with_its_optimizers_state(command, run):
    before = samples.last_state(run)
    assert command("train", run / "config.gin", "--workdir", run, "-p", "STEPS=201")[0] == 0
    after = samples.last_state(run)
    assert [line["step"] for line in samples.logged(run)] == [200, 201]
    assert {int(x) for name, x in after.items() if name.endswith("count")} == {201}
    for name in (name for name in before if ".nu." in name):
        assert (after[name] >= 0.998 * before[name]).all()
        assert before[name].any()


def test_the_export_answers_as_it_did(command, tmp_path):
    support = samples.write_folder(tmp_path / "support", [20, 21, 22], [0])
    query = samples.write_folder(tmp_path / "query", [20, 21, 22], [1])
    options = "--support", support, "--query", query, "--out", tmp_path / "out.csv"
    assert command("predict", FOLDER / "export", *options)[0] == 0
    answers = pl.read_csv(tmp_path / "out.csv")
    assert answers["label"].to_list() == ["kind 20", "kind 21", "kind 20"]
    assert answers["probability"].to_list() == pytest.approx([0.337133, 0.341247, 0.344475], 1e-5)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    inputs.write(here := tmp_path_factory.mktemp("files"))
    return here


@pytest.mark.slow
@pytest.mark.parametrize("kind", inputs.QUESTIONS)
def test_each_kind_of_model_answers_as_it_did(kind, files, command, tmp_path):
    support, query = (files / name for name in inputs.QUESTIONS[kind])
    expected, models = pl.read_csv(FOLDER / kind / "answers.csv"), [FOLDER / kind / "export"]
    if (FOLDER / kind / "run").exists():
        distmeta.export(FOLDER / kind / "run", tmp_path / "again")
        models += [FOLDER / kind / "run", tmp_path / "again"]
    for model in models:
        options = "--support", support, "--query", query, "--out", tmp_path / "out.csv"
        assert command("predict", model, *options)[0] == 0
        assert_frame_equal(pl.read_csv(tmp_path / "out.csv"), expected, rel_tol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(inputs.COMMANDS.keys() - {"own"}))
def test_each_kind_of_run_scores_as_it_did_and_resumes(kind, files, command, tmp_path, monkeypatch):
    monkeypatch.chdir(files)
    run = shutil.copytree(FOLDER / kind / "run", tmp_path / "run")
    recorded, found = samples.result_of(run), json.loads(command("eval", run, "--json")[1])
    for name, point in recorded["metrics"].items():
        assert found["metrics"][name]["mean"] == pytest.approx(point["mean"], rel=1e-3, abs=1e-5)
    # The rule's recipe has changed, so this takes the changelog's step.
    again = ["train", run / "config.gin"] if kind == "rule" else inputs.COMMANDS[kind]
    status, _, err = command(*again, "--workdir", run, "-p", "STEPS=7")
    assert (status, "Resuming from step 6" in err) == (0, True), err
    assert command("train", run / "config.gin", "--workdir", run)[0] == 0
    assert (samples.result_of(run)["last_step"], samples.result_of(run)["forecast"]) == (7, None)


@pytest.mark.slow
def test_a_run_from_python_resumes_but_not_on_another_model(tmp_path):
    run = shutil.copytree(FOLDER / "python/run", tmp_path / "run")
    experiment = inputs.from_python(steps=7)
    learner = dataclasses.replace(experiment.learner, evaluate=lambda *_: {"loss": np.float32(9)})
    with pytest.raises(distmeta.InputError, match="validation loss"):
        distmeta.meta_train(dataclasses.replace(experiment, learner=learner), run)
    assert distmeta.meta_train(experiment, run).result["last_step"] == 7


def test_the_other_kinds_of_export_hold_their_runs_weights():
    run, export = (FOLDER / "matrix" / name for name in ("run", "export"))
    table = samples.last_state(run)["meta.params.features.table"]
    np.testing.assert_array_equal(distmeta.load(export).features(), table)
    optimizers = (distmeta.load_optimizer(FOLDER / "optimizer" / x) for x in ("run", "export"))
    assert len({optimizer.sha256 for optimizer in optimizers}) == 1
    x = np.eye(6, dtype=np.float32)
    features = (distmeta.load(FOLDER / "rule" / name).fit(x)(x) for name in ("run", "export"))
    np.testing.assert_array_equal(*features)
