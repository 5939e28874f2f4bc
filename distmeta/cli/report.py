"""Write one HTML page about one or several runs."""

import argparse

from distmeta.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdirs", nargs="+", metavar="DIR", help="run directories")
    parser.add_argument("--out", required=True, metavar="FILE.html")


def run(options: argparse.Namespace) -> None:
    out = output.checked_path(options.out, ".html")
    output.check_replaceable(out, lambda x: b"<title>distmeta report</title>" in x, "a report")

    from distmeta.report.page import page

    output.write(out, page(options.workdirs))
    print(f"Wrote {out}")
