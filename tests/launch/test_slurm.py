"""The batch script, with stand-ins for srun and scontrol."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.launch.conftest import ROOT


@pytest.mark.parametrize(
    ("srun", "status", "requeued"),
    [
        ("exit 0", 0, False),
        ("exit 1", 1, False),
        ("exit 42", 42, True),
        ("kill $PPID; exit 42", 42, False),
    ],
)
def test_only_a_saved_job_that_was_not_cancelled_is_requeued(
    put_on_path, tmp_path, srun, status, requeued
):
    put_on_path("srun", f'printf "%q " "$@"; {srun}')
    put_on_path("scontrol", f'echo "$@" >{tmp_path}/scontrol')
    environment = os.environ | {"SLURM_JOB_ID": "7", "DISTMETA_VENV": sys.prefix}
    arguments = ["omniglot_maml", "-p", 'POOL = "$max"']
    finished = subprocess.run(
        [ROOT / "launch/slurm.sh", *arguments], env=environment, capture_output=True, text=True
    )
    assert (finished.returncode, shlex.split(finished.stdout)[-4:]) == (
        status,
        ["train", *arguments],
    )
    assert [path.read_text() for path in tmp_path.glob("scontrol")] == ["requeue 7\n"] * requeued
