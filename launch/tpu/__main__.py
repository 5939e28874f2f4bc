"""Runs `distmeta train` on a Cloud TPU until it finishes, then deletes the TPU."""

import argparse
import collections
import contextlib
import json
import logging
import re
import signal
import sys
import tempfile
from pathlib import Path

from distmeta.core.errors import DistmetaError, InputError
from distmeta.storage.files import resolve, storage_errors
from launch.tpu import bundle, gcloud, preflight
from launch.tpu.life_cycle import Job, Launch, print_commands
from launch.tpu.options import make_parser, ordered
from launch.tpu.pod import Pod
from launch.tpu.rental import Rental
from launch.tpu.watch import Watch

log = logging.getLogger(__name__)


def run(pod: Pod, options: argparse.Namespace, train_arguments: list[str]) -> None:
    order, train = ordered(options), bundle.parse(train_arguments)
    for flag, path in (("--workdir", train.workdir), ("--continue-from", train.continue_from)):
        if path is None or path.startswith("gs://"):
            continue
        if not (options.shared_disk and path.startswith("/")):
            raise InputError(
                f"{flag} is {path}, which the workers do not share, and would be lost with the "
                "TPU. Use gs://BUCKET/RUN, or an absolute path with --shared-disk."
            )
        options.on_workers.append(Path(path))
    with tempfile.TemporaryDirectory() as scratch:
        staged = bundle.stage(Path(scratch, "bundle"), train, options, order.accelerator.chips)
        archive, sent = staged.packed(), staged.users_files()
        figures = preflight.planned(staged, order, options.on_workers, Path(scratch))
        print(preflight.summary(figures, order), flush=True)
        if not options.allow_idle:
            preflight.check_filled(figures, order)
        # The result of other code says nothing of this job.
        outdated = None if figures["is_same_code"] else _result(train.workdir)

        def is_finished() -> bool:
            result = _result(train.workdir)
            return result != outdated and result.get("last_step", -1) >= figures["steps"]

        job = Job(archive, figures["identity"], figures["saved_step"], is_finished, options.retries)
        if options.dry_run:
            print(f"# The bundle holds distmeta, and of yours: {sent}")
            print(f"# Each worker runs distmeta train with: {staged.arguments}")
            print_commands(pod, order, job)
        else:
            Launch(Rental(pod, order), job).run()


def status(pod: Pod, options: argparse.Namespace) -> None:
    request = pod.request()
    reports = pod.reports() if request.state == "ACTIVE" or options.dry_run else []
    if options.dry_run:
        return
    print(f"{pod.name}: {request.state} {request.error}".rstrip())
    for (phase, state), workers in collections.Counter(x[1:3] for x in reports).items():
        ending = f"exit status {state}" if state.lstrip("-").isdigit() else state
        print(f"{workers} workers: {f'{phase}, {ending}' if phase else 'waiting for a job'}")
    if reports:
        print(f"The launch has had a TPU for {max(x.used for x in reports) / 3600:.1f} hours.")
    if request.state == "ACTIVE" and (silent := pod.nodes().workers - len(reports)) > 0:
        raise DistmetaError(f"{silent} workers do not answer:\n{pod.complaints}")


def logs(pod: Pod, options: argparse.Namespace) -> None:
    pod.request()
    print(text := pod.logs(options.lines), end="")
    if not text and not options.dry_run:
        raise DistmetaError(f"No worker gave a log:\n{pod.complaints}")


def delete(pod: Pod, options: argparse.Namespace) -> None:
    if options.dry_run:
        pod.request()
        pod.delete()
    elif pod.request().state == "ABSENT":
        raise InputError(f"There is no {pod.name} in zone {pod.zone} of project {pod.project}.")
    else:
        Watch(pod, options.poll_seconds).delete()
        log.info("Deleted %s.", pod.name)


def _result(workdir: str) -> dict:
    """Empty if there is none, or if this machine cannot read it."""
    with contextlib.suppress(DistmetaError), storage_errors(workdir):
        return json.loads((resolve(workdir) / "result.json").read_bytes())
    return {}


def main(arguments: list[str]) -> int:
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options = make_parser().parse_args(arguments[:cut])
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for number in (signal.SIGTERM, signal.SIGHUP):  # Like Ctrl-C, these must not strand a request.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    program = gcloud.show if options.dry_run else gcloud.run
    pod = Pod(options.name, options.zone, options.project, program, options.ssh_flag)
    try:
        # The name becomes part of commands that the workers' shells run.
        if not re.fullmatch(r"[a-z][a-z0-9-]*", options.name):
            raise InputError(f"The name {options.name!r} may hold only a-z, 0-9 and hyphens.")
        if options.command == "run":
            run(pod, options, arguments[cut + 1 :])
        else:
            {"status": status, "logs": logs, "delete": delete}[options.command](pod, options)
    except DistmetaError as error:
        print(f"tpu.sh: error: {error.message}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
