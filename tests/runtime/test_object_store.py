"""A run directory on gs://, served by an emulator on loopback."""

import json
import os
import subprocess

import pytest
import requests

from launch.local import TRAIN, host_commands
from tests import faults, samples
from tests.samples import overrides
from tools import fault_drill
from tools.fault_drill import running

pytestmark = pytest.mark.slow

SHORT = ["sinusoid_maml", *overrides(STEPS=12, TASKS=5, LOG_EVERY=2, EVAL_EVERY=2, EVAL_EPISODES=7)]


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


def upload(store, name, content):
    address = store.replace("/storage", "/upload/storage")
    sent = requests.post(address, content, params={"uploadType": "media", "name": name}, timeout=30)
    sent.raise_for_status()


def test_data_in_a_bucket_trains_as_on_a_disk(store, tmp_path, table_path, monkeypatch):
    def train(data, name):
        short = overrides(STEPS=2, EVAL_EPISODES=2, TASK_COLUMN="device", TARGET_COLUMN="load")
        command = [*TRAIN, "table_maml", *short, f"--data={data}", f"--workdir={tmp_path / name}"]
        return subprocess.run(command, capture_output=True, text=True)

    upload(store, "my tables/loads [1].csv", table_path.read_bytes())
    upload(store, "my tables-old/loads.csv", b"not these")
    assert train(table_path, "disk").returncode == 0
    for name, data in {"file": "my tables/loads [1].csv", "folder": "my tables/"}.items():
        assert "Wrote" in (finished := train(f"gs://runs/{data}", name)).stdout, finished.stderr
        assert fault_drill.outcome(tmp_path / name) == fault_drill.outcome(tmp_path / "disk")
    assert "gs://runs/my tables/" in (tmp_path / "folder/config.gin").read_text()
    missing = train("gs://runs/my", "missing")
    assert (missing.returncode, "gs://runs/my does not exist" in missing.stderr) == (2, True)

    rows = samples.write_rows(tmp_path / "other.csv", samples.table_rows(seed=1))
    upload(store, "my tables/loads [1].csv", rows.read_bytes())
    assert "data.digest" in train("gs://runs/my tables/", "folder").stderr


def test_a_new_machine_finds_the_compiled_step_beside_the_run(store, tmp_path):
    forms = {"Forms.unroll": True, "Experiment.chunk": 5, "Experiment.target": "tpu"}
    command = [*TRAIN, *SHORT, *overrides(**forms), "--cpu-devices=1", "--workdir=gs://runs/b"]
    hits = []
    for machine, faulty in (("first", faults.at(3, "crash")), ("second", [])):
        own = {"DISTMETA_CACHE": str(tmp_path / machine), "JAX_LOG_COMPILES": "1"}
        done = subprocess.run([*command, *faulty], env=os.environ | own, capture_output=True)
        hits.append(b"cache hit for 'jit_run'" in done.stderr)
    assert (done.returncode, hits) == (0, [False, True])
