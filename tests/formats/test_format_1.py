"""A run directory and an export of format 1, which every later version must open. Never edit them.

They were written by:

  distmeta train sinusoid_maml --workdir run -p STEPS=200 -p EVAL_EVERY=None \
    -p CHECKPOINT_EVERY=None -p EVAL_EPISODES=20 -p 'MLP.hidden=(8,)'
  distmeta train folder_protonet --data photos --workdir other -p STEPS=20 -p FILTERS=4 \
    -p IMAGE_SIZE=16 -p SHOTS=1 -p EVAL_EPISODES=10
  distmeta export other export
"""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from tests import samples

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
