"""Answers as gcloud would, but at once. `gcloud_drill` holds it to the real one."""

import json
from collections.abc import Sequence
from pathlib import Path

from launch.tpu.gcloud import Answer
from tools.clusters.tpu_service import STATUSES, Refusal, Service

_ONLY_ALPHA = "autocheckpoint-enabled", "reservation", "provisioning-model", "max-run-duration"
_NO_KEY = "SSHKeyNotInAgent: SSH Key is not present in the SSH agent."


def gcloud(service: Service, words: Sequence[str], has_other_agent: bool = False) -> Answer:
    """`has_other_agent` says that an ssh-agent runs, which lacks gcloud's key."""
    flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
    plain = [word for word in words if not word.startswith("--")]
    verb, *names = plain[plain.index("tpus") + 2 :]
    if plain[0] != "alpha" and (unknown := flags.keys() & _ONLY_ALPHA):
        return Answer(2, "", f"ERROR: (gcloud) unrecognized arguments: --{min(unknown)}")
    try:
        if verb in ("ssh", "scp"):
            return _reach(service, names, flags, verb == "scp" and has_other_agent)
        return Answer(0, _ask_api(service, verb, names, flags), "")
    except Refusal as refusal:
        return Answer(1, "", f"ERROR: (gcloud) {STATUSES[refusal.code]}: {refusal.message}")


def _ask_api(service: Service, verb: str, names: list[str], flags: dict[str, str]) -> str:
    if verb == "list":
        return json.dumps(service.nodes())
    if verb == "describe":
        resource = service.describe(names[0])
        return json.dumps(resource) if flags["format"] == "json" else resource["state"]["state"]
    if verb == "delete":
        service.delete(names[0])
        return ""
    node = {
        "acceleratorType": flags["accelerator-type"],
        "labels": dict(pair.split("=") for pair in flags["labels"].split(",")),
        "autocheckpointEnabled": "autocheckpoint-enabled" in flags,
    }
    if script := flags.get("metadata-from-file", "").removeprefix("startup-script="):
        node["metadata"] = {"startup-script": Path(script).read_text("utf-8")}
    spec = {"node": node}
    if "node-count" in flags:
        spec["multiNodeParams"] = {"nodeCount": int(flags["node-count"])}
    parent = f"projects/{flags['project']}/locations/{flags['zone']}"
    service.create(parent, names[0], {"tpu": {"nodeSpec": [spec]}})
    return ""


def _reach(service: Service, names: list[str], flags: dict[str, str], lacks_key: bool) -> Answer:
    """A node that cannot be prepared is only warned of."""
    name, _, target = names[-1].partition(":")
    specs = service.describe(name)["tpu"]["nodeSpec"]
    status, output, errors = 0, "", ""
    for spec in specs[: None if flags.get("node") == "all" else 1]:
        try:
            endpoints = service.node(spec["nodeId"])["networkEndpoints"]
            problem = _NO_KEY * lacks_key
        except Refusal as refusal:
            problem = f"{STATUSES[refusal.code]}: {refusal.message}"
        if problem:
            errors += f"{problem}\nWARNING: Could not prepare all {len(specs)} nodes\n"
            continue
        for endpoint in endpoints[: None if flags.get("worker") == "all" else 1]:
            worker = worker_at(service, endpoint["ipAddress"])
            answer = worker.receive(names[0], target) if target else worker.run(flags["command"])
            status = status or answer.status
            output, errors = output + answer.output, errors + answer.errors
    return Answer(status, output, errors)


def worker_at(service: Service, address: str):
    return service.workers[int(address.rpartition(".")[2])]
