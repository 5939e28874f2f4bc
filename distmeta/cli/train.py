"""Meta-train a recipe, or resume its run, and test the best checkpoint."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distmeta.cli import startup
from distmeta.cli.summary import summary
from distmeta.config import recipes
from distmeta.runtime import signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    startup.add_recipes(parser)
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the run directory")
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, print the config, write nothing"
    )
    parser.add_argument(
        "--continue-from",
        metavar="DIR",
        help="start a new run directory from the last step of this one, as after a fix",
    )
    startup.add_arguments(parser)


def parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="distmeta train")
    add_arguments(parser)
    return parser.parse_args(arguments)


def run(options: argparse.Namespace) -> None:
    files = [recipes.find(recipe) for recipe in options.recipes]
    # A signal during start-up must stop all hosts in good order too.
    with signals.deferred():
        startup.start(options, join_cluster=not options.dry_run)

        from distmeta.config.sandbox import for_recipes
        from distmeta.runtime import hosts
        from distmeta.storage.files import resolve
        from distmeta.training.loop import dry_run, train_phase

        path, done = resolve(options.workdir), None
        with for_recipes(files):
            while done is None:  # A saved config repeats each length that its run has had.
                experiment, recipe = loaded(files, options)
                if options.dry_run:
                    plan = dry_run(experiment, path, recipe, options.continue_from)
                    print(recipe.text, *(f"# {line}" for line in str(plan).splitlines()), sep="\n")
                    return
                try:
                    done = train_phase(experiment, path, recipe, options.continue_from)
                except Exception as error:
                    if hosts.several():
                        error.add_note(
                            "If another host has died, run the same command on all to resume."
                        )
                    raise
    if hosts.is_leader():
        print(summary(done.result))
        for name in ("result.json", "adaptation.png"):
            if (path / name).exists():
                print(f"Wrote {path / name}")


def loaded(files: list[Path], options: argparse.Namespace) -> tuple[Any, Any]:
    from distmeta.config.load import load
    from distmeta.runtime import hosts
    from distmeta.storage import run_directory
    from distmeta.storage.files import resolve
    from distmeta.training.start import origin_of

    path = resolve(options.workdir)
    with hosts.together(), signals.interrupting():
        saved_step = run_directory.saved_step(origin_of(path, options.continue_from) or path)
        return load(
            files, options.gin_param, options.data, run_directory.attempts(path), saved_step
        )
