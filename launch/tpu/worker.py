"""Runs on each TPU worker, in its folder: as the guard from boot on, and for the launcher by ssh.

It has only its image's Python 3.10.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from launch.tpu.protocol import LOST, RUNNING, Lease, Report, Terms

_STATE = Path("state").absolute()  # All that changes. The rest of the folder is root's.
_BUNDLE, _VENV = _STATE / "bundle", _STATE / "venv"
_TICK_SECONDS = 10
_TRIES = 10
_MOUNT_SECONDS, _INSTALL_SECONDS = 600, 1800
_PRINT_OUTCOME = """
import sys
from distmeta.storage import files, run_directory
run = files.resolve(sys.argv[1])
print(run_directory.saved_step(run), int((run / "result.json").exists()))
"""


def guard() -> None:
    """Deletes the pod at its limit, or when it is idle and the launcher is gone."""
    fcntl.flock(_opened("guarded"), fcntl.LOCK_EX)
    _wait_until_provisioned()
    if not (_STATE / "lease").exists():  # It outlasts a reboot.
        _save("lease", Lease(Terms(*_pod()["terms"]), time.time()))
    busy_until = time.time()
    while True:
        now, progress = time.time(), _progress()
        busy_until = now if progress.status == RUNNING else busy_until
        verdict = _lease().verdict(now, progress, busy_until)
        if verdict == "stop":
            _signal_job(signal.SIGTERM)
        elif verdict == "delete":
            print("Deleting this pod.", _gcloud("delete", _pod()["name"], "--force"), flush=True)
        time.sleep(_TICK_SECONDS)


def report(terms: str = "") -> None:
    """A worker whose guard is not up gives no answer, and so is never given a job."""
    if _is_held("guarded") and (_STATE / "lease").exists():
        if terms:
            _save("lease", _lease().renew(Terms(*json.loads(terms)), time.time()))
        _say(_progress()._replace(used=_lease().used(time.time())).line())


def install(attempt: str, archive: str, digest: str) -> None:
    """Does nothing if it has begun, or if the archive has not arrived whole."""
    path = Path.home() / archive
    is_whole = path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == digest
    if is_whole and _progress().attempt != attempt:
        shutil.move(path, _STATE / "bundle.tar.gz")
        _detach(attempt, "install")


def train(attempt: str) -> None:
    """Does nothing if it has begun, or if the installation has not ended well."""
    if _progress()[:3] == (attempt, "install", "0"):
        _detach(attempt, "train")


def logs(lines: str) -> None:
    tail = subprocess.run(["tail", "-n", lines, _STATE / "log"], capture_output=True).stdout
    for line in tail.decode(errors="replace").splitlines():
        _say(f"[{socket.gethostname()}] {line}")


def supervise(attempt: str, phase: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # To record how the job answers it.
    status, step = 1, 0
    try:
        status, step = (_install(), 0) if phase == "install" else _train()
    finally:
        _save("progress", Report(attempt, phase, str(status), step))


def _install() -> int:
    if _lease().terms.allowed < float("inf") and (status := _check_right_to_delete()):
        return status
    shutil.rmtree(_BUNDLE, ignore_errors=True)
    _BUNDLE.mkdir()
    subprocess.run(["tar", "-xzf", _STATE / "bundle.tar.gz", "-C", _BUNDLE], check=True)
    if not _is_shared(_job()["workdir"]):
        print(f"{_job()['workdir']} is on this worker's own disk, and would be lost with it.")
        return 2
    setup = [_BUNDLE / "distmeta/tools/setup.sh", "tpu"]
    more = {"DISTMETA_VENV": str(_VENV), "REQUIREMENTS": _job()["requirements"]}
    # Its status 2 would pass for a mistake of the user's, where it may be the network's.
    return int(_in_bundle(setup, more, timeout=_INSTALL_SECONDS).returncode != 0)


def _train() -> tuple[int, int]:
    python, job = _VENV / "bin/python", _job()
    command = [python, "-m", "distmeta", "train", *job["arguments"]]
    # Left to choose, JAX would fall back to the CPU if it could not open the chips.
    status = _in_bundle(command, {"JAX_PLATFORMS": "tpu,cpu"}).returncode
    command = [python, "-c", _PRINT_OUTCOME, job["workdir"]]
    outcome = _in_bundle(command, {}, stdout=subprocess.PIPE).stdout.split()
    step, has_result = map(int, outcome or (0, 0))
    if not status and not has_result:
        print("The job has exited with status 0, but has written no result.")
    return status or int(not has_result), step


def _is_shared(workdir: str) -> bool:
    """It waits, as a startup script may be yet to mount the disk."""
    for _ in range(_MOUNT_SECONDS // _TICK_SECONDS):
        below_root = [path := Path(workdir).resolve(), *path.parents][:-1]
        if workdir.startswith("gs://") or any(map(os.path.ismount, below_root)):
            return True
        time.sleep(_TICK_SECONDS)
    return False


def _check_right_to_delete() -> int:
    """Google checks the right before it looks for the name, so a made-up one tests it."""
    for _ in range(_TRIES):
        answer = _gcloud("delete", f"distmeta-{uuid.uuid4().hex}", "--force")
        if "NOT_FOUND" in answer:
            return 0
        if "PERMISSION_DENIED" in answer:
            break
        time.sleep(_TICK_SECONDS)
    print(
        f"{answer}\nThis worker could not delete its own pod, so the limit would not hold without "
        "the launcher. Give its service account the role roles/tpu.admin, or pass --chip-hours=inf."
    )
    return 2 if "PERMISSION_DENIED" in answer else 1


def _wait_until_provisioned() -> None:
    """One slice may boot hours before the last. Without an answer, assume that they all have."""
    unanswered = 0
    while unanswered < _TRIES:
        answer = _gcloud("describe", _pod()["name"], "--format=value(state.state)")
        if "ACTIVE" in answer:
            return
        unanswered = 0 if "PROVISIONING" in answer else unanswered + 1
        time.sleep(_TICK_SECONDS)


def _gcloud(*arguments: str) -> str:
    command = ["gcloud", "alpha", "compute", "tpus", "queued-resources", *arguments]
    try:
        finished = subprocess.run(
            [*command, *_pod()["flags"]], capture_output=True, text=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return finished.stdout + finished.stderr


def _detach(attempt: str, phase: str) -> None:
    _signal_job(signal.SIGKILL)  # In case an earlier attempt is stuck.
    # The supervisor inherits this lock, so it is held for exactly as long as that lives.
    fcntl.flock(lock := _opened("running"), fcntl.LOCK_EX)
    _save("progress", Report(attempt, phase, RUNNING))
    with (_STATE / "log").open("ab") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-u", "-m", "launch.tpu.worker", "supervise", attempt, phase],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )
    _save("group", supervisor.pid)


def _signal_job(number: int) -> None:
    if _is_held("running"):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            os.killpg(_load("group"), number)


def _in_bundle(command: list, more: dict[str, str], **options: Any) -> subprocess.CompletedProcess:
    return subprocess.run(command, cwd=_BUNDLE / "work", env=os.environ | more, **options)


def _progress() -> Report:
    is_alive = _is_held("running")  # First, as the supervisor records its status and then ends.
    progress = Report(*_load("progress")) if (_STATE / "progress").exists() else Report()
    is_lost = progress.status == RUNNING and not is_alive
    return progress._replace(status=LOST) if is_lost else progress


def _lease() -> Lease:
    terms, renewed = _load("lease")
    return Lease(Terms(*terms), renewed)


def _pod() -> dict[str, Any]:
    return _load("../pod.json")


def _job() -> dict[str, Any]:
    return _load("bundle/job.json")


def _load(name: str) -> Any:
    return json.loads((_STATE / name).read_bytes())


def _save(name: str, value: object) -> None:
    with (partial := _STATE / f"{name}.{os.getpid()}").open("w") as file:
        print(json.dumps(value), file=file, flush=True)
        os.fsync(file.fileno())  # The guard must be able to read it after a sudden reboot.
    partial.replace(_STATE / name)


def _opened(name: str) -> int:
    return os.open(_STATE / name, os.O_RDONLY | os.O_CREAT, 0o644)


def _is_held(name: str) -> bool:
    with open(_opened(name)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _say(line: str) -> None:
    os.write(1, f"{line}\n".encode())  # In one piece, as all workers share the launcher's pipe.


if __name__ == "__main__":
    _COMMANDS: list[Any] = [guard, report, install, train, logs, supervise]
    {command.__name__: command for command in _COMMANDS}[sys.argv[1]](*sys.argv[2:])
