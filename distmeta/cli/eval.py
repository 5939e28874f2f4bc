"""Score a run's best checkpoint on held-out episodes."""

import argparse
import re

from distmeta.cli import startup
from distmeta.cli.summary import summary
from distmeta.config import recipes
from distmeta.core.errors import InputError

_INNER_STEPS = r"^\s*(INNER_STEPS|(distmeta\.)?InnerLoop\.steps)\b"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdir", metavar="DIR", help="a run directory")
    parser.add_argument(
        "fragments", nargs="*", metavar="FRAGMENT", help="a .gin file that changes the test's data"
    )
    parser.add_argument("--split", choices=("train", "val", "test"), default="test")
    parser.add_argument(
        "--episodes", type=startup.count, metavar="N", help="default: EVAL_EPISODES"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    startup.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    startup.start(options)

    from distmeta.config.load import load
    from distmeta.config.sandbox import Sandbox
    from distmeta.runtime import hosts
    from distmeta.storage.files import resolve, to_json
    from distmeta.storage.run_directory import attempts
    from distmeta.training.results import evaluate

    path = resolve(options.workdir)
    with hosts.together():
        if not (path / "config.gin").exists():
            raise InputError(
                f"{path} holds no config.gin. Check the path, or use `distmeta.evaluate` for a run "
                "that was started from Python."
            )
        overrides = options.gin_param
        if "EVAL_INNER_STEPS" in (path / "config.gin").read_text():
            # Nothing is trained here, so the only inner steps that can be meant are evaluation's.
            overrides = [re.sub(_INNER_STEPS, "EVAL_INNER_STEPS", line) for line in overrides]
        files = [path / "config.gin", *map(recipes.find, options.fragments)]
        sandbox = Sandbox(path / "config.gin")
    with sandbox.entered():
        with hosts.together():
            experiment, _ = load(files, overrides, options.data, attempts(path), evaluating=True)
        result = evaluate(experiment, path, options.split, options.episodes).result
    if hosts.is_leader():
        print(to_json(result, indent=2).rstrip() if options.json else summary(result))
