"""`metrics.jsonl`, and the same numbers as TensorBoard events."""

import contextlib
import logging
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import tensorboardX
from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from distmeta.runtime import hosts
from distmeta.storage.files import is_remote, read_lines, to_json, write_whole

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 30


class MetricLog:
    """Goes on from `step`, dropping what an earlier attempt logged after it. The leader writes.

    An object store cannot append, so there the files grow locally and are uploaded whole.
    """

    def __init__(self, run_directory: epath.Path, step: int):
        self._active = hosts.is_leader()
        self._failure: OSError | None = None
        if not self._active:
            return
        self._remote = run_directory if is_remote(run_directory) else None
        self._folder = Path(tempfile.mkdtemp() if self._remote else run_directory)
        kept = [
            line for line in read_lines(run_directory / "metrics.jsonl") if line["step"] <= step
        ]
        self._logged = {line["split"]: line["step"] for line in kept}
        write_whole(epath.Path(self._folder / "metrics.jsonl"), "".join(map(to_json, kept)))
        self._events = EventsWriter(str(self._folder / "events"), f".{time.time_ns()}")
        # This tells TensorBoard to forget the same steps.
        self._event(step + 1, session_log=SessionLog(status=SessionLog.START))
        self._uploaded = time.monotonic()

    def write(self, step: int, split: str, metrics: Mapping[str, float]) -> None:
        """A failure waits for `check`, as telling the other hosts would stall the devices."""
        if self._active and not self._failure and self._logged.get(split) != step:
            try:
                self._append(step, split, metrics)
            except OSError as error:
                self._failure = error

    def check(self) -> None:
        """All hosts call this together, so that a full disk stops them all in good order."""
        with hosts.together():
            if self._failure:
                raise self._failure

    def upload(self) -> None:
        """A failure here must not cost a checkpoint, and the next upload makes up for it."""
        try:
            self._upload()
        except Exception as error:  # The store's client raises many types.
            log.warning("Could not upload the logs: %s", error)

    def close(self) -> None:
        if self._active:
            with contextlib.suppress(OSError):  # A failed write has been reported already.
                self._events.close()
            self._upload()
            if self._remote:
                shutil.rmtree(self._folder)

    def _append(self, step: int, split: str, metrics: Mapping[str, float]) -> None:
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(to_json({"step": step, "split": split, **metrics}))
        for name, value in metrics.items():
            self._event(step, summary=tensorboardX.summary.scalar(f"{split}/{name}", value))
        self._events.flush()
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self.upload()

    def _upload(self) -> None:
        if self._active and self._remote:
            self._uploaded = time.monotonic()
            for path in self._folder.iterdir():
                write_whole(self._remote / path.name, path.read_bytes())

    def _event(self, step: int, **content: object) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **content))
