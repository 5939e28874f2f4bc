import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from distmeta import cli
from distmeta.config.recipes import shipped
from tests import samples
from tests.samples import overrides

SHORT = overrides(STEPS=6, TASKS=3, LOG_EVERY=2, EVAL_EVERY=3, EVAL_EPISODES=4)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    assert cli.run(["train", "sinusoid_maml", "--workdir", str(workdir), *SHORT]) == 0
    return workdir


@pytest.mark.slow
def test_the_saved_config_repeats_the_run(command, finished, tmp_path):
    assert command("train", finished / "config.gin", "--workdir", tmp_path)[0] == 0
    first, second = (samples.result_of(run) | {"train_seconds": 0} for run in (finished, tmp_path))
    assert first == second


def test_the_run_directory_holds_what_the_docs_promise(finished):
    assert samples.result_of(finished).keys() >= {
        *("step", "split", "episodes", "protocol", "metrics", "baselines"),
        *("train_seconds", "params_sha256"),
    }
    assert samples.logged(finished)[0].keys() >= {"loss", "mse", "grad_norm", "tasks_per_second"}
    assert samples.saved_steps(finished) == [3, 6]
    assert (finished / "adaptation.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((finished / "attempts.jsonl").read_text()).keys() >= {
        *("versions", "commit", "topology", "data")
    }


def test_eval_repeats_the_result_takes_overrides_and_writes_nothing(command, finished):
    before = samples.contents(finished)
    assert json.loads(command("eval", finished, "--json")[1]) == samples.result_of(finished)
    options = "--split", "val", "--episodes", 9, *overrides(INNER_STEPS=2, SHOTS=20)
    result = json.loads(command("eval", finished, "--json", *options)[1])
    assert (result["split"], result["episodes"], len(result["by_inner_step"]["mse"])) == (
        "val",
        9,
        3,
    )
    assert samples.contents(finished) == before


@pytest.mark.slow
def test_eval_refuses_other_weights_and_another_class_split(command, omniglot_path, tmp_path):
    data = shutil.copytree(omniglot_path, tmp_path / "data", ignore=lambda *_: ["splits"])
    options = (
        "--data",
        data,
        *SHORT,
        *overrides(WAYS=2, FILTERS=2, IMAGE_SIZE=4, POOL="stride", STEPS=1),
    )
    assert command("train", "omniglot_maml", "--workdir", tmp_path / "run", *options)[0] == 0
    assert samples.result_of(tmp_path / "run")["class_split"] == "seed 0, 1028:172:423"
    for override, message in (
        ("DATA_SEED=1", "may have been trained on"),
        ("omniglot.shares=(1, 1, 1)", "may have been trained on"),
        ("SHIFT=1", "only affects training"),
        ("FILTERS=3", "not fit"),
        ("SEED=3", "only affects training"),
    ):
        status, _, err = command("eval", tmp_path / "run", "-p", override)
        assert (status, message in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "SHOT=3"], "Did you mean SHOTS?"),
        (["-p", "WAYS=3"], "macro WAYS is set, but nothing in the recipe uses it"),
        (["-p", "InnerLoop.iner_rate=1"], "iner_rate"),
        (["-p", "mammal.inner_rate=1"], "mammal"),
        (["-p", "MODEL=@Conv5()"], "Conv5"),
        (["-p", "trian/InnerLoop.rate=1"], "the scope 'trian'"),
        (["-p", "optax.sgd.momentum=0.9"], "refers to @optax.sgd"),
        (["-p", "STEPS='ten'"], "STEPS must be a whole number"),
        (["-p", "STEPS=1e3"], "STEPS must be a whole number"),
        (["-p", "TASKS=0"], "TASKS must be a whole number from 1"),
        (["-p", "TASKS=10000000"], "from 1 to 1,048,576"),
        (["-p", "QUERIES=1000000"], "from 1 to 10,000"),
        (["-p", "INNER_STEPS=1000000000"], "from 0 to 1,000,000"),
        (["-p", "MLP.hidden=[3000000, 3000000]"], "Make the model smaller"),
        (["-p", "SHOTS=True"], "SHOTS must be a whole number"),
        (["-p", "TRANSDUCTIVE='no'"], "TRANSDUCTIVE must be True or False"),
        (["-p", "TRANSDUCTIVE=true"], "Did you mean -p 'TRANSDUCTIVE=True'?"),
        (["-p", "InnerLoop.mode=reverse"], """Did you mean -p 'InnerLoop.mode="reverse"'?"""),
        (["-p", "InnerLoop.mode='revers'"], "must be 'mixed' or 'reverse'"),
        (["-p", "OUTER_RATE='fast'"], "OUTER_RATE must be"),
        (["-p", "MLP.hidden=[40, 'x']"], "MLP.hidden must be a list"),
        (["-p", "MLP.hidden=[40, 0]"], "MLP.hidden must be a list"),
        (["-p", "MLP.hidden=[40,"], "MLP.hidden"),
        (["-p", "Experiment.optimizer=@optax.adam"], "Experiment.optimizer must be"),
        (["-p", "Experiment.optimizer=@optax.sgd()"], "learning_rate"),
        (["-p", "Experiment.optimizer=@optax.lbfgs()"], "from the gradient and the weights alone"),
        (["-p", "OUTER_RATE=-0.1"], "OUTER_RATE must be a number from 0 up"),
        (["-p", "MODEL=@MLP"], "by adding ()"),
        (["--workdir", ""], "is empty"),
        (["-p", "STEPS=%STPS"], "STPS is used but never set"),
        (["-p", "STEPS=%STEPS"], "in terms of itself"),
        (["-p", "STEPS"], "takes NAME=VALUE"),
        (["-p", "DEVICES_PER_TASK=3"], "does not divide"),
        (["-p", "OUTPUTS=2"], "do not fit the targets, float32[5, 1]"),
        (["--data", "somewhere"], "takes no --data"),
        (["--coordinator", "127.0.0.1:1"], "go together"),
        (["-p", "SHOTS=6", "-p", "optax.adam.b1=0.5"], "SHOTS: was 5, now 6"),
        (["-p", "optax.adam.b1=0.5"], "optax.adam.b1: was 0.9, now 0.5"),
        (["-p", "STEPS=5"], "at step 6 already"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_harms_nothing(
    command, finished, arguments, message
):
    before = samples.contents(finished)
    status, out, err = command("train", "sinusoid_maml", "--workdir", finished, *SHORT, *arguments)
    assert (status, out, err.count("distmeta: error:")) == (2, "", 1)
    assert message in err
    assert samples.contents(finished) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "/no/such/folder"], "/no/such/folder does not exist"),
        (["-p", "WAYS=6"], "WAYS is 6"),
        (["-p", "SHOTS=6"], "SHOTS + QUERIES is 6 + 3"),
        (["-p", "POOL='mean'"], "POOL must be 'max' or 'stride'"),
        (["omniglot_mamal"], "Did you mean omniglot_maml?"),
    ],
)
def test_a_mistake_in_a_new_run_creates_nothing(
    command, omniglot_path, tmp_path, arguments, message
):
    options = "--workdir", tmp_path / "run", "--data", omniglot_path
    status, _, err = command("train", *options, "omniglot_maml", *arguments)
    assert (status, message in err, list(tmp_path.iterdir())) == (2, True, [])


def test_a_dry_run_prints_the_config_and_writes_nothing(command, tmp_path):
    status, out, _ = command("train", "sinusoid_maml", "--workdir", tmp_path / "run", "--dry-run")
    assert (status, "TASKS = 25" in out, list(tmp_path.iterdir())) == (0, True, [])


@pytest.mark.slow
def test_a_users_recipe_can_include_import_scope_and_displace(command, tmp_path):
    (tmp_path / "my_actions.py").write_text(
        "import gin, pathlib\n"
        "@gin.configurable\n"
        "def touch(step, meta, folder: str):\n"
        "    pathlib.Path(folder, f'seen-{step}').touch()\n"
    )
    recipe = f"""
import my_actions
include "sinusoid_maml.gin"
touch.folder = {str(tmp_path)!r}  # é
Action.function = @touch
Action.every = @listed/Every()
listed/Every.at = [5]
Experiment.actions = [@Action()]
Experiment.optimizer = @chain()
chain.transformations = [@optax.clip_by_global_norm(), @optax.sgd()]
optax.clip_by_global_norm.max_norm = 1
optax.sgd.learning_rate = 0.01
"""
    path, run = tmp_path / "mine.gin", tmp_path / "run"
    path.write_text(recipe, encoding="utf-8-sig", newline="\r\n")
    assert command("train", path, "--workdir", run, *SHORT)[0] == 0
    assert [p.name for p in tmp_path.glob("seen-*")] == ["seen-5"]
    config = (run / "config.gin").read_text()
    assert f"# Import from: {tmp_path}\n" in config
    subprocess.run([sys.executable, "-m", "distmeta", "eval", run], check=True)
    assert ("touch.folder" in config, "adam" in config) == (True, False)

    for line, message in (("STEPZ = 1", "STEPZ"), ("touch.folder = 3", "must be a string")):
        path.write_text(recipe + line, encoding="utf-8")
        status, _, err = command("train", path, "--workdir", run, *SHORT)
        assert (status, message in err) == (2, True)


def test_recipes_are_listed_without_loading_jax():
    command = [sys.executable, "-X", "importtime", "-m", "distmeta", "recipes"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [line.split()[0] for line in listing.stdout.splitlines()] == list(shipped())
    assert " jax\n" not in listing.stderr


def test_each_core_becomes_a_device_unless_there_are_fewer_tasks(tmp_path):
    command = [sys.executable, "-m", "distmeta", "train", "sinusoid_maml", "--dry-run"]
    command += ["--workdir", tmp_path, "-p", "TASKS=2"]
    output = subprocess.check_output(command, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert f"hosts x devices = 1 x {min(2, len(os.sched_getaffinity(0)))} " in output


def test_sigterm_stops_the_preparation_of_data(command, folder_path, tmp_path, monkeypatch):
    def signalling(image, decoding):
        os.kill(os.getpid(), signal.SIGTERM)
        decoded.append(image)

    decoded = []
    monkeypatch.setenv("DISTMETA_CACHE", str(tmp_path))
    monkeypatch.setattr("distmeta.data.images.decoding.prepared", signalling)
    options = "--data", folder_path, "--workdir", tmp_path / "run", "-p", "SHOTS=1"
    status, _, err = command("train", "folder_protonet", *options)
    assert (status, "while preparing" in err, decoded) == (42, True, [])
    assert not list(tmp_path.glob("images/folder*/*"))


def test_a_full_disk_is_one_message(command, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    status, _, err = command("train", "sinusoid_maml", "--workdir", tmp_path, *SHORT)
    assert (status, "the disk is full" in err, "Traceback" in err) == (1, True, False)
