import os
import subprocess
import sys
from pathlib import Path

import pytest

from tools.clusters.local_cloud import local_cloud

ROOT = Path(__file__).parents[2]
LAUNCHER = [sys.executable, "-P", "-m", "launch.tpu"]
POD = ["pod", "--zone=us-west4-a", "--project=none", "--poll-seconds=0.3"]


@pytest.fixture
def put_on_path(tmp_path, monkeypatch):
    """Writes a shell script, ahead of any real program of that name."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def put(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return put


@pytest.fixture
def service(tmp_path, monkeypatch):
    """The TPU service behind a stand-in for gcloud. The current directory is a user's project."""
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")
    monkeypatch.setenv("CLOUD", str(tmp_path / "cloud"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'cloud/bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with local_cloud(tmp_path / "cloud", ["gcloud"]) as (service, _):
        yield service


def finish(command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
