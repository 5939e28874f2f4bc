"""List the shipped recipes."""

import argparse

from distmeta.config.recipes import shipped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no options."""


def run(options: argparse.Namespace) -> None:
    recipes = shipped()
    for name, summary in recipes.items():
        print(name.ljust(max(map(len, recipes)) + 1), summary)
