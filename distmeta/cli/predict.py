"""Adapt a model to labelled examples, and write its answers for new ones to a CSV."""

import argparse

from distmeta.cli import output, startup
from distmeta.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run directory or an export")
    parser.add_argument(
        "--support",
        required=True,
        metavar="PATH",
        help="class folders, a table, an .npz file, or nodes with 1 or 0",
    )
    parser.add_argument(
        "--query",
        metavar="PATH",
        help="the same, without labels; for a graph, all nodes by default",
    )
    parser.add_argument("--out", required=True, metavar="FILE.csv")


def run(options: argparse.Namespace) -> None:
    from distmeta.data.files import existing

    inputs = [existing(path) for path in (options.support, options.query) if path is not None]
    out = output.checked_path(options.out, ".csv", inputs)
    startup.start_alone()

    from distmeta.serving.csv_file import to_csv
    from distmeta.serving.model import load

    if not hasattr(model := load(options.model), "adapt"):
        raise InputError(f"{options.model} gives features, not labels. Open it with distmeta.load.")
    answers = model.adapt(options.support).predict(options.query)
    output.write(out, to_csv(answers))
    print(f"Wrote {len(answers):,} rows to {out}")
