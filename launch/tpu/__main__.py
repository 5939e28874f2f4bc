"""Runs `distmeta train` on a Cloud TPU until it finishes, then deletes the TPU."""

import argparse
import collections
import logging
import re
import signal
import sys
import tempfile
from pathlib import Path

from distmeta.cli.startup import count
from distmeta.core.errors import DistmetaError, InputError
from launch.tpu import bundle, life_cycle
from launch.tpu.gcloud import Accelerator, Pod

log = logging.getLogger(__name__)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="launch/tpu.sh", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, **more: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, **more)  # type: ignore[arg-type]
        sub.add_argument("name", help="of the queued resource")
        sub.add_argument("--zone", required=True)
        sub.add_argument("--project", required=True)
        sub.add_argument("--dry-run", action="store_true", help="print the commands, run none")
        sub.add_argument(
            "--ssh-flag", action="append", default=[], help="as in --ssh-flag=--tunnel-through-iap"
        )
        return sub

    run = command(
        "run",
        "create, install, train, resume after preemption, and delete",
        epilog="The arguments of `distmeta train` follow a lone --.",
    )
    add = run.add_argument
    add("--accelerator", required=True, help="such as v4-32, v5e-16, v5p-32 or v6e-16")
    add("--slices", type=count, default=1)
    add("--spot", action="store_true")
    add("--wait-minutes", type=float, default=240, help="for capacity, each time (default: 240)")
    add("--retries", type=int, default=2, help="after crashes; preemptions are free (default: 2)")
    add("--poll-seconds", type=float, default=30)
    add("--ship", action="append", default=[], metavar="PATH", help="another file or folder")
    add("--create-flag", action="append", default=[], help="as in --create-flag=--reserved")
    add("--shared-disk", action="store_true", help="--workdir is a disk that all workers mount")
    add("--keep", action="store_true", help="do not delete the TPU at the end")
    command("status", "show the TPU's state and what its workers are doing")
    command("logs", "show the end of each worker's log").add_argument(
        "--lines", type=count, default=50
    )
    command("delete", "delete a TPU that this launcher created")
    return parser


def run(pod: Pod, options: argparse.Namespace, train_arguments: list[str]) -> None:
    accelerator = Accelerator.parse(options.accelerator)
    train = bundle.parse(train_arguments)
    if not train.workdir.startswith("/" if options.shared_disk else "gs://"):
        raise InputError(
            f"--workdir is {train.workdir}, which would be lost with the TPU. Use gs://BUCKET/RUN, "
            "or an absolute path with --shared-disk."
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "bundle")
        arguments = bundle.stage(folder, train, options.ship)
        print(f"# On one slice:\n{bundle.check(folder, arguments, accelerator.chips)}", flush=True)
        if options.dry_run:
            own = [p.relative_to(folder) for p in folder.glob("work/**/*") if p.is_file()]
            sent = [*sorted(own), *(p.relative_to(folder) for p in folder.glob("data/*"))]
            print(f"# The bundle holds distmeta, and of yours: {[str(path) for path in sent]}")
            print(f"# Each worker runs distmeta train with: {arguments}")
        drive = life_cycle.print_commands if options.dry_run else life_cycle.run
        drive(pod, accelerator, bundle.pack(folder), options)


def main(arguments: list[str]) -> int:
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options = make_parser().parse_args(arguments[:cut])
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for number in (signal.SIGTERM, signal.SIGHUP):  # Like Ctrl-C, these must not strand a request.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    pod = Pod(options.name, options.zone, options.project, options.ssh_flag, options.dry_run)
    try:
        # The name becomes part of commands that the workers' shells run.
        if not re.fullmatch(r"[a-z][a-z0-9-]*", options.name):
            raise InputError(f"The name {options.name!r} may hold only a-z, 0-9 and hyphens.")
        if options.command == "run":
            run(pod, options, arguments[cut + 1 :])
        elif options.command == "status":
            state, reason = pod.state()
            workers = pod.workers() if state == "ACTIVE" or options.dry_run else []
            if not options.dry_run:
                print(f"{pod.name}: {state} {reason}".rstrip())
            for status, workers_with_it in collections.Counter(workers).items():
                print(f"{workers_with_it} workers: {'exit status ' * status.isdigit()}{status}")
        elif options.command == "logs":
            print(pod.logs(options.lines), end="")
        elif options.dry_run or pod.state()[0] != "ABSENT":
            pod.delete()
            log.info("%s %s.", "Would delete" if options.dry_run else "Deleted", pod.name)
        else:
            raise InputError(f"There is no {pod.name} in zone {pod.zone} of project {pod.project}.")
    except DistmetaError as error:
        print(f"tpu.sh: error: {error.message}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
