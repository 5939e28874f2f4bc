"""A run directory on gs://, served by an emulator on loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import requests

from launch.local import TRAIN, host_commands
from tests import faults, samples
from tests.samples import overrides
from tools.fault_drill import running

pytestmark = pytest.mark.slow

SHORT = ["sinusoid_maml", *overrides(STEPS=12, TASKS=5, LOG_EVERY=2, EVAL_EVERY=2, EVAL_EPISODES=7)]


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The address of the objects in the bucket `runs`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    for name, value in {
        "STORAGE_EMULATOR_HOST": address,
        "TENSORSTORE_GCS_HTTP_URL": address,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        # No client may look for real credentials or for a metadata server.
        "FSSPEC_GCS_TOKEN": "anon",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
        "GOOGLE_APPLICATION_CREDENTIALS": os.fspath(tmp_path / "none.json"),
        "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
        "GCSFS_NO_TELEMETRY": "1",
    }.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "tests.runtime.emulator", str(port)]
    with running([command], tmp_path / "emulator.log"):
        for _ in range(300):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"{address}/storage/v1/b/runs/o"


def test_two_hosts_crash_resume_and_pass_over_a_damaged_checkpoint(store, tmp_path):
    def read(name):
        return requests.get(f"{store}/a%2F{name}", params={"alt": "media"}, timeout=30).text

    def train(*options):
        commands = host_commands([*SHORT, "--cpu-devices=1", *options], hosts=2)
        with running(commands, tmp_path / "log") as hosts:
            return [host.wait(120) for host in hosts]

    assert train(f"--workdir={tmp_path}/disk") == [0, 0]
    assert all(train("--workdir=gs://runs/a", *faults.at(7, "crash")))
    record = f"{store}/a%2Fcheckpoints%2F6%2Frecord%2Fmetadata"
    assert requests.delete(record, timeout=30).ok, (tmp_path / "log").read_text()
    assert train("--workdir=gs://runs/a") == [0, 0], (tmp_path / "log").read_text()

    result = json.loads(read("result.json"))
    assert result["params_sha256"] == samples.result_of(tmp_path / "disk")["params_sha256"]
    lines = [json.loads(line) for line in read("metrics.jsonl").splitlines()]
    assert [line["step"] for line in lines] == [2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 12, 12]
    names = [item["name"] for item in requests.get(store, timeout=30).json()["items"]]
    kept = {name.split("/")[2] for name in names if name.startswith("a/checkpoints/")}
    assert kept - {""} == {"6.damaged-1", "8", "10", "12", str(result["step"])}
    assert any(name.startswith("a/events.out.tfevents") for name in names)

    evaluate = [*TRAIN[:-1], "eval", "gs://runs/a", "--json", "--cpu-devices=2"]
    assert json.loads(subprocess.check_output(evaluate))["metrics"] == result["metrics"]
