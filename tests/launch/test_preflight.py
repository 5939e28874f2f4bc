"""What the TPU launcher refuses before it requests anything."""

import ast
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from launch.tpu.__main__ import main
from launch.tpu.check import Places
from tests.launch.conftest import LAUNCHER, POD, ROOT, finish
from tests.samples import overrides

slow = pytest.mark.slow


def command_for(tmp_path, options, job):
    workdir = f"--workdir={tmp_path}/run"
    return ["run", *POD, "--accelerator=v5e-2", "--shared-disk", *options, "--", workdir, *job]


@pytest.fixture
def refusal(service, tmp_path):
    def launch(options, job):
        finished = finish([*LAUNCHER, *command_for(tmp_path, options, job)])
        assert (finished.returncode, service.events) == (2, []), finished.stderr
        return finished.stderr

    return launch


@slow
def test_a_model_that_fits_no_chip_is_refused(refusal):
    job = ["sinusoid_maml", "-p", "MLP.hidden=(65536, 65536, 65536)", "-p", "TASKS=64"]
    assert "Raise DEVICES_PER_TASK" in refusal(["--accelerator=v5e-64"], job)


@slow
def test_an_import_that_only_this_machine_finds_is_refused(refusal, tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").touch()
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{tmp_path}")
    errors = refusal([], ["sinusoid_maml", "-p", "import elsewhere"])
    assert ("elsewhere" in errors, "--requirements" in errors) == (True, True)


@slow
def test_a_local_path_is_refused_in_a_binding_and_in_code(refusal, table_path, tmp_path):
    errors = refusal([], ["table_maml", "-p", f"DATA_PATH={str(table_path)!r}"])
    assert f"uses {table_path}, which the workers will not have" in errors
    np.save(scales := tmp_path / "scales.npy", np.ones(3))
    Path("mine.py").write_text(f"import numpy\nnumpy.load({str(scales)!r})")
    assert f"uses {scales}," in refusal([], ["sinusoid_maml", "-p", "import mine"])


def test_bindings_name_files_as_their_user_sees_them(tmp_path, monkeypatch):
    for name in ("project/notes.txt", "project/a.csv", "project/max", "work/a.csv", "home/b.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path / "work")
    places = Places([], f"{tmp_path}/project", f"{tmp_path}/home")
    values = ["notes.txt", "a.csv", "max", "~/b.csv", f"{tmp_path}/home/*.csv", "new/out.png", 3]
    names = ["project/notes.txt", "home/b.csv", "home/b.csv"]
    assert list(places.named(values)) == [f"{tmp_path}/{name}" for name in names]


@slow
def test_a_misspelt_bucket_or_a_local_package_is_refused(refusal, store, tmp_path):
    assert "no bucket rnus" in refusal([], ["sinusoid_maml", "--workdir=gs://rnus/a"])
    Path("more.txt").write_text(f"einops  # not /root\n-e {tmp_path}")
    assert f"uses {tmp_path}," in refusal(["--requirements=more.txt"], ["sinusoid_maml"])


@slow
def test_idle_chips_are_refused_with_the_settings_that_fill_them(refusal):
    errors = refusal(["--accelerator=v5e-64"], ["sinusoid_maml", "-p", "TASKS=8"])
    assert re.search("88% of the 64 chips.*-p TASKS=64 or -p DEVICES_PER_TASK=8", errors)


@slow
def test_a_directory_with_another_run_is_refused(refusal, command, tmp_path):
    job = ["sinusoid_maml", *overrides(STEPS=2, EVAL_EPISODES=2)]
    assert command("train", *job, "--workdir", tmp_path / "run")[0] == 0
    assert "SHOTS: was 5, now 6" in refusal([], [*job, "-p", "SHOTS=6"])


@slow
@pytest.mark.parametrize(
    ("binding", "message"),
    [("STEPZ=1", "Did you mean STEPS"), ("DEVICES_PER_TASK=4", "does not divide the 2 devices")],
)
def test_a_mistake_in_the_recipe_is_named(refusal, binding, message):
    assert message in refusal(["--slices=2"], ["sinusoid_maml", "-p", binding])


@slow
def test_a_zone_without_such_chips_is_named(refusal):
    assert 'not found in zone "us-west4-a"' in refusal(["--accelerator=v4-8"], ["sinusoid_maml"])


@pytest.mark.parametrize(
    ("options", "job", "message"),
    [
        ([], ["--workdir=here"], "would be lost with the TPU"),
        ([], ["--continue-from=there"], "--continue-from is there"),
        (["--accelerator=v5e-256", "--slices=2"], [], "Raise --chip-hours to 171"),
        (["--create-flag=--labels=a=b"], [], "would replace the launcher's own"),
        (["--create-flag=--node-count=4"], [], "would replace the launcher's own"),
        (["--retries=-1"], [], "0 or more"),
        (["--accelerator=v5e-64"], ["--data=large"], "pass --data gs://"),
    ],
)
def test_a_mistake_in_the_options_is_named(service, tmp_path, capsys, options, job, message):
    with Path("large").open("wb") as file:
        file.truncate(10**8)
    status = main(command_for(tmp_path, options, ["sinusoid_maml", *job]))
    assert (status, message in capsys.readouterr().err, service.events) == (2, True, [])


@slow
def test_a_dry_run_prints_the_figures_and_every_command(service, tmp_path, cifar_path):
    options = ["--accelerator=v4-16", "--slices=2", "--spot", "--dry-run", "--allow-idle"]
    job = ["cifar_fs_maml", f"--data={cifar_path}", *overrides(QUERIES=1, INNER_STEPS=1)]
    output = finish([*LAUNCHER, *command_for(tmp_path, options, job)]).stdout
    commands = [shlex.split(line) for line in output.splitlines() if not line.startswith("#")]
    verbs = {words[words.index("tpus") + 2] for words in commands}
    assert verbs == {"describe", "create", "list", "scp", "ssh", "delete"}
    assert {"--runtime-version=tpu-ubuntu2204-base", "--node-count=2"} < {*commands[1]}
    assert {"--spot", "--provisioning-model=spot"} < {*commands[1]}
    assert re.search(r"4 tasks as 16 devices.*memory +0\.\d+ GB.*idle +75%", output, re.DOTALL)
    assert ("of a limit of 100" in output, service.events) == (True, [])


@pytest.mark.parametrize("name", ["protocol", "worker"])
def test_what_workers_run_needs_only_their_images_python(name):
    tree = ast.parse((ROOT / f"launch/tpu/{name}.py").read_text(), feature_version=(3, 10))
    imported = {x.module for x in ast.walk(tree) if isinstance(x, ast.ImportFrom)}
    imported |= {x.names[0].name for x in ast.walk(tree) if isinstance(x, ast.Import)}
    assert imported - sys.stdlib_module_names <= {"launch.tpu.protocol"}
