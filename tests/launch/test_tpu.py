"""The TPU launcher against a stand-in for gcloud that runs the workers' commands here."""

import json
import os
from pathlib import Path

import pytest

from launch.tpu import gcloud
from launch.tpu.protocol import FINAL_SECONDS, STOP_SECONDS
from tests import samples
from tests.launch.conftest import LAUNCHER, POD, finish
from tools.clusters.local_worker import put_forward
from tools.clusters.tpu_service import Refusal
from tools.fault_drill import running, wait_for

pytestmark = pytest.mark.slow

AWKWARD = """it's "$HOME" `id` $(id) \\ ; é"""

MODULE = """
import os, pathlib, time, gin

@gin.configurable
def pause(step, meta, folder, note):
    pathlib.Path(folder, "note").write_text(note, encoding="utf-8")
    while step == 6 and not pathlib.Path(folder, "go").exists():
        pathlib.Path(folder, "paused").touch()
        time.sleep(0.1)
    if note == "crash":  # Once before any checkpoint, and from then on after the first.
        is_first = not (crashed := pathlib.Path(folder, "crashed")).exists()
        crashed.touch()
        if is_first:
            os._exit(0)
        assert step == 0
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
def cloud(service):
    """A folder that the workers share."""
    for name, text in {"mine.py": MODULE, "my recipe.gin": RECIPE, ".env": "secret"}.items():
        Path(name).write_text(text)
    return Path(os.environ["CLOUD"])


def run_command(cloud, *options, note="plain"):
    fixed = ["--accelerator=v5e-2", "--shared-disk", f"--on-workers={cloud}"]
    train = ["my recipe.gin", f"--workdir={cloud}/run", "-p", f"pause.folder={str(cloud)!r}"]
    return [*LAUNCHER, "run", *POD, *fixed, *options, "--", *train, "-p", f"pause.note={note!r}"]


def started_from(cloud):
    lines = (cloud / "run/attempts.jsonl").read_text().splitlines()
    return [json.loads(line)["from_step"] for line in lines]


def test_a_job_outlives_its_launcher_a_reboot_and_a_preemption(cloud, service, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", "an agent that lacks the key")
    Path("more.txt").write_text("einops")
    Path("boot.sh").write_text(f'echo "it\'s up" >>{cloud}/boots')
    options = "--spot", "--retries=0", "--requirements=more.txt", "--startup-script=boot.sh"
    command, log = run_command(cloud, *options, note=AWKWARD), cloud / "log"
    with running([command], log) as launcher:
        wait_for((cloud / "paused").exists, launcher)
        launcher[0].terminate()
        assert launcher[0].wait(60) == 1
    assert "still billed" in log.read_text()
    assert "pod: ACTIVE\n2 workers: train, running\n" in finish([*LAUNCHER, "status", *POD]).stdout
    assert "step 6/8" in finish([*LAUNCHER, "logs", *POD]).stdout
    assert not list(cloud.rglob(".env"))
    Path("mine.py").write_text(f"{MODULE}EDITED = True")
    assert "other arguments, code or data" in finish(command).stderr
    Path("mine.py").write_text(MODULE)
    Path("unrelated.py").write_text("pass")

    with running([command], log) as launcher:
        wait_for(lambda: "already running" in log.read_text(), launcher)
        (cloud / "paused").unlink()
        service.workers[0].reboot()
        wait_for(lambda: len(started_from(cloud)) == 2 and (cloud / "paused").exists(), launcher)
        service.preempt()
        wait_for(lambda: service.state != "ACTIVE", launcher)
        (cloud / "go").touch()
        assert launcher[0].wait(300) == 0, log.read_text()
    assert (service.events, started_from(cloud)) == (["create", "delete"] * 2, [0, 4, 4])
    assert [line["step"] for line in samples.logged(cloud / "run")] == [2, 4, 6, 8]
    assert (cloud / "note").read_text("utf-8") == AWKWARD
    assert (cloud / "boots").read_text() == "it's up\n" * 5
    assert (cloud / "installs").read_text().count("[tpu] pip uv --requirements more.txt") == 4


def test_without_a_launcher_the_job_saves_at_the_limit_and_its_pod_goes(cloud, service):
    endless = "-p", "STEPS=100000000", "-p", "EVAL_EVERY=None", "-p", "CHECKPOINT_EVERY=None"
    command = [*run_command(cloud, "--chip-hours=2"), *endless, "-p", "LOG_EVERY=1000"]
    (cloud / "go").touch()
    with running([command], cloud / "log") as launcher:
        wait_for((cloud / "note").exists, launcher)
    put_forward(cloud, 3600 - 2 * STOP_SECONDS)
    assert "2 workers: train, running" in finish([*LAUNCHER, "status", *POD]).stdout
    put_forward(cloud, STOP_SECONDS)
    wait_for(lambda: service.state == "ABSENT", [])
    assert samples.last_state(cloud / "run")["step"] >= 6


def test_without_a_launcher_a_finished_job_releases_its_pod(cloud, service):
    with running([run_command(cloud)], cloud / "log") as launcher:
        wait_for((cloud / "paused").exists, launcher)
    (cloud / "go").touch()
    wait_for(lambda: "2 workers: train, exit" in finish([*LAUNCHER, "status", *POD]).stdout, [])
    put_forward(cloud, FINAL_SECONDS)
    wait_for(lambda: service.state == "ABSENT", [])
    again = finish(run_command(cloud))
    assert (again.returncode, service.events) == (0, ["create", "delete"])
    Path("mine.py").write_text(f"{MODULE}EDITED = True")
    service.fate = lambda: [({"code": 3, "message": "It was requested"}, 0)]
    assert "It was requested" in finish(run_command(cloud)).stderr


def test_crashes_are_retried_only_so_often_for_each_checkpoint(cloud, service):
    (cloud / "go").touch()
    finished = finish(run_command(cloud, "--retries=1", note="crash"))
    assert (finished.returncode, service.events) == (1, ["create", "delete"])
    assert "has written no result" in finished.stdout
    assert ("AssertionError" in finished.stdout, started_from(cloud)) == (True, [0, 4])


def test_no_job_starts_on_workers_that_could_not_delete_their_pod(cloud, service):
    # One for each worker. The launcher's own comes later.
    refusals = iter([Refusal(403, "Permission 'tpu.nodes.delete' denied")] * 2)
    service.refusal = lambda call: next(refusals, None) if call == "delete" else None
    finished = finish(run_command(cloud))
    assert (finished.returncode, "roles/tpu.admin" in finished.stdout) == (2, True)
    assert (service.events, (cloud / "run").exists()) == (["create", "delete"], False)


def test_no_job_starts_if_its_shared_disk_is_not_mounted(cloud, service, tmp_path):
    finished = finish([*run_command(cloud), f"--workdir={tmp_path}/run"])
    assert (finished.returncode, "own disk" in finished.stdout) == (2, True)


def test_a_launcher_that_is_ended_in_the_queue_takes_its_request_back(cloud, service):
    service.fate = lambda: [("WAITING_FOR_RESOURCES", 0)]
    with running([run_command(cloud)], cloud / "log") as launcher:
        wait_for(lambda: "WAITING" in (cloud / "log").read_text(), launcher)
        launcher[0].terminate()
        assert (launcher[0].wait(60), service.events) == (1, ["create", "delete"])
    assert "There is no pod" in finish([*LAUNCHER, "delete", *POD]).stderr


def test_somebody_elses_tpu_is_left_alone(cloud, service):
    flags = ["--labels=team=other", "--accelerator-type=v5litepod-2"]
    gcloud.run(["compute", "tpus", "queued-resources", "create", *POD, *flags])
    for command in (run_command(cloud), [*LAUNCHER, "delete", *POD], [*LAUNCHER, "logs", *POD]):
        assert "distmeta did not create it" in finish(command).stderr
    assert service.events == ["create"]
