"""A run and its export keep the user's code as it was, and keep it to themselves."""

import shutil
import subprocess
import sys
import types

import polars as pl
import pytest

import distmeta
from distmeta import InputError
from tests import samples
from tests.samples import overrides

pytestmark = pytest.mark.slow

NETS = """
import pathlib

import gin
from flax import linen as nn

GAIN = int(pathlib.Path(__file__).with_name("width.txt").read_text()) if {reads} else 4


@gin.configurable
def squashed(x, factor=1.0):
    import own_parts  # Only once it is traced.

    return factor * own_parts.activation(x)


@gin.configurable
class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="head")(squashed(GAIN * nn.Dense(4)(x)))
"""
RECIPE = 'include "table_r2d2.gin"\nimport own_nets\nMODEL = @Net()\nsquashed.factor = 3.0\n'
SHORT = overrides(TASK_COLUMN="device", TARGET_COLUMN="load", STEPS=2, TASKS=2, EVAL_EPISODES=4)


def run(home, *arguments):
    command = [sys.executable, "-m", "distmeta", *map(str, arguments)]
    return subprocess.run(command, cwd=home, capture_output=True, text=True)


def train(home, table, workdir, *more):
    return run(home, "train", "own.gin", *SHORT, "--data", table, "--workdir", workdir, *more)


def write(home, activation, reads=False):
    (home / "own_nets.py").write_text(NETS.format(reads=reads))
    (home / "own_parts.py").write_text(f"from flax.linen import {activation} as activation\n")
    (home / "own.gin").write_text(RECIPE)


def answers(model, table):
    model = distmeta.load(model) if hasattr(model, "exists") else model
    return model.adapt(table).predict(table)["prediction"].to_list()


@pytest.fixture(scope="module")
def home(tmp_path_factory, table_path):
    """Two runs from one folder, whose code has been edited again since."""
    home = tmp_path_factory.mktemp("home")
    for name in ("relu", "sigmoid"):
        write(home, name)
        assert train(home, table_path, name).returncode == 0
        options = "--support", table_path, "--query", table_path, "--out", f"{name}.csv"
        assert run(home, "predict", name, *options).returncode == 0
    write(home, "softplus")
    return home


def test_runs_and_exports_answer_by_their_own_code_side_by_side(home, table_path, monkeypatch):
    monkeypatch.chdir(home)
    callers = {name: types.ModuleType(name) for name in ("own_nets", "own_parts")}
    for name, module in callers.items():
        monkeypatch.setitem(sys.modules, name, module)
    models = {}
    for name in ("relu", "sigmoid"):
        distmeta.export(home / name, home / f"{name} export")
        models |= {(name, x): distmeta.load(home / x) for x in (name, f"{name} export")}
    expected = {name: pl.read_csv(f"{name}.csv")["prediction"].to_list() for name, _ in models}
    assert expected["relu"] != pytest.approx(expected["sigmoid"], abs=0.1)
    for (name, _), model in models.items():
        assert answers(model, table_path) == pytest.approx(expected[name], abs=1e-3)
    assert {name: sys.modules[name] for name in callers} == callers


def test_eval_and_the_saved_config_use_the_copy(home, tmp_path):
    result = samples.result_of(home / "relu")
    assert f"{result['metrics']['loss']['mean']:.4f}" in run(home, "eval", "relu").stdout
    assert run(home, "train", "relu/config.gin", "--workdir", tmp_path).returncode == 0
    assert samples.result_of(tmp_path)["params_sha256"] == result["params_sha256"]
    assert (tmp_path / "code.zip").read_bytes() == (home / "relu/code.zip").read_bytes()


def test_an_edit_is_refused_on_resume_but_a_comment_is_not(home, table_path, tmp_path):
    workdir = shutil.copytree(home / "relu", tmp_path / "run")
    before = samples.contents(workdir)
    refused = train(home, table_path, workdir)
    assert (refused.returncode, "--continue-from" in refused.stderr) == (2, True)
    assert train(home, table_path, tmp_path / "fixed", "--continue-from", workdir).returncode == 0
    assert samples.contents(workdir) == before

    write(tmp_path, "relu  as activation  # A comment.\n#", reads=True)
    (tmp_path / "width.txt").write_text("4")
    assert train(tmp_path, table_path, workdir, "-p", "STEPS=3").returncode == 0
    assert len(answers(workdir, table_path)) > 1  # The copy finds the file beside the original.
    assert (workdir / "code-of-launch-1.zip").read_bytes() == before[workdir / "code.zip"]
    (tmp_path / "width.txt").write_text("5")
    with pytest.raises(InputError, match="computes something other"):
        distmeta.load(workdir)


@pytest.mark.parametrize("name", ["config.gin", "code/own_parts.py"])
def test_an_exports_digest_covers_its_config_and_code(name, home, tmp_path):
    distmeta.export(home / "relu", tmp_path / "model")
    file = tmp_path / "model" / name
    file.write_text(file.read_text().replace("relu", "tanh").replace("3.0", "2.0"))
    with pytest.raises(InputError, match=f"edited, in {name}"):
        distmeta.load(tmp_path / "model")


def test_the_callers_gin_config_is_left_alone(home, table_path, tmp_path):
    program = f"""
import gin, distmeta

@gin.configurable
def TableNet(width=1): return width

@gin.configurable
def Net(width=1): return width

gin.parse_config("Net.width = 7\\nTableNet.width = 8")
gin.finalize()
before = gin.config_str()
distmeta.export({str(home / "relu")!r}, "model")
distmeta.load("model").adapt({str(table_path)!r}).predict({str(table_path)!r})
print(Net(), TableNet(), gin.config_str() == before, gin.config_is_locked())
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output == "7 8 True True\n"
