"""Adapt a model to labelled examples, and write its answers for new ones to a CSV."""

import argparse
import contextlib

from distmeta.cli import output, startup
from distmeta.core.errors import InputError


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
    from distmeta.data.files.listing import existing

    support, query = existing(options.support), options.query and existing(options.query)
    out = output.checked_path(options.out, ".csv")
    startup.start_alone()

    from distmeta.serving.csv_file import to_csv
    from distmeta.serving.loading import load
    from distmeta.storage import stored

    # A table in the support's folder may give the labels. In the queries' it is not read.
    if out.exists() and (
        out.resolve().is_relative_to(support.resolve())
        or any(map(out.samefile, filter(None, (support, query))))
        or stored.reads(options.model, out)
    ):
        raise InputError(f"--out would overwrite {out}, which this command or the run reads.")
    output.check_replaceable(out, lambda x: output.receipt(x).exists(), "unedited earlier answers")
    if not hasattr(model := load(options.model), "adapt"):
        raise InputError(f"{options.model} gives features, not labels. Open it with distmeta.load.")
    answers = model.adapt(options.support).predict(options.query)
    output.write(out, text := to_csv(answers))
    with contextlib.suppress(OSError):  # Without it, the file only has to be deleted by hand.
        (receipt := output.receipt(text.encode())).parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
    print(f"Wrote {len(answers):,} rows to {out}")
