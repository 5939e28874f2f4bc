"""Gets a pod through the queue, within a limit."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from distmeta.core.errors import DistmetaError, InputError
from launch.tpu.accelerator import Accelerator
from launch.tpu.gcloud import GcloudError
from launch.tpu.pod import Pod
from launch.tpu.protocol import IDLE_SECONDS, STOP_SECONDS, Terms
from launch.tpu.watch import Watch

log = logging.getLogger(__name__)

# gRPC's codes for a request that is at fault itself. Any other, such as 8 for no capacity, passes.
_BAD_REQUEST = {3, 5, 7, 9, 11, 12, 16}


class Order(NamedTuple):
    accelerator: Accelerator
    chip_hours: float
    wait_seconds: float = 4 * 3600
    poll_seconds: float = 30
    keep: bool = False
    create_flags: Sequence[str] = ()
    startup_script: str = ""

    @property
    def allowed_seconds(self) -> float:
        return 3600 * self.chip_hours / self.accelerator.chips


class Rental(Watch):
    def __init__(self, pod: Pod, order: Order, clock: Any = time):
        super().__init__(pod, order.poll_seconds, clock)
        self.order = order

    @property
    def terms(self) -> Terms:
        return Terms(self.used, self.order.allowed_seconds, self.order.keep)

    @property
    def seconds_left(self) -> float:
        return self.order.allowed_seconds - self.used

    def acquire(self, job: str) -> None:
        """Returns once the pod is active."""
        deadline = self.clock.time() + self.order.wait_seconds
        is_own, reason = False, "none has become free"
        existed = -math.inf  # When it was last seen, if not deleted here since.
        while (request := self.look()).state != "ACTIVE":
            if request.is_deleted:
                self.check_not_withdrawn(existed)
            existed = -math.inf if request.is_deleted else self.clock.time()
            if self.seconds_left <= 2 * STOP_SECONDS:
                raise self.spent()
            if request.state == "FAILED":
                if is_own and request.error_code in _BAD_REQUEST:
                    raise InputError(f"The request for {self.pod.name} failed: {request.error}")
                log.warning("%s", reason := request.error)
            # One that is being provisioned has its capacity, and could not be deleted anyway.
            if self.clock.time() > deadline and request.state != "PROVISIONING":
                raise DistmetaError(
                    f"No TPU within {self.order.wait_seconds / 60:g} minutes: {reason}\n"
                    "Raise --wait-minutes, or try another zone."
                )
            if request.state in ("FAILED", "SUSPENDED"):
                self.delete()  # Neither can be started again.
                existed = -math.inf
            elif request.state == "ABSENT":
                is_own, reason = True, self.request(job) or reason
            self.pause()

    def check_not_withdrawn(self, since: float) -> None:
        """A pod has gone whose workers were not yet idle at that time. Later, it may be they."""
        if self.clock.time() < since + IDLE_SECONDS:
            raise DistmetaError(f"Somebody has deleted {self.pod.name}, so the launch ends here.")

    def spent(self) -> DistmetaError:
        return DistmetaError(
            f"The limit of {self.order.chip_hours:g} chip-hours is reached. The checkpoints are "
            "kept, so the same command resumes, with as many again."
        )

    def request(self, job: str) -> str | None:
        """Gives the reason for a refusal that may pass."""
        # It expires by itself, in case this launcher dies while it waits.
        expiry = f"--valid-until-duration={max(1, round(self.order.wait_seconds))}s"
        flags, terms = [expiry, *self.order.create_flags], self.terms._replace(keep=False)
        try:
            self.pod.create(self.order.accelerator, job, terms, flags, self.order.startup_script)
        except GcloudError as error:
            # The quota of a pod that was just deleted may not be free yet.
            if error.will_last or ("quota" in error.message.lower() and not self.used):
                raise InputError(error.message) from None
            log.warning("%s\nTrying again.", error.message)
            return error.message
        return None
