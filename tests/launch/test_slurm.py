"""The batch script, with stand-ins for SLURM's commands. `slurm_drill` has the real ones."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.launch.conftest import ROOT


@pytest.fixture
def submit(put_on_path, tmp_path):
    """Runs an attempt of a job of 16 GPUs and an hour, and gives its calls of scontrol too."""

    def attempt(srun, *arguments, restarts=0):
        put_on_path("srun", f'printf "%q " "$@"; {srun}')
        show = 'date --date=1hour "+ EndTime=$SLURM_TIME_FORMAT"'
        put_on_path("scontrol", f'[[ $1 == show ]] && {show} || echo "$@" >>{tmp_path}/calls')
        (tmp_path / "calls").write_text("")
        job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_RESTART_COUNT": str(restarts)}
        job |= {"SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "8", "SLURM_TIME_FORMAT": "%T"}
        options = {"env": os.environ | job | {"DISTMETA_VENV": sys.prefix}, "cwd": tmp_path}
        command = [ROOT / "launch/slurm.sh", *arguments]
        finished = subprocess.run(command, capture_output=True, text=True, **options)
        return finished, (tmp_path / "calls").read_text().splitlines()

    return attempt


@pytest.mark.parametrize(
    ("srun", "status", "requeued"),
    [
        ("exit 0", 0, False),
        ("exit 1", 1, False),
        ("exit 42", 42, True),
        ("kill $PPID; exit 42", 42, False),
    ],
)
def test_only_a_saved_job_that_was_not_cancelled_is_requeued(submit, srun, status, requeued):
    arguments = ["omniglot_maml", "-p", 'POOL = "$max"']
    finished, calls = submit(srun, *arguments)
    assert shlex.split(finished.stdout)[-4:] == ["train", *arguments]
    assert (finished.returncode, calls) == (status, ["requeue 7"] * requeued)


@pytest.mark.parametrize(
    ("options", "hours_used", "calls"),
    [
        ([], 5.75, ["update JobId=7 TimeLimit=30", "requeue 7"]),
        ([], 6.2, []),
        (["--chip-hours", "200"], 6.2, ["requeue 7"]),
        (["--chip-hours=inf"], 10_000, ["requeue 7"]),
    ],
)
def test_the_chip_hours_hold_over_requeues(submit, tmp_path, options, hours_used, calls):
    (tmp_path / "slurm-7.seconds").write_text(str(round(3600 * hours_used)))
    finished, made = submit("exit 42", "omniglot_maml", *options, restarts=1)
    assert (made, "limit of 100 chip-hours is reached" in finished.stderr) == (calls, not calls)


def test_a_job_that_saves_with_too_little_left_is_not_requeued(submit, tmp_path):
    (tmp_path / "slurm-7.seconds").write_text(str(100 * 3600 // 16 - 570))
    finished, made = submit("exit 42", "omniglot_maml", restarts=1)
    assert (finished.returncode, made) == (1, ["update JobId=7 TimeLimit=9"])


@pytest.mark.parametrize("options", [["--chip-hours=1,000"], ["--chip-hours=1"], ["--chip-hours"]])
def test_a_bad_limit_is_refused(submit, options):
    finished, _ = submit("exit 0", *options)
    assert (finished.returncode, finished.stdout, "chip-hours" in finished.stderr) == (2, "", True)
