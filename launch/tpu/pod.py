"""A queued resource and its workers."""

import dataclasses
import hashlib
import json
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from distmeta.core.errors import InputError
from launch.tpu.accelerator import Accelerator
from launch.tpu.gcloud import Answer, Gcloud, GcloudError
from launch.tpu.protocol import HOME, Report, Terms

_OWNER, _SHAPE, _JOB = "created-by", "distmeta-shape", "distmeta-job"  # Labels.
# ssh itself would wait for minutes for a dead worker, and gcloud tries each ten times.
_SSH_OPTIONS = "-oConnectTimeout=10", "-oServerAliveInterval=20"


class Request(NamedTuple):
    state: str  # Or "ABSENT".
    shape: str = ""  # As an `Accelerator` prints.
    job: str = ""  # The identity of the one that it was made for.
    is_deleted: bool = False  # Or on its way there, and not by preemption.
    error_code: int = 0
    error: str = ""


class Nodes(NamedTuple):
    slices: int
    workers: int
    are_healthy: bool


@dataclasses.dataclass
class Pod:
    """gcloud exits with 0 even if it has reached no worker, so only their `reports` count."""

    name: str
    zone: str
    project: str
    gcloud: Gcloud
    ssh_flags: Sequence[str] = ()
    complaints: str = ""  # What gcloud said as it last tried to reach the workers.

    def request(self) -> Request:
        """Refuses anyone else's resource."""
        answer = self._call("describe", self.name, "--format=json")
        if "NOT_FOUND" in answer.errors or not _checked("describe", answer):
            return Request("ABSENT", is_deleted=True)
        resource = json.loads(answer.output)
        labels = resource.get("tpu", {}).get("nodeSpec", [{}])[0].get("node", {}).get("labels", {})
        if labels.get(_OWNER) != "distmeta":
            raise InputError(
                f"{self.name} exists, but distmeta did not create it. Pick another name."
            )
        state = resource["state"]
        error = state.get("failedData", {}).get("error", {})
        return Request(
            state["state"],
            labels.get(_SHAPE, ""),
            labels.get(_JOB, ""),
            state["state"] == "DELETING" or state.get("stateInitiator") == "USER",
            error.get("code", 0),
            error.get("message", ""),
        )

    def nodes(self) -> Nodes:
        words = ["compute", "tpus", "tpu-vm", "list", "--format=json", *self._place]
        listed = json.loads(_checked("list", self.gcloud(words)) or "[]")
        own = [x for x in listed if x.get("queuedResource", "").rpartition("/")[2] == self.name]
        # A worker has an endpoint in each network.
        workers = sum(
            len(x.get("networkEndpoints", [])) // len(x.get("networkConfigs") or [None])
            for x in own
        )
        are_healthy = all(x["state"] == "READY" and x.get("health") != "TIMEOUT" for x in own)
        return Nodes(len(own), workers, are_healthy)

    def create(
        self,
        accelerator: Accelerator,
        job: str,
        terms: Terms,
        flags: Sequence[str],
        own_script: str,
    ) -> None:
        several = [f"--node-count={accelerator.slices}", f"--node-prefix={self.name}"]
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".sh") as script:
            print(self._startup_script(terms, own_script), file=script, flush=True)
            arguments = [
                f"--accelerator-type={accelerator.name}",
                f"--runtime-version={accelerator.generation.runtime}",
                *(several if accelerator.slices > 1 else [f"--node-id={self.name}"]),
                f"--labels={_OWNER}=distmeta,{_SHAPE}={accelerator},{_JOB}={job}",
                f"--metadata-from-file=startup-script={script.name}",
                "--autocheckpoint-enabled",  # Without it, maintenance sends no SIGTERM.
                "--async",
                *flags,
            ]
            _checked("create", self._call("create", self.name, *arguments, track=["alpha"]))

    def delete(self) -> None:
        if "NOT_FOUND" not in (answer := self._call("delete", self.name, "--force")).errors:
            _checked("delete", answer)

    def reports(self, terms: Terms | None = None) -> list[Report]:
        """Of the workers that answer. With `terms`, it renews their leases."""
        return Report.all_in(self._ask("report", *[json.dumps(terms)] * bool(terms)))

    def install(self, attempt: str, archive: Path) -> None:
        remote, flags = f"distmeta-{self.name}.tar.gz", self._to_all("scp")
        copying = self._call("scp", str(archive), f"{self.name}:{remote}", *flags)
        self._ask("install", attempt, remote, hashlib.sha256(archive.read_bytes()).hexdigest())
        self.complaints = f"{copying.errors[-1500:]}{self.complaints}"

    def train(self, attempt: str) -> None:
        self._ask("train", attempt)

    def logs(self, lines: int) -> str:
        return self._ask("logs", str(lines))

    def _startup_script(self, terms: Terms, own_script: str) -> str:
        """Starts the guard at each boot, so that no pod is ever without one."""
        modules = [Path(__file__).with_name(name) for name in ("protocol.py", "worker.py")]
        files = {f"launch/tpu/{path.name}": path.read_text("utf-8") for path in modules}
        files["pod.json"] = json.dumps({"name": self.name, "flags": self._place, "terms": terms})
        files["own.sh"] = own_script
        return "\n".join(
            [
                "#!/bin/bash",
                f'mkdir -p "{HOME}{self.name}"/{{launch/tpu,state}} && cd "{HOME}{self.name}"',
                "chmod 777 state",
                *(f"printf %s {shlex.quote(text)} >{name}" for name, text in files.items()),
                "chmod +x own.sh; ./own.sh &",
                "until python3 -m launch.tpu.worker guard; do sleep 10; done",
            ]
        )

    def _ask(self, *words: str) -> str:
        command = f'cd "{HOME}{self.name}" && python3 -m launch.tpu.worker {shlex.join(words)}'
        answer = self._call("ssh", self.name, *self._to_all("ssh"), f"--command={command}")
        self.complaints = answer.errors[-1500:].rstrip()
        return answer.output

    def _to_all(self, program: str) -> list[str]:
        options = [f"--{program}-flag={option}" for option in _SSH_OPTIONS]
        return ["--node=all", "--worker=all", *options, *self.ssh_flags]

    @property
    def _place(self) -> list[str]:
        return [f"--zone={self.zone}", f"--project={self.project}", "--quiet"]

    def _call(self, *words: str, track: Sequence[str] = ()) -> Answer:
        return self.gcloud([*track, "compute", "tpus", "queued-resources", *words, *self._place])


def _checked(verb: str, answer: Answer) -> str:
    if answer.status:
        raise GcloudError(verb, answer)
    return answer.output
