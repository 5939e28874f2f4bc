"""What the launcher and the workers tell each other, and when a worker deletes its own pod.

Workers run this on their image's Python 3.10, before anything is installed.
"""

import json
import re
from typing import Literal, NamedTuple

HOME = "${DISTMETA_JOBS:-/var/tmp}/distmeta-"  # With the pod's name, a worker's folder.
RUNNING, LOST = "running", "lost"  # Any other status is a process's own.

STOP_SECONDS = 300  # Before the limit, the job is told to save,
DELETE_SECONDS = 150  # and the pod is deleted even if it has not.
# How long a pod on which nothing runs waits for its launcher. It is less if no retry could help.
IDLE_SECONDS, FINAL_SECONDS = 900, 300


class Report(NamedTuple):
    """A worker's account of the last thing that it was told to do."""

    attempt: str = ""
    phase: str = ""  # "install", and then "train".
    status: str = ""
    step: int = 0  # Of the last checkpoint, once training has ended.
    used: float = 0  # Seconds, as in `Terms`.

    @property
    def is_training(self) -> bool:
        return (self.phase, self.status) == ("train", RUNNING)

    @property
    def is_final(self) -> bool:
        return self.status == "2" or (self.phase, self.status) == ("train", "0")

    def line(self) -> str:
        return f"distmeta-worker {json.dumps(self)}"

    @classmethod
    def all_in(cls, output: str) -> list["Report"]:
        return [cls(*json.loads(x)) for x in re.findall(r"distmeta-worker (\[.*?\])", output)]


class Terms(NamedTuple):
    """In seconds, so that no two machines' clocks are compared."""

    used: float  # For which this launch has had a pod, this one or another.
    allowed: float
    keep: bool = False  # Whether an idle pod stays until the limit.


class Lease(NamedTuple):
    """A worker's copy of the terms."""

    terms: Terms
    renewed: float

    def used(self, now: float) -> float:
        return self.terms.used + now - self.renewed

    def renew(self, terms: Terms, now: float) -> "Lease":
        """A launcher that was started again does not know what is spent already."""
        return Lease(terms._replace(used=max(terms.used, self.used(now))), now)

    def verdict(
        self, now: float, report: Report, busy_until: float
    ) -> Literal["wait", "stop", "delete"]:
        left, is_busy = self.terms.allowed - self.used(now), report.status == RUNNING
        if left <= STOP_SECONDS:
            return "stop" if is_busy and left > DELETE_SECONDS else "delete"
        patience = FINAL_SECONDS if report.is_final else IDLE_SECONDS
        is_forsaken = not is_busy and now - max(self.renewed, busy_until) > patience
        return "delete" if is_forsaken and not self.terms.keep else "wait"
