"""The launcher's command line."""

import argparse
import os
import re
from pathlib import Path

from distmeta.cli.startup import count
from distmeta.core.errors import InputError
from launch.tpu.accelerator import Accelerator
from launch.tpu.protocol import FINAL_SECONDS
from launch.tpu.rental import Order

_LEAST_MINUTES = 20  # To install, compile, train a little and save.
# With only the first, `gcloud alpha` also asks for the standard model.
_SPOT = "--spot", "--provisioning-model=spot"
_OWN_FLAGS = re.compile(
    "--(accelerator-type|type|topology|node-|zone|project|labels|metadata-from-file|flags-file)|"
    ".*startup-script"
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="launch/tpu.sh", description="Runs `distmeta train` on a Cloud TPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, epilog=epilog)
        sub.add_argument("name", help="of the queued resource")
        sub.add_argument("--zone", required=True)
        sub.add_argument("--project", required=True)
        sub.add_argument("--dry-run", action="store_true", help="print the commands, run none")
        sub.add_argument("--poll-seconds", type=_positive, default=30, help="(default: 30)")
        sub.add_argument(
            "--ssh-flag", action="append", default=[], help="as in --ssh-flag=--tunnel-through-iap"
        )
        return sub

    add = command(
        "run",
        "check, create, install, train, resume after preemption, and delete",
        "The arguments of `distmeta train` follow a lone --.",
    ).add_argument
    add("--accelerator", required=True, help="such as v4-32, v5e-16, v5p-32 or v6e-16")
    add("--slices", type=count, default=1)
    add("--spot", action="store_true")
    add("--chip-hours", type=_positive, default=100, help="the limit, or inf (default: 100)")
    add(
        "--wait-minutes", type=_positive, default=240, help="for capacity, each time (default: 240)"
    )
    add("--retries", type=int, default=2, help="after crashes with no new checkpoint (default: 2)")
    add("--ship", action="append", default=[], metavar="PATH", help="another file or folder")
    add("--requirements", metavar="FILE", help="more packages, as for pip")
    add("--startup-script", metavar="FILE", help="what each worker runs as root when it boots")
    add("--create-flag", action="append", default=[], help="as in --create-flag=--reserved")
    add("--shared-disk", action="store_true", help="--workdir is a disk that all workers mount")
    add(
        "--on-workers",
        action="append",
        default=[],
        type=lambda path: Path(os.path.abspath(os.path.expanduser(path))),
        metavar="PATH",
        help="a folder that the workers have too",
    )
    add("--allow-idle", action="store_true", help="even if most chips would be idle")
    add("--keep", action="store_true", help="keep the TPU at the end, until the limit")
    command("status", "show the TPU's state and what its workers are doing")
    command("logs", "show the end of each worker's log").add_argument(
        "--lines", type=count, default=50
    )
    command("delete", "delete a TPU that this launcher created")
    return parser


def ordered(options: argparse.Namespace) -> Order:
    """What the options of `run` ask for."""
    for flag in options.create_flag:
        if _OWN_FLAGS.match(flag):
            raise InputError(
                f"--create-flag={flag} would replace the launcher's own size, place, labels or "
                "startup script. Give a script of yours as --startup-script."
            )
    if options.retries < 0:
        raise InputError(f"--retries is {options.retries}, but must be 0 or more.")
    if options.poll_seconds > FINAL_SECONDS / 5:
        raise InputError(f"--poll-seconds may be {FINAL_SECONDS // 5} at most.")
    try:
        script = Path(x).read_text("utf-8-sig") if (x := options.startup_script) else ""
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read --startup-script: {error}") from None
    order = Order(
        Accelerator.parse(options.accelerator, options.slices),
        options.chip_hours,
        min(options.wait_minutes * 60, 365 * 24 * 3600),
        options.poll_seconds,
        options.keep,
        [*_SPOT * options.spot, *options.create_flag],
        script,
    )
    if order.allowed_seconds < 60 * _LEAST_MINUTES:
        chips = order.accelerator.chips
        raise InputError(
            f"{order.chip_hours:g} chip-hours are {order.allowed_seconds / 60:.0f} minutes of "
            f"{chips} chips, and a job needs {_LEAST_MINUTES}. Raise --chip-hours to "
            f"{-(-chips * _LEAST_MINUTES // 60)} or more."
        )
    return order


def _positive(text: str) -> float:
    if not (number := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, but is {text!r}")
    return number
