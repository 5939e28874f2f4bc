"""Finds the shipped recipes."""

import difflib
from pathlib import Path

from distmeta.errors import InputError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package. A checkout has them beside it.
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "gin"


def shipped() -> dict[str, str]:
    """Each recipe's name, and the first line of its file as a summary."""
    files = sorted(FOLDER.glob("*.gin"))
    return {file.stem: file.read_text("utf-8").partition("\n")[0].lstrip("# ") for file in files}


def find(recipe: str) -> Path:
    if recipe in shipped():
        return FOLDER / f"{recipe}.gin"
    for path in (Path(recipe).expanduser(), FOLDER / recipe):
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
