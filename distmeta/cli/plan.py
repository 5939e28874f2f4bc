"""Compile a recipe for some devices, and say whether it fits them and fills them."""

import argparse
import json
import os
from typing import Any

from distmeta.cli import startup
from distmeta.config import recipes
from distmeta.core.errors import InputError

_MAX_DEVICES = 2048  # That the CPU's compiler can stand in for.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    startup.add_recipes(parser)
    startup.add_settings(parser)
    parser.add_argument(
        "--target",
        metavar="NAME",
        help="h100, a100, b200, or a TPU type such as v5e-64; by default, this machine",
    )
    parser.add_argument("--devices", type=startup.count, metavar="N", help="how many, on all hosts")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(options: argparse.Namespace) -> None:
    files = [recipes.find(recipe) for recipe in options.recipes]
    if options.target:
        os.environ["JAX_PLATFORMS"] = "cpu"  # So that no accelerator of this machine is taken.
    startup.start_alone()

    from distmeta.config.load import load
    from distmeta.config.sandbox import for_recipes
    from distmeta.runtime import fitting
    from distmeta.runtime.chips import Chips
    from distmeta.runtime.forecast import forecast
    from distmeta.runtime.mesh import use_cpu_devices

    chips = Chips.named(options.target, options.devices) if options.target else None
    if count := chips.devices if chips else options.devices:
        if count > _MAX_DEVICES:
            raise InputError(f"A plan is for {_MAX_DEVICES:,} devices at most, not {count:,}.")
        use_cpu_devices(exactly=count)
    with for_recipes(files):
        experiment, _ = load(files, options.gin_param, options.data)
        step, figures = forecast(experiment, chips, options.devices)
    print(json.dumps(figures, indent=2) if options.json else _text(figures, step.plan.layout))
    if not step.fits:
        raise fitting.too_large(step)


def _text(figures: dict[str, Any], layout: str) -> str:
    memory, usable, whole = (figures[f"{x}_bytes"] / 1e9 for x in ("memory", "usable", "capacity"))
    rows = {
        "memory": f"{memory:.3g} GB, of {usable:.3g} usable and {whole:.3g} in all",
        "arithmetic": f"{figures['flops'] / 1e9:,.4g} GFLOP",
        "kernel launches": figures.get("launches"),
        "grouped convolutions": figures.get("grouped_convolutions"),
        "collectives": figures["collectives"],
        "idle": f"{figures['idle_share']:.0%}",
    }
    basis = "Compiled for" if figures["compiled"] else "Estimated with the CPU's compiler for"
    return "\n".join(
        [
            f"{basis} {figures['devices']} x {figures['target']}.",
            layout,
            "One outer step, on each device:",
            *(f"  {name:<22}{value}" for name, value in rows.items() if value is not None),
            *figures["advice"],
        ]
    )
