"""A model of the Cloud TPU API for one queued resource, after its reference and operators' reports.

Its records are the API's own JSON. Each slice has two workers.
"""

import copy
import dataclasses
import time
from collections.abc import Callable
from typing import Any

WORKERS = 2
_ZONES = {"us-west4-a": "v5litepod", "us-central2-b": "v4"}  # With the kind that each has.
STATUSES = {
    400: "INVALID_ARGUMENT", 403: "PERMISSION_DENIED", 404: "NOT_FOUND", 409: "ALREADY_EXISTS",
    412: "FAILED_PRECONDITION", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE",
}  # fmt: skip
NO_CAPACITY = {"code": 8, "message": "There is no more capacity in the zone"}

Fate = list[tuple[str | dict, float]]  # States, or errors to fail with, and how long each lasts.
PROMPT: Fate = [("WAITING_FOR_RESOURCES", 0.3), ("PROVISIONING", 0.3), ("ACTIVE", float("inf"))]


@dataclasses.dataclass
class Refusal(Exception):
    code: int
    message: str


@dataclasses.dataclass
class Service:
    """`boot(script, index, count)` makes a worker, with `run`, `receive` and `destroy`."""

    boot: Callable[[str, int, int], Any]
    now: Callable[[], float] = time.monotonic
    fate: Callable[[], Fate] = lambda: PROMPT  # Of each new request.
    refusal: Callable[[str], Refusal | None] = lambda call: None
    resource: dict | None = None
    workers: list = dataclasses.field(default_factory=list)
    health: str = "HEALTHY"
    events: list[str] = dataclasses.field(default_factory=list)

    @property
    def state(self) -> str:
        return self.resource["state"]["state"] if self.resource else "ABSENT"

    def tick(self) -> None:
        while self.resource and self._stages and self.now() >= self._next:
            state, seconds = self._stages.pop(0)
            self._next = self.now() + seconds
            self._enter(state)

    def preempt(self, seconds: float = 0.3) -> None:
        """It happens at the next tick."""
        self._stages, self._next = [("SUSPENDING", seconds), ("SUSPENDED", 0)], self.now()

    def create(self, parent: str, name: str, resource: dict) -> None:
        self._admit("create")
        (spec,) = resource["tpu"]["nodeSpec"]
        kind = spec["node"]["acceleratorType"]
        if _ZONES.get(zone := parent.rpartition("/")[2]) != kind.partition("-")[0]:
            raise Refusal(400, f'Accelerator type "{kind}" is not found in zone "{zone}"')
        if self.resource:
            raise Refusal(409, f"Resource '{name}' already exists")
        several = spec.pop("multiNodeParams", None)
        names = [f"{name}-{i}" for i in range(several["nodeCount"])] if several else [name]
        specs = [spec | {"nodeId": node, "parent": parent} for node in names]
        self.resource = {"name": f"{parent}/queuedResources/{name}", "tpu": {"nodeSpec": specs}}
        self._stages, self._next, self.health = list(self.fate()), self.now(), "HEALTHY"
        self.events.append("create")
        self.tick()

    def describe(self, name: str) -> dict:
        self._admit("describe")
        return copy.deepcopy(self._named(name))

    def delete(self, name: str) -> None:
        self._admit("delete")
        self._named(name)
        if self.state == "PROVISIONING":
            raise Refusal(412, "DeleteQueuedResource is not supported when state is PROVISIONING")
        self.events.append("delete")
        self.clear()

    def clear(self) -> None:
        self._enter("DELETING")
        self.resource = None

    def nodes(self, call: str = "list") -> list[dict]:
        self._admit(call)
        specs = self.resource["tpu"]["nodeSpec"] if self.workers else []
        return [
            {
                "name": f"{spec['parent']}/nodes/{spec['nodeId']}",
                "queuedResource": self.resource["name"],
                "id": "1",
                "apiVersion": "V2",
                "state": "READY",
                "health": self.health,
                "networkEndpoints": [
                    {"ipAddress": f"127.0.1.{WORKERS * i + j}"} for j in range(WORKERS)
                ],
            }
            for i, spec in enumerate(specs)
        ]

    def node(self, name: str) -> dict:
        for node in self.nodes("prepare"):
            if node["name"].endswith(f"/{name}"):
                return node
        raise Refusal(404, f"Resource '{name}' was not found")

    def _enter(self, state: str | dict) -> None:
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.destroy()
        if not self.resource:
            return
        failure = {"state": "FAILED", "failedData": {"error": state}}
        self.resource["state"] = failure if isinstance(state, dict) else {"state": state}
        if state == "ACTIVE":
            specs = self.resource["tpu"]["nodeSpec"]
            script = specs[0]["node"].get("metadata", {}).get("startup-script", "")
            count = WORKERS * len(specs)
            self.workers = [self.boot(script, index, count) for index in range(count)]

    def _admit(self, call: str) -> None:
        self.tick()
        if refusal := self.refusal(call):
            raise refusal

    def _named(self, name: str) -> dict:
        if not self.resource or not self.resource["name"].endswith(f"/{name}"):
            raise Refusal(404, f"Resource '{name}' was not found")
        return self.resource
