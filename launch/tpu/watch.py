"""Follows a request through gcloud's outages, and counts the time for which it is billed."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from launch.tpu.gcloud import GcloudError
from launch.tpu.pod import Pod, Request
from launch.tpu.protocol import IDLE_SECONDS

log = logging.getLogger(__name__)

_FIRST_TRIES = 5  # Until gcloud has worked once. After that, an outage is waited out.


class Watch:
    """`clock` is the `time` module, or a simulation of it."""

    def __init__(self, pod: Pod, poll_seconds: float, clock: Any = time):
        self.pod, self.clock, self._poll_seconds = pod, clock, poll_seconds
        self.used = 0.0  # Seconds with a pod.
        self.active_since = -math.inf  # At the earliest.
        self._seen: tuple[float, str] | None = None  # When the state was last read, and as what.

    def pause(self) -> None:
        self.clock.sleep(self._poll_seconds)

    def look(self) -> Request:
        """The request as it is now. Time in which a pod may have been billed counts as billed."""
        request, now = self.patiently(self.pod.request), self.clock.time()
        then, before = self._seen or (now, "")
        if before == "ACTIVE":
            self.used += now - then
        elif request.state == "ACTIVE":
            self.used += min(now - then, IDLE_SECONDS)  # Unattended, it would not have lasted.
            self.active_since = then if before else -math.inf
        if request.state != before:
            log.info("%s is %s.", self.pod.name, request.state)
        self._seen = now, request.state
        return request

    def heard_of(self, used: float) -> None:
        """A worker's count has what an earlier launcher spent. The next `look` goes on from it."""
        if self._seen and used > self.used + self.clock.time() - self._seen[0]:
            self.used, self._seen = used, (self.clock.time(), self._seen[1])

    def delete(self) -> None:
        """Returns once the request is gone."""
        has_said = False
        while (state := self.look().state) != "ABSENT":
            if state == "PROVISIONING" and not has_said:
                has_said = True
                log.warning(
                    "It cannot be deleted until that is over. If you stop this launcher, the pod "
                    "deletes itself %d minutes after it starts.",
                    IDLE_SECONDS // 60,
                )
            if state not in ("PROVISIONING", "DELETING"):
                with self._passing_errors():
                    self.pod.delete()
                    continue
            self.pause()

    def patiently[T](self, call: Callable[[], T]) -> T:
        tries = 1
        while self._seen or tries < _FIRST_TRIES:
            with self._passing_errors():
                return call()
            tries += 1
            self.pause()
        return call()

    @contextlib.contextmanager
    def _passing_errors(self) -> Iterator[None]:
        try:
            yield
        except GcloudError as error:
            if error.will_last:
                raise
            log.warning("%s\nTrying again.", error.message)
