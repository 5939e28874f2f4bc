"""A TPU worker that is a folder on this machine. Its startup script and its commands really run.

Four things are pretended: uv only records what it would install, cluster flags on loopback take the
place of pod detection, $CLOUD is a mounted disk, and the worker's clock can be put forward.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from launch.tpu.gcloud import Answer

UV = f"""#!/bin/bash
write() {{
  printf '#!/bin/bash\\n[[ $3 == train ]] && set -- "$@" --cpu-devices=1 $CLUSTER\\n' >"$1"
  printf 'JAX_PLATFORMS=cpu PYTHONPATH=%q exec {sys.executable} "$@"\\n' "$2" >>"$1"
  chmod +x "$1"
}}
if [[ $1 == venv ]]; then
  mkdir -p "${{!#}}/bin" && write "${{!#}}/bin/python" ""
else
  echo "$*" >>"$CLOUD/installs"
  write "$5" "${{9%[*}}"
fi
"""
_PRETENCES = """
import os, pathlib, time
now, sleep, ahead = time.time, time.sleep, pathlib.Path(os.environ["CLOUD"], "seconds-ahead")
time.time = lambda: now() + (ahead.stat().st_size if ahead.exists() else 0)
time.sleep = lambda seconds: sleep(min(seconds, 0.2))
os.path.ismount = lambda path: path == ahead.parent
"""


def put_forward(cloud: Path, seconds: int) -> None:
    with (cloud / "seconds-ahead").open("ab") as file:
        file.write(bytes(seconds))


class LocalWorker:
    def __init__(self, home: Path, script: str, cluster_flags: str):
        self.home, self.is_reachable = home, True
        (home / "bin").mkdir(parents=True)
        (home / "bin/sitecustomize.py").write_text(_PRETENCES)
        (home / "startup.sh").write_text(script)
        python = shutil.which(os.environ.get("WORKER_PYTHON", sys.executable))
        (home / "bin/python3").write_text(f'#!/bin/bash\nPYTHONPATH={home}/bin exec {python} "$@"')
        (home / "bin/python3").chmod(0o755)
        self._environment = os.environ | {
            "HOME": str(home),
            "DISTMETA_JOBS": str(home),
            "PATH": f"{home}/bin:{os.environ['PATH']}",
            "CLUSTER": cluster_flags,
        }
        self._start()

    def run(self, command: str) -> Answer:
        if not self.is_reachable:
            return Answer(255, "", "ssh: connect to host: Connection timed out\n")
        options = {"cwd": self.home, "env": self._environment, "stdin": subprocess.DEVNULL}
        done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, **options)
        return Answer(done.returncode, done.stdout, done.stderr)

    def receive(self, source: str, target: str) -> Answer:
        if self.is_reachable:
            shutil.copy(source, self.home / target)
        return self.run("true")

    def reboot(self) -> None:
        self._halt()
        self._start()

    def destroy(self) -> None:
        self._halt()
        shutil.rmtree(self.home, ignore_errors=True)

    def _start(self) -> None:
        with (self.home.parent / "console").open("ab") as log:
            self._boot = subprocess.Popen(
                ["bash", "startup.sh"], cwd=self.home, env=self._environment, stdout=log, stderr=log
            )

    def _halt(self) -> None:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("DISTMETA_JOBS") == str(self.home):
                    process.send_signal(signal.SIGKILL)
        self._boot.wait()
