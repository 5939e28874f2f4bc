"""Write a run's best model into a folder that needs neither the run nor its data."""

import argparse

from distmeta.cli import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdir", metavar="DIR", help="a run directory")
    parser.add_argument("out", metavar="OUT", help="a new folder")


def run(options: argparse.Namespace) -> None:
    startup.start_alone()

    from distmeta.serving.exports import export

    export(options.workdir, options.out)
    print(f"Wrote {options.out}")
