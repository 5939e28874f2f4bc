"""Adapt a model to labelled examples, and write its answers for new ones to a CSV."""

import argparse

from distmeta.cli import output, startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run directory or an export")
    parser.add_argument(
        "--support", required=True, metavar="PATH", help="class folders, a table or an .npz file"
    )
    parser.add_argument("--query", required=True, metavar="PATH", help="the same, without labels")
    parser.add_argument("--out", required=True, metavar="FILE.csv")


def run(options: argparse.Namespace) -> None:
    from distmeta.data.files import existing

    inputs = [existing(options.support), existing(options.query)]
    out = output.checked_path(options.out, ".csv", inputs)
    startup.start_alone()

    from distmeta.serving.csv_file import to_csv
    from distmeta.serving.model import load

    answers = load(options.model).adapt(options.support).predict(options.query)
    output.write(out, to_csv(answers))
    print(f"Wrote {len(answers):,} rows to {out}")
