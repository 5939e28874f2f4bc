"""Runs recipes to the end, and writes their scores into the table of docs/results.md.

Usage: .venv/bin/python tools/reproduce.py [RECIPE ...] [--data FOLDER] [--runs FOLDER]

Rows of recipes that are not named stay as they are. A run that is stopped resumes when named again.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from distmeta.config.recipes import shipped

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
HEADER = (
    "| Recipe | Protocol | Score | Time | Devices | Published | Source |\n"
    "| --- | --- | ---: | ---: | --- | ---: | --- |\n"
)
# The table holds the few-shot recipes that come with their data.
IN_TABLE = ("cifar_fs_", "mini_imagenet_", "mixture_protonet", "omniglot_", "sinusoid_", "tfds_")

FINN, SNELL = "Finn et al. 2017", "Snell et al. 2017"
# A star marks a figure that was read in others' tables, and not in the paper itself.
NICHOL, ANTONIOU = r"Nichol et al. 2018\*", r"Antoniou et al. 2019\*"
PUBLISHED = {
    "sinusoid_maml": ("0.35", FINN),
    "sinusoid_finetune": ("2.19", FINN),
    "omniglot_maml": ("98.7 ± 0.4%", FINN),
    "omniglot_maml_paper": ("98.7 ± 0.4%", FINN),
    "omniglot_maml_paper_20_way": ("95.8 ± 0.3%", FINN),
    "omniglot_fomaml": ("98.3 ± 0.5%", NICHOL),
    "omniglot_meta_sgd": ("99.53 ± 0.26%", r"Li et al. 2017\*"),
    "omniglot_maml_plus_plus": ("99.47%", ANTONIOU),
    "omniglot_reptile": ("95.39%", NICHOL),
    "omniglot_reptile_paper": ("95.39%", NICHOL),
    "omniglot_reptile_paper_20_way": ("88.14%", NICHOL),
    "omniglot_protonet": ("98.8%", SNELL + r"\*"),
    "omniglot_protonet_long": ("98.8%", SNELL + r"\*"),
    "omniglot_protonet_paper": ("98.8%", SNELL + r"\*"),
    "omniglot_protonet_paper_20_way": ("96.0%", SNELL + r"\*"),
    "mini_imagenet_maml": ("48.70 ± 1.84%", FINN),
    "mini_imagenet_maml_plus_plus": ("52.15 ± 0.26%", ANTONIOU),
    "mini_imagenet_protonet": ("49.42 ± 0.78%", SNELL),
    "mini_imagenet_reptile": ("47.07 ± 0.26%", NICHOL),
}


def run(recipe: str, workdir: Path, data: Path | None) -> None:
    """Trains the recipe, and keeps the wall time of all attempts beside the run directory."""
    if (workdir / "result.json").exists():
        return
    command = [sys.executable, "-m", "distmeta", "train", recipe, "--workdir", str(workdir)]
    if data and not recipe.startswith("sinusoid"):
        command += ["--data", str(data)]
    start = time.perf_counter()
    try:
        status = subprocess.run(command).returncode
    finally:
        if workdir.exists():
            with workdir.with_suffix(".seconds").open("a") as file:
                print(time.perf_counter() - start, file=file)
    if status:
        sys.exit(status)


def measured(workdir: Path) -> list[str]:
    """The protocol, score, time and devices of a finished run."""
    result = json.loads((workdir / "result.json").read_text())
    attempt = json.loads((workdir / "attempts.jsonl").read_text().splitlines()[-1])
    settings, topology = attempt["settings"], attempt["topology"]
    if accuracy := result["metrics"].get("accuracy"):
        score = f"{100 * accuracy['mean']:.1f} ± {100 * accuracy['ci95']:.1f}%"
        ways, shots = (
            next(value for name, value in settings.items() if name.endswith(f"sampling.{size}"))
            for size in ("ways", "shots")
        )
        protocol = f"{ways}-way {shots}-shot, {result['protocol']}"
        protocol += ", random split" * result["class_split"].startswith("seed")
    else:
        score = "MSE {mean:.3f} ± {ci95:.3f}".format(**result["metrics"]["mse"])
        curve = result["by_inner_step"].get("mse")
        protocol = f"{settings['data.shots']} points" + (
            f", step {len(curve) - 1}" if curve else ""
        )
    seconds = sum(map(float, workdir.with_suffix(".seconds").read_text().split()))
    duration = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.1f} min"
    count = topology["mesh"]["tasks"] * topology["mesh"]["within"]
    devices = f"{count} x {topology['device']}"
    if topology["device"] == "cpu":
        devices = f"{len(os.sched_getaffinity(0))} x CPU core"
    return [protocol, score, duration, devices]


def updated(page: str, new: dict[str, list[str]]) -> str:
    """The page with a row for each measured recipe: its new figures, or else its old ones."""
    before, _, rest = page.partition(HEADER)
    table = re.match(r"(\|.*\n)*", rest)[0]
    cells = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    figures = {row[1].strip("`"): row[2:6] for row in cells} | new
    rows = (
        [f"`{recipe}`", *figures[recipe], *PUBLISHED.get(recipe, ("", ""))]
        for recipe in shipped()
        if recipe in figures
    )
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return before + HEADER + lines + rest.removeprefix(table)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipes", nargs="*", metavar="RECIPE")
    parser.add_argument("--data", type=Path, help="for the recipes that read files")
    parser.add_argument("--runs", type=Path, default=Path("runs/reproduce"))
    parser.add_argument("--page", type=Path, default=PAGE)
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if unknown := [x for x in options.recipes if x not in shipped() or not x.startswith(IN_TABLE)]:
        parser.error(f"not in the table: {', '.join(unknown)}")

    def write(new: dict[str, list[str]]) -> None:
        options.page.write_text(updated(options.page.read_text("utf-8"), new), "utf-8")

    for recipe in options.recipes:
        run(recipe, options.runs / recipe, options.data)
        write({recipe: measured(options.runs / recipe)})


if __name__ == "__main__":
    main()
