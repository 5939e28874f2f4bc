"""The TPU launcher against a stand-in for gcloud that runs the workers' commands here."""

import json
import shlex
import subprocess
import sys

import pytest

from tests import samples
from tests.launch.conftest import ROOT
from tools.fault_drill import running, wait_for

pytestmark = pytest.mark.slow

LAUNCHER = [sys.executable, "-P", "-m", "launch.tpu"]
POD = ["pod", "--zone=nowhere-a", "--project=none"]
AWKWARD = """it's "$HOME" `id` $(id) \\ ; é"""

MODULE = """
import pathlib, time, gin

@gin.configurable
def pause(step, meta, folder, note):
    pathlib.Path(folder, "note").write_text(note, encoding="utf-8")
    while step == 6 and not pathlib.Path(folder, "go").exists():
        pathlib.Path(folder, "paused").touch()
        time.sleep(0.1)
    assert note != "crash"
"""
RECIPE = """
import mine
include "sinusoid_maml.gin"
STEPS = 8
EVAL_EVERY = 4
LOG_EVERY = 2
EVAL_EPISODES = 5
Experiment.actions = [@Action()]
Action.function = @pause
Action.every = 6
"""


@pytest.fixture
def cloud(tmp_path, monkeypatch, put_on_path):
    """The stand-in's folder. The current directory holds a user's project."""
    cloud = tmp_path / "cloud"
    cloud.mkdir()
    put_on_path("gcloud", f'exec {sys.executable} {ROOT}/tests/launch/stand_in_gcloud.py "$@"')
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")
    for name, text in {"mine.py": MODULE, "my recipe.gin": RECIPE, ".env": "secret"}.items():
        (tmp_path / "my project" / name).write_text(text)
    monkeypatch.setenv("CLOUD", str(cloud))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("DISTMETA_VENV", raising=False)
    yield cloud
    gcloud("delete")


def gcloud(verb, *options):
    subprocess.run(["gcloud", "compute", "tpus", "queued-resources", verb, "pod", *options])


def run_command(cloud, *options, note="plain"):
    fixed = ["--accelerator=v5e-2", "--shared-disk", "--poll-seconds=0.3"]
    train = ["my recipe.gin", f"--workdir={cloud}/run", "-p", f"pause.folder={str(cloud)!r}"]
    return [*LAUNCHER, "run", *POD, *fixed, *options, "--", *train, "-p", f"pause.note={note!r}"]


def finish(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def verbs(cloud):
    """The calls that cost or save money, and the starts of the job."""
    calls = map(json.loads, (cloud / "calls").read_text().splitlines())
    names = ["start" if "worker.sh start" in " ".join(call) else call[0] for call in calls]
    return [name for name in names if name in ("create", "start", "delete")]


def test_a_job_outlives_its_launcher_and_a_preemption_and_the_tpu_is_deleted(cloud):
    command, log = run_command(cloud, "--spot", "--retries=0", note=AWKWARD), cloud / "log"
    with running([command], log) as launcher:
        wait_for(lambda: (cloud / "paused").exists(), launcher)
        launcher[0].terminate()
        assert launcher[0].wait(60) == 1
    assert "still billed" in log.read_text()
    assert finish([*LAUNCHER, "status", *POD]).stdout == "pod: ACTIVE\n2 workers: running\n"
    assert "step 6/8" in finish([*LAUNCHER, "logs", *POD]).stdout
    assert not list(cloud.rglob(".env"))

    with running([command], log) as launcher:
        wait_for(lambda: "already running" in log.read_text(), launcher)
        (cloud / "refuse-once").touch()
        gcloud("preempt")
        (cloud / "go").touch()
        assert launcher[0].wait(300) == 0, log.read_text()
    assert verbs(cloud) == ["create", "start", "delete", "create", "create", "start", "delete"]
    attempts = map(json.loads, (cloud / "run/attempts.jsonl").read_text().splitlines())
    assert [attempt["from_step"] for attempt in attempts] == [0, 4]
    assert [line["step"] for line in samples.logged(cloud / "run")] == [2, 4, 6, 8]
    assert (cloud / "note").read_text("utf-8") == AWKWARD
    assert (cloud / "installs").read_text().count("constraints.txt --editable .[tpu]") == 4


def test_crashes_are_retried_only_so_often(cloud):
    finished = finish(run_command(cloud, "--retries=1", note="crash"))
    assert (finished.returncode, verbs(cloud)) == (1, ["create", "start", "start", "delete"])
    assert "AssertionError" in finished.stdout


@pytest.mark.parametrize(
    ("states", "message"),
    [("WAITING_FOR_RESOURCES", "No TPU within"), ("FAILED", "out of quota")],
)
def test_a_request_that_comes_to_nothing_is_deleted(cloud, monkeypatch, states, message):
    monkeypatch.setenv("STATES", states)
    finished = finish(run_command(cloud, "--wait-minutes=0.05"))
    assert (finished.returncode, verbs(cloud)) == (1, ["create", "delete"])
    assert message in finished.stderr


def test_a_launcher_that_is_ended_in_the_queue_takes_its_request_back(cloud, monkeypatch):
    monkeypatch.setenv("STATES", "WAITING_FOR_RESOURCES")
    with running([run_command(cloud)], cloud / "log") as launcher:
        wait_for(lambda: "WAITING" in (cloud / "log").read_text(), launcher)
        launcher[0].terminate()
        assert (launcher[0].wait(60), verbs(cloud)) == (1, ["create", "delete"])
    assert "There is no pod" in finish([*LAUNCHER, "delete", *POD]).stderr


def test_somebody_elses_tpu_is_left_alone(cloud):
    gcloud("create", "--labels=team=other")
    for command in (run_command(cloud), [*LAUNCHER, "delete", *POD]):
        assert finish(command).returncode == 2
    assert verbs(cloud) == ["create"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-p", "STEPZ=1"], "Did you mean STEPS"),
        (["-p", "DEVICES_PER_TASK=4"], "does not divide the 2 devices"),
        (["--workdir=here"], "would be lost with the TPU"),
    ],
)
def test_a_mistake_costs_nothing(cloud, options, message):
    finished = finish([*run_command(cloud), *options])
    assert (finished.returncode, message in finished.stderr) == (2, True)
    assert not (cloud / "calls").exists()


def test_a_dry_run_prints_every_command_and_runs_none(cloud, cifar_path):
    options = ["--accelerator=v4-16", "--slices=2", "--spot", "--dry-run"]
    train = [
        "cifar_fs_maml",
        "--workdir=gs://bucket/run",
        f"--data={cifar_path}",
        "-p",
        "QUERIES=1",
    ]
    output = finish([*LAUNCHER, "run", *POD, *options, "--", *train]).stdout
    commands = [shlex.split(line) for line in output.splitlines() if not line.startswith("#")]
    assert {command[4] for command in commands} == {"describe", "create", "scp", "ssh", "delete"}
    wanted = {
        "--runtime-version=tpu-ubuntu2204-base",
        "--node-count=2",
        "--node-prefix=pod",
        "--spot",
    }
    assert wanted < set(commands[1])
    assert "4 tasks as 8 devices" in output
    assert not (cloud / "calls").exists()
