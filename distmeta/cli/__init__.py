"""The `distmeta` command. Each subcommand imports what it needs only when it runs."""

import argparse
import errno
import gc
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from distmeta.cli import eval, export, plan, predict, recipes, report, train
from distmeta.core.errors import DistmetaError, Preempted


def run(arguments: Sequence[str]) -> int:
    """Runs a command and returns its exit status."""
    parser = argparse.ArgumentParser(prog="distmeta", description="Meta-learning on JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (train, plan, eval, predict, export, report, recipes):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except DistmetaError as error:
        prefix = "" if isinstance(error, Preempted) else "error: "
        sys.stderr.write(f"distmeta: {prefix}{error.message}\n")  # In one piece, as hosts share it.
        return error.exit_status
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        sys.stderr.write(f"distmeta: error: {error}. Make room, and run the command again.\n")
        return 1
    return 0


def main() -> NoReturn:
    # Importing and tracing make millions of objects that last, and each collection visits them.
    gc.set_threshold(200_000, 20, 20)
    try:
        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        print("distmeta: interrupted.", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    # A normal exit would wait for the other hosts, while they wait for this one.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
