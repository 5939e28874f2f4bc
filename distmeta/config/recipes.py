"""Finds the shipped recipes."""

import difflib
from pathlib import Path

from distmeta.core.errors import InputError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package. A checkout has them beside it.
FOLDER = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent / "gin"


def files() -> dict[str, Path]:
    """The shipped recipes by name. Each lies in the folder of its family."""
    return dict(sorted((file.stem, file) for file in FOLDER.glob("recipes/*/*.gin")))


def search_path() -> list[Path]:
    """Where `include` finds fragments, such as "data/omniglot.gin", and recipes by file name."""
    return [FOLDER, *sorted(FOLDER.glob("recipes/*"))]


def shipped() -> dict[str, str]:
    """Each recipe's name, and the first line of its file as a summary."""
    lines = {name: file.read_text("utf-8").partition("\n")[0] for name, file in files().items()}
    return {name: line.lstrip("# ") for name, line in lines.items()}


def find(recipe: str) -> Path:
    if recipe in files():
        return files()[recipe]
    for path in (Path(recipe).expanduser(), *(folder / recipe for folder in search_path())):
        if path.is_file():
            return path.absolute()
    close = difflib.get_close_matches(recipe, shipped(), n=1)
    data, _, learner = recipe.partition("_")
    alike = [name for name in shipped() if name.startswith(f"{data}_")]
    if alike and (FOLDER / f"learners/{learner}.gin").is_file():
        raise InputError(
            f"No recipe runs {learner} on {data}. For that data there are {', '.join(alike)}."
        )
    hint = f"Did you mean {close[0]}?" if close else "`distmeta recipes` lists the shipped ones."
    raise InputError(f"{recipe!r} is neither a shipped recipe nor a file. {hint}")
