"""Keeps a job running on a pod until it finishes: through the queue, preemptions and crashes."""

import argparse
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from distmeta.core.errors import DistmetaError, InputError, Preempted
from launch.tpu.gcloud import Accelerator, GcloudError, Pod

log = logging.getLogger(__name__)

T = TypeVar("T")
Ending = Literal["finished", "preempted", "crashed", "unreachable"]

_TRIES = 10  # Of a gcloud call that only reads, or can safely be repeated.
_STRAGGLER_POLLS = 5  # How long workers may run on after one has ended.


def run(pod: Pod, accelerator: Accelerator, archive: Path, options: argparse.Namespace) -> None:
    """Returns when the job has finished. An interrupt leaves a started job running."""
    job = _Job(pod, accelerator, archive, options)
    # If the name is somebody else's, this stops before there is anything to clean up.
    job.started = pod.state()[0] == "ACTIVE"
    try:
        job.run_to_the_end()
    except KeyboardInterrupt:
        if not job.started:
            job.release()
            raise
        log.warning(
            "The job goes on, and %s is still billed. Run the same command to watch it again, "
            "or `delete` to end it.",
            pod.name,
        )
        raise
    except Exception:
        job.release()
        raise
    job.release()


def print_commands(
    pod: Pod, accelerator: Accelerator, archive: Path, options: argparse.Namespace
) -> None:
    """Has a dry-run pod print each command of a life cycle once."""
    pod.state()
    pod.create(accelerator, options.slices, _create_flags(options))
    pod.install(archive)
    pod.start()
    pod.workers()
    pod.logs(lines=40)
    pod.delete()


def _create_flags(options: argparse.Namespace) -> list[str]:
    # The request expires by itself, in case this launcher dies while it waits.
    expiry = f"--valid-until-duration={max(1, round(options.wait_minutes * 60))}s"
    return [expiry, *["--spot"] * options.spot, *options.create_flag]


class _Job:
    def __init__(
        self, pod: Pod, accelerator: Accelerator, archive: Path, options: argparse.Namespace
    ):
        self.started = False
        self._pod, self._accelerator, self._archive = pod, accelerator, archive
        self._options = options

    def run_to_the_end(self) -> None:
        crashes = 0
        ending: Ending | None = None
        while ending != "finished":
            self._acquire(first=ending is None)
            ending = self._attempt(reattach=ending is None)
            log.info("The job has ended: %s.", ending)
            crashes += ending in ("crashed", "unreachable")
            if crashes > self._options.retries:
                raise DistmetaError(f"Giving up after {crashes} crashes. The checkpoints are kept.")
            if ending == "unreachable":
                self._patiently(self._pod.delete)

    def release(self) -> None:
        if self._options.keep:
            log.warning("Keeping %s, which is billed until you delete it.", self._pod.name)
            return
        log.info("Deleting %s.", self._pod.name)
        try:
            self._patiently(self._pod.delete)
        except GcloudError as error:
            raise DistmetaError(
                f"{error.message}\n{self._pod.name} may still be billed. Run `delete`."
            ) from None

    def _acquire(self, first: bool) -> None:
        deadline = time.monotonic() + self._options.wait_minutes * 60
        requested, last = False, None
        while True:
            state, reason = self._patiently(self._pod.state)
            if state != last:
                log.info("%s is %s.", self._pod.name, last := state)
            if state == "ACTIVE":
                return
            self.started = False
            if state == "FAILED" and requested:
                raise DistmetaError(f"The request for {self._pod.name} failed: {reason}")
            if time.monotonic() > deadline:
                raise DistmetaError(
                    f"No TPU within {self._options.wait_minutes:g} minutes. Raise --wait-minutes, "
                    "or try another zone."
                )
            if state in ("FAILED", "SUSPENDED"):
                self._patiently(self._pod.delete)  # A preempted TPU cannot be started again.
            elif state == "ABSENT":
                flags = _create_flags(self._options)
                try:
                    self._pod.create(self._accelerator, self._options.slices, flags)
                    requested = True
                except GcloudError as error:
                    # A request that worked before is sound. Its quota may not be free yet.
                    if first:
                        raise
                    log.warning("%s\nTrying again.", error.message)
            time.sleep(self._options.poll_seconds)

    def _attempt(self, reattach: bool) -> Ending:
        try:
            if reattach and "running" in self._patiently(self._pod.workers):
                log.info("A job is already running there. Watching it, with its own settings.")
            else:
                log.info("Installing and starting on all workers.")
                self._patiently(lambda: self._pod.install(self._archive), tries=3)
                self._pod.start()
            self.started = True
            statuses = self._watch()
        except GcloudError as error:
            log.warning("%s", error.message)
            return "unreachable" if self._active() else "preempted"
        if not self._active():
            return "preempted"
        with contextlib.suppress(GcloudError):
            print(self._pod.logs(lines=40), end="", flush=True)
        if statuses == {"0"}:
            return "finished"
        if str(InputError.exit_status) in statuses:
            raise InputError("The workers refused the config or the data; their logs are above.")
        return "preempted" if str(Preempted.exit_status) in statuses else "crashed"

    def _watch(self) -> set[str]:
        """The workers' statuses once the job has ended, or none if the TPU was taken away."""

        def poll() -> set[str]:
            time.sleep(self._options.poll_seconds)
            return set(self._pod.workers()) if self._active() else set()

        while (statuses := self._patiently(poll)) == {"running"}:
            pass
        for _ in range(_STRAGGLER_POLLS):
            if "running" in statuses:
                statuses = self._patiently(poll)
        return statuses

    def _active(self) -> bool:
        return self._patiently(self._pod.state)[0] == "ACTIVE"

    def _patiently(self, call: Callable[[], T], tries: int = _TRIES) -> T:
        for _ in range(tries - 1):
            try:
                return call()
            except GcloudError as error:
                log.warning("%s\nTrying again.", error.message)
                time.sleep(self._options.poll_seconds)
        return call()
