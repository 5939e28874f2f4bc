"""Keeps a job running on a pod until it finishes: through the queue, preemptions and crashes.

Nothing is deleted or started anew for want of an answer while the job may be training.
"""

import logging
import signal
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from distmeta.core.errors import DistmetaError, InputError, Preempted
from launch.tpu import protocol
from launch.tpu.pod import Nodes, Pod
from launch.tpu.protocol import LOST, RUNNING, Report
from launch.tpu.rental import Order, Rental

log = logging.getLogger(__name__)

Ending = Literal["finished", "preempted", "interrupted", "crashed", "unreachable"]

_SILENT_SECONDS = 600  # For a worker to boot, or to come back from maintenance.
_STRAGGLER_SECONDS = 300  # How long workers may run on after one has failed.
_SENDINGS = 20  # Of one attempt's orders, to workers that answer.
_INTERRUPTIONS = 5  # With no new checkpoint. Any more are taken for the job's own doing.
_NOT_ITS_FAULT = {LOST, str(Preempted.exit_status), str(-signal.SIGTERM)}


class Job(NamedTuple):
    archive: Path
    identity: str  # A digest of its arguments, code and data.
    saved_step: int
    is_finished: Callable[[], bool]  # By its run directory.
    retries: int


class _Ended(Exception):
    def __init__(self, ending: Ending, step: int = 0):
        self.ending, self.step = ending, step


def print_commands(pod: Pod, order: Order, job: Job) -> None:
    """Has a pod whose gcloud only prints go once through each command."""
    rental = Rental(pod, order)
    pod.request()
    rental.request(job.identity)
    pod.nodes()
    pod.reports(rental.terms)
    pod.install(job.identity, job.archive)
    pod.train(job.identity)
    pod.logs(40)
    pod.delete()


class Launch:
    def __init__(self, rental: Rental, job: Job):
        self._rental, self._job, self._pod = rental, job, rental.pod
        self._may_be_training = False
        self._is_anothers = False  # Whether the pod has turned out to be another launch's.
        self._has_heard = False  # From any worker of any pod.
        self._renewed = -float("inf")  # When all workers last answered.

    def run(self) -> None:
        """Returns when the job has finished. An interrupt leaves a started job running."""
        # If the name is taken, this stops before there is anything to clean up.
        request, accelerator = self._rental.look(), self._rental.order.accelerator
        if request.state in ("ABSENT", "SUSPENDED", "FAILED"):
            if self._job.is_finished():
                log.info("The run has finished, so no TPU is requested.")
                self._rental.delete()
                return
        elif request.shape != str(accelerator):
            raise InputError(
                f"{self._pod.name} exists, but not as this launcher's {accelerator}. Delete it, or "
                "pick another name."
            )
        elif request.state != "ACTIVE" and request.job != self._job.identity:
            raise self._taken()
        self._may_be_training = request.state == "ACTIVE"
        try:
            self._run_to_the_end()
        finally:
            if not self._is_anothers:
                self._release()

    def _run_to_the_end(self) -> None:
        failures, interruptions, furthest = 0, 0, self._job.saved_step
        while True:
            self._rental.acquire(self._job.identity)
            try:
                self._attempt()
            except _Ended as end:
                ending, step = end.ending, end.step
            self._may_be_training = False
            log.info("The job has ended: %s.", ending)
            if ending == "finished" or self._job.is_finished():
                return
            if step > furthest:
                failures, interruptions, furthest = 0, 0, step
            interruptions += ending == "interrupted"
            is_excused = ending == "interrupted" and interruptions <= _INTERRUPTIONS
            failures += not (is_excused or ending == "preempted")
            if failures > self._job.retries:
                raise DistmetaError(
                    f"Giving up after {failures} failures with no new checkpoint between them. The "
                    "checkpoints are kept."
                )
            if ending == "unreachable":
                self._rental.delete()

    def _attempt(self) -> None:
        """Orders may be lost, so they are sent until the reports show them. Raises `_Ended`."""
        attempt, sendings, has_trained, failing_since = self._name_attempt(), 0, False, None
        known: set[str] | None = None  # The attempts that the workers may name.
        while True:
            reports, are_all = self._poll(renew=True)
            named = {x.attempt for x in reports} | {attempt, ""}
            if named - (known or named):
                raise self._taken()
            known = known or (named if are_all else None)
            own = [x for x in reports if x.attempt == attempt]
            has_trained |= any(x.phase == "train" for x in own)
            is_wiped = has_trained and len(own) < len(reports)
            is_busy = any(x.status == RUNNING for x in own)
            if is_wiped or any(x.status not in (RUNNING, "0") for x in own):
                now = self._rental.clock.time()
                failing_since = failing_since or now
                if not is_busy or now - failing_since > _STRAGGLER_SECONDS:
                    raise self._failure(own, is_wiped)
            elif are_all and len(own) < len(reports):
                log.info("Sending the bundle to all workers, and installing it.")
                self._pod.install(attempt, self._job.archive)
                sendings += 1
            elif are_all and all(x.is_final for x in own):
                print(self._pod.logs(40), end="", flush=True)
                raise _Ended("finished")
            elif are_all and {x.status for x in own if x.phase == "install"} == {"0"}:
                log.info("Starting the job.")
                self._may_be_training = True
                self._pod.train(attempt)
                sendings += 1
            if sendings > _SENDINGS:
                raise DistmetaError(f"The job does not reach the workers:\n{self._pod.complaints}")
            self._rental.pause()

    def _name_attempt(self) -> str:
        """A new name, or that of the attempt which an earlier launcher left training."""
        if self._may_be_training:
            for report in filter(lambda x: x.status == RUNNING, self._poll(renew=False)[0]):
                if not report.attempt.startswith(self._job.identity):
                    raise self._taken()
                log.info("The job is already running there. Watching it.")
                return report.attempt
        return f"{self._job.identity}-{uuid.uuid4().hex[:8]}"

    def _taken(self) -> InputError:
        self._is_anothers = True
        return InputError(
            f"{self._pod.name} is taken by another launcher, or by a job with other arguments, "
            "code or data. Wait for it, delete it, or pick another name."
        )

    def _failure(self, reports: list[Report], is_wiped: bool) -> Exception:
        self._may_be_training = False
        print(self._pod.logs(40), end="", flush=True)
        statuses = {x.status for x in reports}
        if str(InputError.exit_status) in statuses:
            return InputError("The workers refused the job. Their logs are above.")
        # If some never got the order to train, the others have waited for them in vain.
        is_partial = len({x.phase for x in reports}) > 1
        is_excused = is_wiped or is_partial or statuses & _NOT_ITS_FAULT
        step = max((x.step for x in reports), default=0)
        return _Ended("interrupted" if is_excused else "crashed", step)

    def _poll(self, renew: bool) -> tuple[list[Report], bool]:
        """Waits until all workers answer, or one that is training. Also says if all did."""
        rental, silent = self._rental, 0.0
        while True:
            nodes, asked = self._nodes(), rental.clock.time()
            reports = self._pod.reports(rental.terms if renew else None)
            are_all = len(reports) >= max(1, nodes.workers) and nodes.slices == self._slices
            self._renewed = asked if are_all and renew else self._renewed
            if reports:
                self._has_heard, self._may_be_training = True, any(x.is_training for x in reports)
                rental.heard_of(max(x.used for x in reports) * renew)
            self._check_limit()
            if are_all or (reports and self._may_be_training):
                return reports, are_all
            if not silent:
                log.warning("Only %d of %d workers answer.", len(reports), nodes.workers)
            rental.pause()
            silent += min(rental.clock.time() - asked, _SILENT_SECONDS / 3)
            if silent > _SILENT_SECONDS:
                self._judge_silence(nodes)

    def _judge_silence(self, nodes: Nodes) -> None:
        are_healthy = nodes.are_healthy and nodes.slices == self._slices
        if are_healthy and not self._has_heard:
            raise DistmetaError(f"No worker answers. Check ssh to them:\n{self._pod.complaints}")
        if not (are_healthy and self._may_be_training):
            log.warning("%s", self._pod.complaints)
            raise _Ended("unreachable")

    def _nodes(self) -> Nodes:
        """Of a pod that is still active."""
        request = self._rental.look()
        if request.state == "ACTIVE":
            return self._rental.patiently(self._pod.nodes)
        self._may_be_training = False
        if self._job.is_finished():
            raise _Ended("finished")
        self._check_limit()
        if request.is_deleted:
            self._rental.check_not_withdrawn(max(self._renewed, self._rental.active_since))
        raise _Ended("preempted")

    def _check_limit(self) -> None:
        """The workers stop the job and delete the pod by themselves. This is in case they fail."""
        last = protocol.DELETE_SECONDS if self._may_be_training else protocol.STOP_SECONDS
        if self._rental.seconds_left <= last:
            self._may_be_training = False
            raise _Ended("finished") if self._job.is_finished() else self._rental.spent()

    def _release(self) -> None:
        rental, name = self._rental, self._pod.name
        is_kept = rental.order.keep and rental.seconds_left > protocol.STOP_SECONDS
        if self._may_be_training:
            log.warning(
                "The job goes on, and %s is still billed. It deletes itself at its limit%s. Run "
                "the same command to watch it again, or `delete` to end it.",
                name,
                "" if is_kept else ", or when the job ends",
            )
        elif is_kept and rental.look().state == "ACTIVE":
            log.warning("Keeping %s, which is billed until its limit, or until `delete`.", name)
        else:
            log.info("Deleting %s.", name)
            rental.delete()
            hours = rental.used * rental.order.accelerator.chips / 3600
            log.info("The launch has used about %.1f chip-hours.", hours)

    @property
    def _slices(self) -> int:
        return self._rental.order.accelerator.slices
