"""Meta-train a recipe, or resume its run, and test the best checkpoint."""

import argparse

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
    startup.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    files = [recipes.find(recipe) for recipe in options.recipes]
    # A signal during start-up must stop all hosts in good order too.
    with signals.deferred():
        startup.start(options, join_cluster=not options.dry_run)

        from distmeta.config.load import load
        from distmeta.runtime import hosts, run_directory
        from distmeta.runtime.storage import resolve
        from distmeta.train import dry_run, meta_train

        path = resolve(options.workdir)
        with hosts.together():
            earlier = run_directory.attempts(path)
            first_steps = earlier[0]["steps"] if earlier else None
            experiment, recipe = load(files, options.gin_param, options.data, first_steps)
        if options.dry_run:
            plan = dry_run(experiment, path, recipe)
            print(recipe.text, *(f"# {line}" for line in str(plan).splitlines()), sep="\n")
            return
        try:
            result = meta_train(experiment, path, recipe).result
        except Exception as error:
            if hosts.several():
                error.add_note("If another host has died, run the same command on all to resume.")
            raise
    if hosts.is_leader():
        print(summary(result))
        for name in ("result.json", "adaptation.png"):
            if (path / name).exists():
                print(f"Wrote {path / name}")
