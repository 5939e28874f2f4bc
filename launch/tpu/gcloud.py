"""A queued resource and its workers, through the `gcloud` command."""

import dataclasses
import json
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from distmeta.core.errors import DistmetaError, InputError

# For each generation: its runtime version, and how many of the units in its name make a chip.
_GENERATIONS = {
    "v4": ("tpu-ubuntu2204-base", 2),
    "v5litepod": ("v2-alpha-tpuv5-lite", 1),
    "v5p": ("v2-alpha-tpuv5", 2),
    "v6e": ("v2-alpha-tpuv6e", 1),
}
_LABEL = ("created-by", "distmeta")
_TIMEOUT_SECONDS = 1800


class GcloudError(DistmetaError):
    """A `gcloud` call failed, perhaps only for the moment."""


@dataclasses.dataclass(frozen=True)
class Accelerator:
    name: str
    runtime: str
    chips: int

    @classmethod
    def parse(cls, name: str) -> "Accelerator":
        name = re.sub("^v5e-", "v5litepod-", name)
        generation, _, size = name.partition("-")
        if generation not in _GENERATIONS or not size.isdecimal() or not int(size):
            raise InputError(
                f"--accelerator is {name!r}, but must be like v4-32, v5e-16, v5p-32 or v6e-16."
            )
        runtime, units = _GENERATIONS[generation]
        return cls(name, runtime, max(1, int(size) // units))


@dataclasses.dataclass(frozen=True)
class Pod:
    """With `dry_run`, each method prints its command and runs nothing."""

    name: str
    zone: str
    project: str
    ssh_flags: Sequence[str] = ()
    dry_run: bool = False

    def state(self) -> tuple[str, str]:
        """The state, or "ABSENT", and the reason for a failure. Refuses anyone else's resource."""
        try:
            output = self._call("describe", self.name, "--format=json")
        except GcloudError as error:
            if "NOT_FOUND" in error.message:
                return "ABSENT", ""
            raise
        if self.dry_run:
            return "ABSENT", ""
        resource = json.loads(output)
        nodes = [spec["node"] for spec in resource.get("tpu", {}).get("nodeSpec", [])]
        if not any(_LABEL in node.get("labels", {}).items() for node in nodes):
            raise InputError(
                f"{self.name} exists, but distmeta did not create it. Pick another name."
            )
        state = resource["state"]
        return state["state"], state.get("failedData", {}).get("error", {}).get("message", "")

    def create(self, accelerator: Accelerator, slices: int, flags: Sequence[str]) -> None:
        nodes = [f"--node-count={slices}", f"--node-prefix={self.name}"]
        self._call(
            "create",
            self.name,
            f"--accelerator-type={accelerator.name}",
            f"--runtime-version={accelerator.runtime}",
            *(nodes if slices > 1 else [f"--node-id={self.name}"]),
            f"--labels={'='.join(_LABEL)}",
            *flags,
        )

    def delete(self) -> None:
        if self.state()[0] != "ABSENT" or self.dry_run:
            self._call("delete", self.name, "--force")

    def install(self, archive: Path) -> None:
        remote = f"distmeta-{self.name}.tar.gz"
        self._call("scp", str(archive), f"{self.name}:{remote}", *self._everywhere)
        folder = self._bundle
        unpack = f"rm -rf {folder} && mkdir -p {folder} && tar -xzf {remote} -C {folder}"
        self._ssh(f"{unpack} && rm {remote} && bash {folder}/worker.sh install")

    def start(self) -> None:
        self._ssh(f"bash {self._bundle}/worker.sh start")

    def workers(self) -> list[str]:
        """For each worker "running", "absent" or its job's exit status."""
        script = f"{self._bundle}/worker.sh"
        output = self._ssh(
            f"if [ -f {script} ]; then bash {script} status; else echo distmeta-worker absent; fi"
        )
        return re.findall(r"distmeta-worker (running|absent|\d+)", output)

    def logs(self, lines: int) -> str:
        return self._ssh(f"bash {self._bundle}/worker.sh logs {lines}")

    @property
    def _bundle(self) -> str:
        return f"distmeta-jobs/{self.name}/bundle"

    @property
    def _everywhere(self) -> list[str]:
        return ["--node=all", "--worker=all", *self.ssh_flags]

    def _ssh(self, command: str) -> str:
        return self._call("ssh", self.name, *self._everywhere, f"--command={command}")

    def _call(self, verb: str, *arguments: str) -> str:
        place = [f"--zone={self.zone}", f"--project={self.project}", "--quiet"]
        command = ["gcloud", "compute", "tpus", "queued-resources", verb, *arguments, *place]
        if self.dry_run:
            print(shlex.join(command))
            return ""
        try:
            finished = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_TIMEOUT_SECONDS,
            )
        except FileNotFoundError:
            raise InputError("gcloud is not on the PATH. Install the Google Cloud CLI.") from None
        except subprocess.TimeoutExpired:
            raise GcloudError(f"gcloud {verb} did not return in {_TIMEOUT_SECONDS} s.") from None
        if finished.returncode:
            raise GcloudError(f"gcloud {verb} failed:\n{finished.stderr[-2000:].rstrip()}")
        return finished.stdout
