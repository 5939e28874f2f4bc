"""Runs the real gcloud against a model of the TPU API, with no network but loopback.

Usage, as root on Debian with gcloud installed: .venv/bin/python -m tools.clusters.gcloud_drill

First the stand-in of the tests must answer as gcloud does. Then a job goes through the launcher.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from launch.local import TRAIN
from launch.tpu import gcloud
from launch.tpu.accelerator import Accelerator
from launch.tpu.gcloud import Answer, GcloudError
from launch.tpu.pod import Pod
from launch.tpu.protocol import FINAL_SECONDS, Terms
from tools.clusters import isolation, stand_in
from tools.clusters.local_cloud import local_cloud
from tools.clusters.local_worker import put_forward
from tools.clusters.tpu_service import NO_CAPACITY, PROMPT, STATUSES, Refusal, Service
from tools.fault_drill import outcome, running, wait_for

_PLACE = "us-west4-a", "project"
# What the launcher and the workers look for in gcloud's errors.
_SIGNS = re.compile(
    "|".join([*STATUSES.values(), "Could not prepare all", "not present in the SSH agent", "quota"])
)


def confine(folder: Path, address: str) -> None:
    """No look-up of metadata, updates or credentials, and no reports."""
    for name in [x for x in os.environ if x.startswith(("CLOUDSDK_", "GOOGLE_", "SSH_"))]:
        del os.environ[name]
    os.environ |= {
        "HOME": str(folder),
        "CLOUD": str(folder),
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "CLOUDSDK_CONFIG": str(folder / "gcloud"),
        "CLOUDSDK_AUTH_ACCESS_TOKEN": "pretended",
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": address,
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{address}compute/v1/",
    }


def answers(service: Service, program: Callable[..., Answer], archive: Path) -> dict[str, tuple]:
    """For each situation, the exit status and the signs of the launcher's calls."""
    seen, calls = {}, []

    def recording(words: list[str]) -> Answer:
        calls.append(answer := program(words))
        return answer

    def note(situation: str, call: Callable[[], object]) -> None:
        calls.clear()
        with contextlib.suppress(GcloudError):
            call()
        seen[situation] = calls[0].status, sorted(set(_SIGNS.findall(calls[0].errors)))

    def create(kind: str = "v5e-8") -> None:
        pod.create(Accelerator.parse(kind, 2), "job", Terms(0, 3600), ["--spot"], "")

    pod = Pod("pod", *_PLACE, recording)
    note("describe, absent", pod.request)
    note("delete, absent", pod.delete)
    note("create, wrong zone", lambda: create("v4-16"))
    for code, message in ((403, "No"), (429, "Over quota"), (503, "Later")):
        service.refusal = lambda call, refusal=Refusal(code, message): refusal  # noqa: B008
        for name, call in (("describe", pod.request), ("create", create), ("delete", pod.delete)):
            note(f"{name}, {code}", call)
    service.refusal, service.fate = lambda call: None, lambda: [("PROVISIONING", 0)]
    note("create", create)
    note("create again", create)
    note("delete, provisioning", pod.delete)
    note("ssh, provisioning", pod.reports)
    service.clear()
    service.fate = lambda: PROMPT[-1:]
    create()
    wait_for(lambda: len(pod.reports()) == pod.nodes().workers, [])
    note("ssh", pod.reports)
    note("scp", lambda: pod.install("attempt", archive))
    agent = ["ssh-agent", "-D", "-a", str(archive.with_name("agent"))]
    with running([agent], archive.with_name("log")) as started:
        os.environ["SSH_AUTH_SOCK"] = agent[-1]
        wait_for(Path(agent[-1]).exists, started)
        subprocess.run(["ssh-add", "-q", archive.with_name("other-key")], check=True)
        note("scp, another key in the agent", lambda: pod.install("attempt", archive))
    Path(os.environ.pop("SSH_AUTH_SOCK")).unlink()
    service.refusal = lambda call: Refusal(503, "Later") if call == "prepare" else None
    note("ssh, no node", pod.reports)
    service.refusal = lambda call: None
    service.workers[1].is_reachable = False
    note("ssh, a dead worker", pod.reports)
    note("delete", pod.delete)
    return seen


def compare(service: Service, folder: Path) -> None:
    def real(words: list[str]) -> Answer:
        return gcloud.once(words, dict(os.environ))

    def pretended(words: list[str]) -> Answer:
        return stand_in.gcloud(service, words, "SSH_AUTH_SOCK" in os.environ)

    subprocess.run(["ssh-keygen", "-q", "-N", "", "-f", folder / "other-key"], check=True)
    (archive := folder / "archive").touch()
    wanted, found = (answers(service, program, archive) for program in (real, pretended))
    for situation, answer in wanted.items():
        remark = "" if found[situation] == answer else f", but the stand-in: {found[situation]}"
        print(f"{situation:<32}{answer}{remark}", flush=True)
    assert wanted == found


def launch(service: Service, folder: Path) -> None:
    """No capacity at first, then a preemption, and at last a launcher that is killed."""
    job = ["sinusoid_maml", "-p", "STEPS=30000", "-p", "CHECKPOINT_EVERY=2000"]
    unbroken = [*TRAIN, *job, "--cpu-devices=2", f"--workdir={folder}/unbroken"]
    subprocess.run(unbroken, check=True, capture_output=True)
    fates = iter([[(NO_CAPACITY, 0)], PROMPT, PROMPT])
    service.fate, service.events = lambda: next(fates), []
    options = [f"--zone={_PLACE[0]}", f"--project={_PLACE[1]}", "--accelerator=v5e-2", "--spot"]
    options += ["--shared-disk", "--poll-seconds=1", "--", *job, f"--workdir={folder}/run"]
    attempts = folder / "run/attempts.jsonl"
    (folder / "project").mkdir()
    os.chdir(folder / "project")
    command = [sys.executable, "-m", "launch.tpu", "run", "pod", *options]
    with running([command], Path("/dev/stdout")) as launcher:
        wait_for((folder / "run/checkpoints/4000").exists, launcher)
        service.preempt()
        wait_for(lambda: attempts.read_text().count("\n") == 2, launcher)
    wait_for((folder / "run/adaptation.png").exists, [])
    wait_for(lambda: put_forward(folder, FINAL_SECONDS // 300) or service.state == "ABSENT", [])
    assert service.events == ["create", "delete"] * 3, service.events
    assert outcome(folder / "run") == outcome(folder / "unbroken")
    print("The job ended with the unbroken run's weights, and the pod deleted itself.")


if __name__ == "__main__":
    isolation.install({"ip": "iproute2", "ssh-agent": "openssh-client"})
    isolation.keep_to_loopback()
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_cloud(Path(scratch), ["ssh", "scp"]) as (served, url),
    ):
        confine(Path(scratch), url)
        subprocess.run(["gcloud", "--version"], check=True)
        compare(served, Path(scratch))
        launch(served, Path(scratch))
